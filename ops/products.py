"""Further products of vectors and matrices, made of those in `linalg`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..base.errors import ArgumentError, ShapeError
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor
from .axes import axis_of, with_index
from .creation import ones_like
from .cumulative import cumprod
from .linalg import dot, einsum, matmul, mm, outer, require_one_dtype, scaled_sum
from .shapes import cat
from .views import broadcast_tensors, diagonal


def mv(input: TensorLike, vec: TensorLike) -> Tensor:
    """Multiply a matrix by a vector."""
    if (input.ndim, vec.ndim) != (2, 1):
        raise ShapeError(f"mv takes a matrix and a vector, not {input.shape} and {vec.shape}")
    return matmul(input, vec)


def vdot(input: TensorLike, other: TensorLike) -> Tensor:
    """Take the inner product of two vectors."""
    return dot(input, other)


@op(autocast="half")
def addmv(
    input: TensorLike, mat: TensorLike, vec: TensorLike, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Compute `beta * input + alpha * mv(mat, vec)`."""
    return scaled_sum(input, mv(mat, vec), beta, alpha)


@op(autocast="half")
def addr(
    input: TensorLike, vec1: TensorLike, vec2: TensorLike, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Compute `beta * input + alpha * outer(vec1, vec2)`."""
    product = outer(vec1, vec2)
    return scaled_sum(input, product, beta, alpha).to((input * product).dtype)


@op(autocast="half")
def addbmm(
    input: TensorLike, batch1: TensorLike, batch2: TensorLike, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Compute `beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    return scaled_sum(input, tensordot(batch1, batch2, ([0, 2], [0, 1])), beta, alpha)


@op(autocast="half")
def tensordot(a: TensorLike, b: TensorLike, dims: Any = 2) -> Tensor:
    """Multiply, and sum over the last `dims` axes of `a` and the first of `b`, or over two lists of axes."""
    require_one_dtype("tensordot", a, b)
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise ShapeError(f"shapes {a.shape} and {b.shape} have no {dims} axes to sum over")
        dims = range(a.ndim - dims, a.ndim), range(dims)
    left, right = ([axis_of(d, x.ndim) for d in ds] for x, ds in zip((a, b), dims, strict=True))
    if not len(left) == len(right) == len(set(left)) == len(set(right)):
        raise ArgumentError(f"the axes {dims} do not make pairs")
    first = [chr(ord("a") + k) for k in range(a.ndim)]
    second = [
        first[left[right.index(k)]] if k in right else chr(ord("A") + k) for k in range(b.ndim)
    ]
    kept = [label for label in first + second if (label in first) != (label in second)]
    return einsum("{},{}->{}".format(*map("".join, (first, second, kept))), a, b)


@op(autocast="half")
def inner(input: TensorLike, other: TensorLike) -> Tensor:
    """Multiply, and sum over the last axis of both tensors."""
    if not (input.ndim and other.ndim):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise ShapeError(f"the last axes of shapes {input.shape} and {other.shape} differ")
    return tensordot(input, other, ([-1], [-1]))


@op(autocast="half")
def vecdot(x: TensorLike, y: TensorLike, *, dim: int = -1) -> Tensor:
    """Take the inner products of the vectors along `dim`. The other axes broadcast."""
    require_one_dtype("vecdot", x, y)
    wide = x.dtype.working
    return (x.to(wide) * y.to(wide)).sum(dim).to(x.dtype)


@op
def kron(input: TensorLike, other: TensorLike) -> Tensor:
    """Take the Kronecker product: a block for each element of `input`, which is that times `other`."""
    rank = max(input.ndim, other.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (input, other))
    blocks = input.view([k for n in first for k in (n, 1)])
    blocks = blocks * other.view([k for n in second for k in (1, n)])
    return blocks.view(list(map(math.prod, zip(first, second, strict=True))))


@op
def cross(input: TensorLike, other: TensorLike, dim: int | None = None) -> Tensor:
    """Take the cross products of the vectors along `dim`, by default the first axis of size 3."""
    axis = axis_of(
        next((k for k, n in enumerate(input.shape) if n == 3), 0) if dim is None else dim,
        input.ndim,
    )
    if not (input.ndim == other.ndim > 0 and input.shape[axis] == other.shape[axis] == 3):
        raise ShapeError(f"cross needs vectors of 3, not shapes {input.shape} and {other.shape}")
    a, b = broadcast_tensors(input, other)

    def element(*i: Scalar) -> Scalar:
        j, k = (with_index(i, axis, (i[axis] + step) % 3) for step in (1, 2))
        return a[j] * b[k] - a[k] * b[j]

    return compute(element, a.shape)


@op
def trace(input: TensorLike) -> Tensor:
    """Add up the main diagonal of a matrix."""
    if input.ndim != 2:
        raise ShapeError(f"trace takes a matrix, not shape {input.shape}")
    return diagonal(input).sum()


@op(autocast="half")
def bilinear(
    input1: TensorLike, input2: TensorLike, weight: TensorLike, bias: TensorLike | None = None
) -> Tensor:
    """Compute `input1 @ weight[o] @ input2 + bias[o]` for each output `o`."""
    require_one_dtype("bilinear", input1, input2, weight, bias)
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (
        *input1.shape[-1:],
        *input2.shape[-1:],
    ):
        raise ShapeError(
            f"inputs of shapes {input1.shape} and {input2.shape} do not fit weights of {weight.shape}"
        )
    product = einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


@op(autocast="half")
def multi_dot(tensors: Sequence[TensorLike]) -> Tensor:
    """Multiply a chain of matrices, in the cheapest order. The first and the last may be vectors."""
    if len(tensors) < 2 or any(x.ndim not in (1, 2) for x in tensors):
        raise ShapeError(f"multi_dot takes two matrices or more, not {[x.shape for x in tensors]}")
    first, *middle, last = tensors
    chain = [
        first[None] if first.ndim == 1 else first,
        *middle,
        last[:, None] if last.ndim == 1 else last,
    ]
    sizes = [capacity(n) for n in (chain[0].shape[0], *(x.shape[-1] for x in chain))]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The work for a part of the chain, and where its last product splits it."""
        splits = (
            (
                cheapest(start, k)[0]
                + cheapest(k, stop)[0]
                + sizes[start] * sizes[k] * sizes[stop],
                k,
            )
            for k in range(start + 1, stop)
        )
        return min(splits, default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        k = cheapest(start, stop)[1]
        return chain[start] if k == start else mm(product(start, k), product(k, stop))

    return product(0, len(chain)).view((*first.shape[:-1], *last.shape[1:]))


@op
def vander(x: TensorLike, *, N: int | None = None) -> Tensor:
    """Raise each element to the powers from 0 up to `N`, by default their count, along a new axis."""
    if not x.ndim or (N is not None and N < 1):
        raise ArgumentError(f"cannot take {N} powers of a tensor of shape {x.shape}")
    count, column = x.shape[-1] if N is None else N, x[..., None]
    factors = cat([ones_like(column), column.expand(*x.shape, max(count - 1, 0))], -1)
    return cumprod(factors[..., :count], -1)
