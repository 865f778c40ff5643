"""Operators that put a new tensor together from the elements of others."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.errors import ArgumentError, ShapeError
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .axes import axis_of
from .padding import pad
from .pointwise import where
from .shapes import cat, flip, stack
from .views import diagonal, meshgrid, movedim, with_rank


@op
def hstack(tensors: Sequence[TensorLike]) -> Tensor:
    """Join tensors along their columns, or vectors end to end."""
    parts = [with_rank(x, 1) for x in tensors]
    return cat(parts, int(any(x.ndim > 1 for x in parts[:1])))


@op
def vstack(tensors: Sequence[TensorLike]) -> Tensor:
    """Join tensors along their first axis. A vector counts as a row."""
    return cat([with_rank(x, 2) for x in tensors])


@op
def dstack(tensors: Sequence[TensorLike]) -> Tensor:
    """Join tensors along their third axis, which `atleast_3d` gives them."""
    return cat([with_rank(x, 3) for x in tensors], 2)


@op
def column_stack(tensors: Sequence[TensorLike]) -> Tensor:
    """Join tensors along their columns. A vector counts as a column."""
    return cat([x if x.ndim > 1 else x.view(x.numel(), 1) for x in tensors], 1)


@op
def block_diag(*tensors: TensorLike) -> Tensor:
    """Lay matrices along the diagonal of a matrix of zeros. A vector counts as a row."""
    if any(x.ndim > 2 for x in tensors):
        raise ShapeError(f"block_diag takes matrices, not shapes {[x.shape for x in tensors]}")
    blocks = [with_rank(x, 2) for x in tensors]
    widths = [x.shape[1] for x in blocks]
    return cat([pad(x, (sum(widths[:k]), sum(widths[k + 1 :]))) for k, x in enumerate(blocks)])


@op
def cartesian_prod(*tensors: TensorLike) -> Tensor:
    """List, row by row, every way to take one element from each vector."""
    columns = [grid.flatten() for grid in meshgrid(*tensors)]
    return columns[0].clone() if len(columns) == 1 else stack(columns, 1)


@op
def diag_embed(input: TensorLike, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Lay the last axis along a diagonal of two new axes, with zeros elsewhere."""
    if not input.ndim:
        raise ShapeError("diag_embed needs at least one axis")
    side, zero = input.shape[-1] + abs(offset), as_scalar(0).to(input.dtype)

    def element(*b: Scalar, i: Scalar, j: Scalar) -> Scalar:
        return where(j == i + offset, input[*b, i if offset >= 0 else j], zero)

    matrices = compute(element, (*input.shape[:-1], side, side))
    return movedim(matrices, (-2, -1), (dim1, dim2)).contiguous()


@op
def diag(input: TensorLike, diagonal: int = 0) -> Tensor:
    """Make the matrix that has a vector on a diagonal, or copy a diagonal out of a matrix."""
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, not shape {input.shape}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@op
def diagflat(input: TensorLike, offset: int = 0) -> Tensor:
    """Make the matrix that has all of the tensor's elements on a diagonal."""
    return diag_embed(input.flatten(), offset)


def fill_diagonal_(input: Tensor, fill_value: float) -> Tensor:
    """Set the elements of a matrix's main diagonal."""
    if input.ndim != 2:
        raise ShapeError(f"fill_diagonal_ takes a matrix, not shape {input.shape}")
    diagonal(input).assign(fill_value)
    return input


def fliplr(input: TensorLike) -> Tensor:
    """Copy the tensor, with its columns in reverse order."""
    return flip(input, 1)


def flipud(input: TensorLike) -> Tensor:
    """Copy the tensor, with its rows in reverse order."""
    return flip(input, 0)


@op
def rot90(input: TensorLike, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn the tensor by `k` right angles, from the first of two axes towards the second."""
    if len(dims) != 2 or axis_of(dims[0], input.ndim) == axis_of(dims[1], input.ndim):
        raise ArgumentError(f"rot90 needs two different axes, not {dims}")
    flipped = flip(input, ((), (dims[1],), tuple(dims), (dims[0],))[k % 4])
    return flipped.transpose(*dims).clone() if k % 2 else flipped
