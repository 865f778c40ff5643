"""ATen's linear systems and determinants, and its products beyond `matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import INT32, DType
from ..dsl.scalar import Scalar
from ..ops.linalg import require_one_dtype
from ..ops.solving import determinant, lu_factors, order_after
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import compute, reduce
from ..tracing.tensor import Tensor
from .table import Table

OPERATORS = Table(
    addbmm=ops.addbmm,
    bilinear=ops.bilinear,
    cholesky=ops.cholesky,
    det=determinant,
    inverse=ops.inv,
    linalg_cholesky=ops.cholesky,
    linalg_det=determinant,
    linalg_inv=ops.inv,
    linalg_matrix_power=ops.matrix_power,
    linalg_slogdet=ops.slogdet,
    linalg_solve=ops.solve,
    linalg_solve_triangular=ops.solve_triangular,
    logdet=ops.logdet,
    matrix_power=ops.matrix_power,
    slogdet=ops.slogdet,
    # The factors that these give beside their results are only for PyTorch's own gradients.
    _linalg_det=lambda a: (determinant(a), None, None),
    _linalg_slogdet=lambda a: (*ops.slogdet(a), None, None),
)
_implements = OPERATORS.implements
UNDERIVED = {
    # PyTorch differentiates these as if they read both triangles.
    *("cholesky_inverse", "cholesky_solve", "triangular_solve"),
    # A derived gradient would keep the state of each step of the elimination.
    *("linalg_lu", "linalg_lu_factor_ex"),
}


def _successes(a: Tensor) -> Tensor:
    """LAPACK's code for each matrix. One that cannot be factored has raised by then."""
    return ops.zeros(a.shape[:-2], dtype=INT32)


@_implements("linalg_inv_ex")
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    return ops.inv(a), _successes(a)


@_implements("linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    return ops.solve(a, b, left=left), _successes(a)


@_implements("_linalg_solve_ex")
def _solve_inside(a: Tensor, b: Tensor, **options: bool) -> Any:
    solution, codes = _solve(a, b, **options)
    return solution, None, None, codes


@_implements("linalg_cholesky_ex")
def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    return ops.cholesky(a, upper), _successes(a)


@_implements("_linalg_check_errors")
def _check_errors(codes: Tensor, name: str, *, is_matrix: bool) -> None:
    require(codes == 0, f"{name} cannot factor this matrix")


@_implements("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return ops.solve_triangular(lower.mT, ops.solve_triangular(lower, b, upper=False), upper=True)


@_implements("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    return _cholesky_solve(ops.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@_implements("triangular_solve")
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = ops.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@_implements("linalg_lu_factor_ex")
def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    """LAPACK counts from 1: the rows, and in its code, the first pivot that is zero."""
    if not pivot:
        raise ArgumentError("an LU factorisation without pivoting is not supported")
    factors, swaps = lu_factors(a)
    is_zero = ops.pad(factors.diagonal(0, -2, -1) == 0, (1, 0))
    codes = is_zero.to(INT32).argmax(-1).to(INT32)
    if check_errors:
        _check_errors(codes, "lu_factor", is_matrix=a.ndim == 2)
    return factors, (swaps + 1).to(INT32), codes


@_implements("lu_unpack")
def _lu_unpack(
    factors: Tensor, pivots: Tensor, has_data: bool = True, has_pivots: bool = True
) -> Any:
    rows, steps = factors.shape[-2], min(factors.shape[-2:])
    permutation, lower, upper = (factors.new_zeros(0) for _ in range(3))
    if has_pivots:
        order = order_after(pivots - 1, rows)
        permutation = (order.unsqueeze(-2) == ops.arange(rows).unsqueeze(-1)).to(factors.dtype)
    if has_data:
        lower = factors[..., :steps].tril(-1) + ops.eye(rows, steps, dtype=factors.dtype)
        upper = factors[..., :steps, :].triu()
    return permutation, lower, upper


@_implements("linalg_lu")
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return _lu_unpack(*_lu_factor(a, pivot=pivot)[:2])


@_implements("linalg_lu_solve")
def _lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Any:
    if not left:
        return _lu_solve(factors, pivots, b.mT, adjoint=not adjoint).mT
    shape = *ops.broadcast_shapes(factors.shape[:-2], b.shape[:-2]), *b.shape[-2:]
    b, order = b.expand(shape), order_after(pivots - 1, factors.shape[-1])
    if adjoint:
        x = ops.solve_triangular(factors.mT, b, upper=False)
        x = ops.solve_triangular(factors.mT, x, upper=True, unitriangular=True)
        return x.gather(-2, order.argsort().unsqueeze(-1).expand(shape))
    x = b.gather(-2, order.unsqueeze(-1).expand(shape))
    x = ops.solve_triangular(factors, x, upper=False, unitriangular=True)
    return ops.solve_triangular(factors, x, upper=True)


@_implements("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Tensor:
    """Each operand lists the axes of the product that it lacks. Then come those to sum over."""
    *lacking, summed = settings[:4]
    rank = a.ndim + len(lacking[0])

    def labels(without: Sequence[int]) -> str:
        return "".join(
            chr(ord("a") + k) for k in range(rank) if k not in [d % rank for d in without]
        )

    return ops.einsum(f"{','.join(map(labels, lacking))}->{labels(summed)}", a, b, c)


@op(autocast="half")
def grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiply group by group. `ends` cuts the rows of a matrix `a`, or the columns of a matrix `b`.

    If both are matrices, it cuts the axis that they share. What lies past the last group gives zeros.
    """
    require_one_dtype("a grouped product", a, b)
    if any(x.ndim == 3 and x.shape[:1] != ends.shape for x in (a, b)):
        raise ShapeError(f"ends of shape {ends.shape} do not fit shapes {a.shape} and {b.shape}")
    count = ends.shape[0]
    length = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else b.shape[0]
    group = compute(lambda t: reduce("sum", lambda g: ends[g] <= t), length)

    def by_rows(t: Scalar, o: Scalar) -> Scalar:
        return reduce(
            "sum", lambda d: a[t, d] * b[group[t], d, o], where=lambda d: group[t] < count
        )

    def by_columns(o: Scalar, t: Scalar) -> Scalar:
        return reduce(
            "sum", lambda d: a[group[t], o, d] * b[d, t], where=lambda d: group[t] < count
        )

    def by_terms(g: Scalar, i: Scalar, o: Scalar) -> Scalar:
        return reduce("sum", lambda t: a[i, t] * b[t, o], where=lambda t: group[t] == g)

    if a.ndim == b.ndim:
        return compute(by_terms, (count, a.shape[0], b.shape[1])).to(a.dtype)
    return compute(by_rows if b.ndim == 3 else by_columns, (a.shape[-2], b.shape[-1])).to(a.dtype)


@_implements("_grouped_mm")
def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    if bias is not None or out_dtype not in (None, a.dtype):
        raise ArgumentError("a grouped product takes no bias, and gives the dtype of its operands")
    return ops.bmm(a, b) if offs is None else grouped_product(a, b, offs)
