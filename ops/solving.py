"""Linear systems, by substitution and by factoring.

A large matrix is worked through in blocks, so that nearly all of the work is in matrix products.
The gradients are further solutions, which need none of the steps' states.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..base.errors import ShapeError
from ..base.integers import ceil_div
from ..dsl.scalar import Scalar
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.scan import scan
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor
from .axes import broadcast_shapes
from .creation import arange, eye, tril
from .linalg import require_one_dtype
from .padding import pad
from .pointwise import maximum, minimum, sqrt, where
from .reductions import require_floats

_BLOCK = 32


def _require_square(name: str, a: Tensor) -> None:
    require_floats(a, name)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} takes square matrices, not shape {a.shape}")


def _stacked(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """The matrices along one axis, in the type that arithmetic runs in."""
    matrix = x.shape[-2:]
    return x.to(x.dtype.working).expand(*batch, *matrix).reshape(math.prod(batch), *matrix)


def _in_steps(step: Callable[[Any, Callable[[], Scalar]], Any], x: Any, count: int) -> Any:
    """Scan with the step's number, as a subscript that needs no check when the program runs."""
    return scan(
        lambda x, k: step(x, lambda: minimum(maximum(k[()], 0), count - 1)), x, arange(count)
    )


def _in_blocks(a: Tensor) -> Tensor:
    """Extend square matrices to whole blocks with the identity, and split both axes."""
    count, size = a.shape[:2]
    blocks = ceil_div(size, _BLOCK)

    def element(b: Scalar, row: Scalar, i: Scalar, column: Scalar, j: Scalar) -> Scalar:
        i, j = row * _BLOCK + i, column * _BLOCK + j
        return where((i < size) & (j < size), a[b, i, j], (i == j).to(a.dtype))

    return compute(element, (count, blocks, _BLOCK, blocks, _BLOCK))


def _substituted(a: Tensor, rest: Tensor) -> Tensor:
    """Solve lower triangular systems, row by row."""

    def step(x: Tensor, row: Callable[[], Scalar]) -> tuple[Tensor, Tensor]:
        solved = compute(lambda b, j: x[b, row(), j] / a[b, row(), row()])
        return compute(
            lambda b, i, j: where(i > row(), x[b, i, j] - a[b, i, row()] * solved[b, j], 0)
        ), solved

    rows: Tensor = _in_steps(step, rest, a.shape[1])[1]
    return rows.transpose(0, 1)


def _inverses(a: Tensor) -> Tensor:
    return _substituted(a, eye(a.shape[1], dtype=a.dtype).expand_as(a))


@op
def _solve_lower(a: Tensor, rest: Tensor) -> Tensor:
    count, size, width = rest.shape
    if capacity(size) <= _BLOCK:
        return _substituted(a, rest).clone()
    tiles = _in_blocks(a)
    blocks = tiles.shape[1]
    diagonal = compute(lambda b, k, i, j: tiles[b, k, i, k, j])
    inverses = _inverses(diagonal.flatten(0, 1)).reshape(diagonal.shape)

    def step(x: Tensor, block: Callable[[], Scalar]) -> tuple[Tensor, Tensor]:
        solved = compute(
            lambda b, i, j: reduce(
                "sum", lambda k: inverses[b, block(), i, k] * x[b, block(), k, j]
            )
        )

        def remainder(b: Scalar, row: Scalar, i: Scalar, j: Scalar) -> Scalar:
            known = reduce("sum", lambda k: tiles[b, row, i, block(), k] * solved[b, k, j])
            return where(row > block(), x[b, row, i, j] - known, 0)

        return compute(remainder, x.shape), solved

    padded = pad(rest, (0, 0, 0, blocks * _BLOCK - size)).view(count, blocks, _BLOCK, width)
    solved: Tensor = _in_steps(step, padded, blocks)[1]
    return solved.transpose(0, 1).flatten(1, 2)[:, :size].clone()


def _solve_upper(a: Tensor, rest: Tensor) -> Tensor:
    return _solve_lower(a.flip(1, 2), rest.flip(1)).flip(1)


@_solve_lower.gradient
def _(dx: Tensor, x: Tensor, a: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    slope = _solve_upper(a.mT, dx)
    return -tril(slope @ x.mT), slope


@op(autocast="float32")
def solve_triangular(
    A: TensorLike, B: TensorLike, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Solve `A @ X = B`, or without `left`, `X @ A = B`. Only one triangle of `A` is read."""
    _require_square("solve_triangular", A)
    require_one_dtype("solve_triangular", A, B)
    if B.ndim < 2 or B.shape[-2 if left else -1] != A.shape[-1]:
        raise ShapeError(f"matrices of shapes {A.shape} and {B.shape} make no linear system")
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT.clone()
    batch = broadcast_shapes(A.shape[:-2], B.shape[:-2])
    a, rest = _stacked(A, batch), _stacked(B, batch)
    if unitriangular:
        a = where(eye(a.shape[1], dtype="bool"), 1, a)
    x = (_solve_upper if upper else _solve_lower)(a, rest) if rest.numel() else rest
    return x.to(B.dtype).reshape(*batch, *B.shape[-2:])


def _factored_by_columns(a: Tensor) -> Tensor:
    def step(x: Tensor, k: Callable[[], Scalar]) -> tuple[Tensor, Tensor]:
        column = compute(
            lambda b, i: where(i >= k(), x[b, i, k()] / sqrt(x[b, k(), k()]), 0), x.shape[:2]
        )
        return compute(lambda b, i, j: x[b, i, j] - column[b, i] * column[b, j]), column

    columns: Tensor = _in_steps(step, a, a.shape[1])[1]
    return columns.permute(1, 2, 0)


@op
def _factored(a: Tensor) -> Tensor:
    """The lower Cholesky factors, from the lower triangles."""
    size = a.shape[1]
    if capacity(size) <= _BLOCK:
        return _factored_by_columns(a).clone()

    def step(x: Tensor, block: Callable[[], Scalar]) -> tuple[Tensor, Tensor]:
        corner = _factored_by_columns(compute(lambda b, i, j: x[b, block(), i, block(), j]))
        inverse = _inverses(corner)

        def element(b: Scalar, row: Scalar, i: Scalar, j: Scalar) -> Scalar:
            below = reduce("sum", lambda k: x[b, row, i, block(), k] * inverse[b, j, k])
            return where(row > block(), below, where(row == block(), corner[b, i, j], 0))

        panel = compute(element, (*x.shape[:3], _BLOCK))
        rows = panel.flatten(1, 2)
        return x - (rows @ rows.mT).view(x.shape), rows

    tiles = _in_blocks(a)
    panels: Tensor = _in_steps(step, tiles, tiles.shape[1])[1]
    return panels.permute(1, 2, 0, 3).flatten(2)[:, :size, :size].clone()


@_factored.gradient
def _(dy: Tensor, factor: Tensor, a: Tensor) -> Tensor:
    """As in PyTorch, it is symmetric, as if both triangles had been read."""
    inner = factor.mT @ tril(dy)
    inner = (tril(inner) + tril(inner, -1).mT) / 2
    return _solve_upper(factor.mT, _solve_upper(factor.mT, inner).mT)


@op(autocast="float32")
def cholesky(input: TensorLike, upper: bool = False) -> Tensor:
    """Factor positive definite matrices as `L @ L.mT`, and return `L`, or with `upper`, `L.mT`."""
    _require_square("cholesky", input)
    if not input.numel():
        return input.clone()
    factor = _factored(_stacked(input.mT if upper else input, input.shape[:-2]))
    require(factor.diagonal(0, 1, 2) > 0, "cholesky needs positive definite matrices")
    return (factor.mT if upper else factor).to(input.dtype).reshape(input.shape).contiguous()


@op
def _pivoted(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Factor by elimination.

    It gives both triangles in one matrix, the rows' order, that order's sign, and each step's pivot row.
    """
    count, size, _ = a.shape

    def step(
        carry: tuple[Tensor, ...], k: Callable[[], Scalar]
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        x, order, sign = carry
        best = compute(lambda b: reduce("argmax", lambda i: where(i >= k(), abs(x[b, i, k()]), -1)))

        def source(b: Scalar, i: Scalar) -> Scalar:
            return where(i == k(), best[b] % size, where(i == best[b], k(), i))

        swapped = compute(lambda b, i, j: x[b, source(b, i), j], x.shape)

        def ratio(b: Scalar, i: Scalar) -> Scalar:
            pivot = swapped[b, k(), k()]
            return where(pivot == 0, 0, swapped[b, i, k()] / pivot)

        ratios = compute(ratio, order.shape)

        def element(b: Scalar, i: Scalar, j: Scalar) -> Scalar:
            rest = swapped[b, i, j] - ratios[b, i] * swapped[b, k(), j]
            changed = where(j == k(), ratios[b, i], rest)
            return where((i > k()) & (j >= k()), changed, swapped[b, i, j])

        return (
            compute(element, x.shape),
            compute(lambda b, i: order[b, source(b, i)], order.shape),
            compute(lambda b: where(best[b] == k(), sign[b], -sign[b])),
        ), best

    start = a, arange(size).expand(count, size).clone(), a.new_ones(count)
    (factors, order, sign), swaps = _in_steps(step, start, size)
    return factors, order, sign, swaps.t()


@op(autocast="float32")
def lu_factors(a: Tensor) -> tuple[Tensor, Tensor]:
    """Both triangles in one matrix, and the row that each step swaps in. It need not be square."""
    require_floats(a, "lu_factor")
    *batch, rows, columns = a.shape
    size, steps = max(rows, columns), min(rows, columns)
    if not a.numel():
        return a.clone(), a.new_zeros(*batch, steps, dtype="int64")
    square = pad(_stacked(a, tuple(batch)), (0, size - columns, 0, size - rows))
    factors, *_, swaps = _pivoted(square)
    return factors[:, :rows, :columns].to(a.dtype).view(a.shape), swaps[:, :steps].view(
        *batch, steps
    )


@op
def order_after(swaps: Tensor, size: int) -> Tensor:
    """The order of `size` rows, once each in turn has changed places with the one that `swaps` names."""
    batch, steps = swaps.shape[:-1], swaps.shape[-1]
    rows = swaps.reshape(math.prod(batch), steps).long()
    require((rows >= 0) & (rows < size), "a pivot names no row")

    def step(order: Tensor, k: Callable[[], Scalar]) -> tuple[Tensor, None]:
        def element(b: Scalar, i: Scalar) -> Scalar:
            other = rows[b, k()] % size
            return order[b, where(i == k(), other, where(i == other, k(), i))]

        return compute(element, order.shape), None

    order: Tensor = arange(size).expand(rows.shape[0], size).clone()
    return (_in_steps(step, order, steps)[0] if rows.numel() else order).view(*batch, size)


@op
def _solved(a: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """The solutions, and whether each matrix has an inverse."""
    factors, order, *_ = _pivoted(a)
    rows = compute(lambda b, i, j: rest[b, order[b, i] % rest.shape[1], j], rest.shape)
    lower = where(eye(a.shape[1], dtype="bool"), 1, factors)
    return _solve_upper(factors, _solve_lower(lower, rows)), (factors.diagonal(0, 1, 2) != 0).all(1)


@_solved.gradient
def _(
    dy: tuple[Tensor, ...], y: tuple[Tensor, ...], a: Tensor, rest: Tensor
) -> tuple[Tensor, Tensor]:
    slope, _ = _solved(a.mT, dy[0])
    return -slope @ y[0].mT, slope


@op(autocast="float32")
def solve(A: TensorLike, B: TensorLike, *, left: bool = True) -> Tensor:
    """Solve `A @ X = B`, or without `left`, `X @ A = B`. `B` may be a vector for each matrix."""
    _require_square("solve", A)
    require_one_dtype("solve", A, B)
    if left and (B.ndim == 1 or B.shape == A.shape[:-1]):
        return _solve_matrices(A, B[..., None])[..., 0]
    return _solve_matrices(A, B) if left else _solve_matrices(A.mT, B.mT).mT.clone()


def _solve_matrices(A: Tensor, B: Tensor) -> Tensor:
    if B.ndim < 2 or B.shape[-2] != A.shape[-1]:
        raise ShapeError(f"matrices of shapes {A.shape} and {B.shape} make no linear system")
    batch = broadcast_shapes(A.shape[:-2], B.shape[:-2])
    x = _stacked(B, batch)
    if x.numel():
        x, is_regular = _solved(_stacked(A, batch), x)
        require(is_regular, "the matrix is singular")
    return x.to(B.dtype).reshape(*batch, *B.shape[-2:])


@op(autocast="float32")
def inv(A: TensorLike) -> Tensor:
    """Invert square matrices."""
    _require_square("inv", A)
    return _solve_matrices(A, eye(A.shape[-1], dtype=A.dtype))


class LogDeterminant(NamedTuple):
    """What `slogdet` finds."""

    sign: Tensor
    logabsdet: Tensor


@op
def _log_determinants(a: Tensor) -> tuple[Tensor, Tensor]:
    factors, _, sign, _ = _pivoted(a)
    pivots = factors.diagonal(0, 1, 2)
    return sign * pivots.sign().prod(1), pivots.abs().log().sum(1)


@_log_determinants.gradient
def _(dy: tuple[Tensor, ...], y: tuple[Tensor, ...], a: Tensor) -> Tensor:
    return _solved(a.mT, dy[1][:, None, None] * eye(a.shape[1], dtype=a.dtype))[0]


@op(autocast="float32")
def slogdet(A: TensorLike) -> LogDeterminant:
    """Find the sign of each matrix's determinant, and the logarithm of its absolute value."""
    _require_square("slogdet", A)
    batch = A.shape[:-2]
    if not A.numel():
        return LogDeterminant(A.new_ones(batch), A.new_zeros(batch))
    return LogDeterminant(
        *(y.to(A.dtype).view(batch) for y in _log_determinants(_stacked(A, batch)))
    )


@op(autocast="float32")
def logdet(input: TensorLike) -> Tensor:
    """Take the logarithm of each matrix's determinant."""
    sign, logarithm = slogdet(input)
    return where(sign < 0, math.nan, logarithm)


@op
def _determinants(a: Tensor) -> Tensor:
    factors, _, sign, _ = _pivoted(a)
    return sign * factors.diagonal(0, 1, 2).prod(1)


@_determinants.gradient
def _(dy: Tensor, y: Tensor, a: Tensor) -> Tensor:
    """As in PyTorch, a singular matrix gets zeros, and not its cofactors."""
    identity, y = eye(a.shape[1], dtype=a.dtype), y[:, None, None]
    return _solved(where(y == 0, identity, a.mT), dy[:, None, None] * y * identity)[0]


@op(autocast="float32")
def determinant(a: Tensor) -> Tensor:
    """Find each matrix's determinant."""
    _require_square("det", a)
    batch = a.shape[:-2]
    if not a.numel():
        return a.new_ones(batch)
    return _determinants(_stacked(a, batch)).to(a.dtype).view(batch)


@op(autocast="float32")
def matrix_power(input: TensorLike, n: int) -> Tensor:
    """Multiply each square matrix by itself `n` times, or for a negative `n`, its inverse."""
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise ShapeError(f"matrix_power takes square matrices, not shape {input.shape}")
    if n < 0:
        return matrix_power(inv(input), -n)
    if n < 2:
        return (input if n else eye(input.shape[-1], dtype=input.dtype).expand_as(input)).clone()
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half
