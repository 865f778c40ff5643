"""Products of matrices, and `einsum`."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Sequence
from functools import reduce

from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..dsl.ir.dtypes import INT64, promote
from ..dsl.scalar import Scalar
from ..dsl.views import repeats
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor
from .axes import broadcast_shapes
from .reductions import sum

# A tensor with a label for each axis. The axes of "..." count back from its end: -1, -2, ...
_Labelled = tuple[Tensor, tuple[str | int, ...]]


def require_one_dtype(name: str, *tensors: Tensor | None) -> None:
    dtypes = list(dict.fromkeys(x.dtype for x in tensors if x is not None))
    if len(dtypes) > 1:
        raise DTypeError(
            f"{name} needs operands of one dtype, not {' and '.join(dtypes)}; convert with .to(dtype)"
        )


def _contract(
    operands: Sequence[_Labelled],
    kept: Sequence[str | int],
    sizes: dict[str | int, int],
    dtype: object,
) -> Tensor:
    """Multiply the operands, and sum over every label that is not kept."""
    summed = [
        label
        for label in dict.fromkeys(k for _, labels in operands for k in labels)
        if label not in kept
    ]

    def term(i: Sequence[Scalar], k: Sequence[Scalar]) -> Scalar:
        index = dict(zip((*kept, *summed), (*i, *k), strict=True))
        factors = (
            x[
                *(
                    0 if repeats(n) else index[label]
                    for label, n in zip(labels, x.shape, strict=True)
                )
            ]
            for x, labels in operands
        )
        return reduce(lambda a, b: a * b, factors)

    return compute(
        lambda *i: sum(lambda *k: term(i, k), [sizes[label] for label in summed]).to(dtype),
        [sizes[label] for label in kept],
    )


@op(autocast="half")
def matmul(input: TensorLike, other: TensorLike) -> Tensor:
    """Multiply matrices. Leading axes broadcast, and a vector counts as a row or as a column."""
    a, b = input, other
    require_one_dtype("matmul", a, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (left, row), (right, column) = (
        ("...ik", "i") if a.ndim > 1 else ("k", ""),
        ("...kj", "j") if b.ndim > 1 else ("k", ""),
    )
    return einsum(f"{left},{right}->...{row}{column}", a, b)


@op(autocast="half")
def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """Compute `input @ weight.T + bias`."""
    require_one_dtype("linear", input, weight, bias)

    def element(*b: Scalar, o: Scalar) -> Scalar:
        product = sum(lambda k: input[*b, k] * weight[o, k])
        total = product if bias is None else product + bias[o]
        return total.to(input.dtype) if input.dtype.is_integer else total

    return compute(element)


def _label_axes(term: str, rank: int | None, broadcast_rank: int = 0) -> tuple[str | int, ...]:
    """Label each axis of one term of an equation. The output's term has no known `rank`."""
    before, dots, after = term.partition("...")
    if set(before + after) - set(string.ascii_letters):
        raise ArgumentError(f"einsum's subscripts are letters and at most one '...', not {term!r}")
    hidden = broadcast_rank if rank is None else rank - len(before + after)
    if hidden < 0 or (hidden and not dots and rank is not None):
        raise ShapeError(f"the subscripts {term!r} do not fit a tensor of rank {rank}")
    return (*before, *range(-hidden if dots else 0, 0), *after)


def _parse_equation(
    equation: str, operands: Sequence[Tensor]
) -> tuple[list[_Labelled], tuple[str | int, ...]]:
    """Label the axes of each operand, and those of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise ArgumentError(
            f"the equation {equation!r} has {len(terms)} operands, but got {len(operands)}"
        )
    labelled = [(x, _label_axes(term, x.ndim)) for term, x in zip(terms, operands, strict=True)]
    counts = Counter(label for _, labels in labelled for label in labels)
    if not arrow:
        output = "..." + "".join(
            sorted(k for k, n in counts.items() if n == 1 and isinstance(k, str))
        )
    result = _label_axes(output, None, len([label for label in counts if isinstance(label, int)]))
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        raise ArgumentError(
            f"each output subscript of {equation!r} must appear once, and in an operand"
        )
    return labelled, result


@op(autocast="half")
def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Multiply the operands, and sum over the subscripts that `equation` leaves out of the result.

    Three or more operands are multiplied in pairs, the cheapest pair first.
    """
    tensors = (
        operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    )
    pending, output = _parse_equation(equation, tensors)
    sizes: dict[str | int, int] = {}
    for x, labels in pending:
        for label, n in zip(labels, x.shape, strict=True):
            if not (repeats(known := sizes.get(label, 1)) or repeats(n) or known == n):
                name = label if isinstance(label, str) else "..."
                raise ShapeError(
                    f"subscript {name} of {equation!r} has both size {sizes[label]} and size {n}"
                )
            sizes[label] = known if repeats(n) else n
    dtype = reduce(promote, (x.dtype for x in tensors))
    uses = Counter(label for _, labels in pending for label in set(labels))
    if not dtype.is_floating_point and any(n == 1 and k not in output for k, n in uses.items()):
        # An axis of just one operand is summed away, and `sum` adds integers in int64.
        dtype = INT64
    pending = [(x.to(dtype), labels) for x, labels in pending]
    while len(pending) > 2:
        pairs = [(a, b) for b in range(len(pending)) for a in range(b)]
        a, b = min(
            pairs,
            key=lambda p: math.prod(
                capacity(sizes[k]) for k in {*pending[p[0]][1], *pending[p[1]][1]}
            ),
        )
        pair = [pending.pop(b), pending.pop(a)][::-1]
        needed = {*output, *(label for _, labels in pending for label in labels)}
        kept = tuple(
            label for label in dict.fromkeys((*pair[0][1], *pair[1][1])) if label in needed
        )
        pending.append((_contract(pair, kept, sizes, dtype.working), kept))
    return _contract(pending, output, sizes, dtype)


def _matmul_of_rank(name: str, rank: int, a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim == b.ndim == rank or a.shape[:-2] != b.shape[:-2]:
        raise ShapeError(
            f"{name} takes two tensors of rank {rank} with one batch size, not {a.shape} and {b.shape}"
        )
    return matmul(a, b)


def dot(input: TensorLike, other: TensorLike) -> Tensor:
    """Take the inner product of two vectors."""
    return _matmul_of_rank("dot", 1, input, other)


def mm(input: TensorLike, mat2: TensorLike) -> Tensor:
    """Multiply two matrices, with no broadcasting."""
    return _matmul_of_rank("mm", 2, input, mat2)


def bmm(input: TensorLike, mat2: TensorLike) -> Tensor:
    """Multiply two batches of matrices, with no broadcasting."""
    return _matmul_of_rank("bmm", 3, input, mat2)


def outer(input: TensorLike, vec2: TensorLike) -> Tensor:
    """Multiply each element of one vector by each element of the other, which gives a matrix."""
    return einsum("i,j->ij", input, vec2)


def scaled_sum(addend: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    addend = addend.expand(product.shape)
    if not product.dtype.is_floating_point:
        if beta % 1 or alpha % 1:
            raise ArgumentError(
                f"{product.dtype} needs a whole beta and alpha, not {beta}, {alpha}"
            )
        beta, alpha = int(beta), int(alpha)
    # As in PyTorch, a beta of 0 leaves the addend out, even if it holds NaN.
    return product * alpha if beta == 0 else addend * beta + product * alpha


@op(autocast="half")
def addmm(
    input: TensorLike, mat1: TensorLike, mat2: TensorLike, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Compute `beta * input + alpha * mm(mat1, mat2)`."""
    return scaled_sum(input, mm(mat1, mat2), beta, alpha)


@op(autocast="half")
def baddbmm(
    input: TensorLike, batch1: TensorLike, batch2: TensorLike, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Compute `beta * input + alpha * bmm(batch1, batch2)`."""
    return scaled_sum(input, bmm(batch1, batch2), beta, alpha)
