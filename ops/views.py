"""Further views, made of those in `shapes`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ..base.errors import ArgumentError, BoundsError, ShapeError
from ..dsl.ir.values import Shape
from ..tracing.notation import TensorLike, reindex
from ..tracing.tensor import Tensor, as_tensor
from . import axes
from .axes import Sizes, axis_of, sizes_of, with_index
from .shapes import expand, permute, reshape, size, split, view


def along(dim: int, x: Tensor, key: Any) -> tuple[Any, ...]:
    """Make the key that applies `key` to axis `dim` of `x`."""
    return (*[slice(None)] * axis_of(dim, x.ndim), key)


def listed(tensors: Sequence[Any]) -> list[Tensor]:
    """Collect tensors that were given either one by one or as one sequence."""
    is_nested = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    return list(map(as_tensor, tensors[0] if is_nested else tensors))


def broadcast_shapes(*shapes: Sizes) -> Shape:
    """Find the shape that all of these broadcast to."""
    return axes.broadcast_shapes(*(sizes_of([shape]) for shape in shapes))


def broadcast_to(input: TensorLike, size: Sequence[int]) -> Tensor:
    """View the tensor in a shape that it broadcasts to."""
    return expand(input, size)


def broadcast_tensors(*tensors: TensorLike) -> tuple[Tensor, ...]:
    """View each tensor in the shape that all of them broadcast to."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(expand(x, shape) for x in tensors)


def meshgrid(*tensors: TensorLike, indexing: str | None = None) -> tuple[Tensor, ...]:
    """View each vector along its own axis of a grid. "xy" swaps the first two axes of "ij"."""
    vectors = listed(tensors)
    if indexing not in (None, "ij", "xy"):
        raise ArgumentError(f"indexing must be 'ij' or 'xy', not {indexing!r}")
    if any(x.ndim > 1 for x in vectors):
        raise ShapeError(f"meshgrid takes vectors, not shapes {[x.shape for x in vectors]}")
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = order[1::-1]
    shape = [vectors[k].numel() for k in order]
    return tuple(
        expand(view(x, with_index([1] * len(shape), axis, shape[axis])), shape)
        for x, axis in zip(vectors, order, strict=True)
    )


def select(input: TensorLike, dim: int, index: int) -> Tensor:
    """View the slice at one position along `dim`, without that axis."""
    x = as_tensor(input)
    return x._index(along(dim, x, index))


def diagonal(input: TensorLike, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """View a diagonal of two axes as the last axis. A positive `offset` is above the main one."""
    x = movedim(input, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return reindex(x, lambda *b, k: (*b, k, k), (*x.shape[:-2], min(x.shape[-2:])))


def sliding_windows(input: TensorLike, dimension: int, size: int, step: int) -> Tensor:
    """View the windows of `size` elements, `step` apart along `dimension`, on a new last axis."""
    axis, length = axis_of(dimension, input.ndim), input.shape[dimension] if input.ndim else 1
    if not 0 <= size <= length or step < 1:
        raise ShapeError(f"windows of {size} with step {step} do not fit an axis of size {length}")
    if not input.ndim:
        return expand(input, size)
    shape = with_index(input.shape, axis, (length - size) // step + 1)
    return reindex(input, lambda *i, k: with_index(i, axis, step * i[axis] + k), (*shape, size))


def movedim(input: TensorLike, source: Sizes, destination: Sizes) -> Tensor:
    """View the tensor with some axes in new places, and the others in their old order."""
    old, new = ([axis_of(d, input.ndim) for d in sizes_of([ds])] for ds in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ArgumentError(f"cannot move the axes {source} to {destination}")
    moved = dict(zip(new, old, strict=True))
    others = (axis for axis in range(input.ndim) if axis not in old)
    return permute(input, [moved[k] if k in moved else next(others) for k in range(input.ndim)])


def ravel(input: TensorLike) -> Tensor:
    """Merge all the axes into one."""
    return reshape(input, -1)


def reshape_as(input: TensorLike, other: TensorLike) -> Tensor:
    """Give the elements the shape of `other`."""
    return reshape(input, other.shape)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """View `x` with at least `rank` axes. As in NumPy, a second comes first, and a third last."""
    for added, dim in enumerate((0, 0, -1)[:rank]):
        x = x.unsqueeze(dim) if x.ndim == added else x
    return x


def _each_with_rank(tensors: Sequence[Any], rank: int) -> Tensor | tuple[Tensor, ...]:
    views = tuple(with_rank(x, rank) for x in listed(tensors))
    return views[0] if len(tensors) == 1 and not isinstance(tensors[0], list | tuple) else views


def atleast_1d(*tensors: TensorLike) -> Tensor | tuple[Tensor, ...]:
    """View a tensor, or each of several, with at least one axis."""
    return _each_with_rank(tensors, 1)


def atleast_2d(*tensors: TensorLike) -> Tensor | tuple[Tensor, ...]:
    """View a tensor, or each of several, with at least two axes. A vector becomes a row."""
    return _each_with_rank(tensors, 2)


def atleast_3d(*tensors: TensorLike) -> Tensor | tuple[Tensor, ...]:
    """View a tensor, or each of several, with at least three axes. A matrix gets a last one."""
    return _each_with_rank(tensors, 3)


def split_with_sizes(
    input: TensorLike, split_sizes: Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut the tensor into views of the given sizes."""
    return split(input, split_sizes, dim)


def tensor_split(input: TensorLike, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut the tensor into views: so many, of nearly equal sizes, or at the given positions."""
    x, total, cuts = as_tensor(input), size(input, dim), indices_or_sections
    cuts = cuts.tolist() if hasattr(cuts, "tolist") else cuts
    if not isinstance(cuts, Sequence):
        if cuts <= 0:
            raise ArgumentError(f"the number of sections must be positive, not {cuts}")
        cuts = [k * (total // cuts) + min(k, total % cuts) for k in range(1, cuts)]
    pairs = itertools.pairwise([0, *cuts, total])
    return tuple(x._index(along(dim, x, slice(start, stop))) for start, stop in pairs)


def _split_evenly(x: Tensor, cuts: Sizes, axis: int, least_rank: int) -> tuple[Tensor, ...]:
    if x.ndim < least_rank:
        raise BoundsError(f"this split needs {least_rank} axes, but the shape is {x.shape}")
    if isinstance(cuts, int) and cuts > 0 and x.shape[axis] % cuts:
        raise ShapeError(f"axis {axis} of shape {x.shape} has no {cuts} equal parts")
    return tensor_split(x, cuts, axis)


def hsplit(input: TensorLike, indices_or_sections: Sizes) -> tuple[Tensor, ...]:
    """Cut along the columns, or along a vector, into equal views or at the given positions."""
    return _split_evenly(input, indices_or_sections, int(input.ndim > 1), 1)


def vsplit(input: TensorLike, indices_or_sections: Sizes) -> tuple[Tensor, ...]:
    """Cut along the first axis, into equal views or at the given positions."""
    return _split_evenly(input, indices_or_sections, 0, 2)


def dsplit(input: TensorLike, indices_or_sections: Sizes) -> tuple[Tensor, ...]:
    """Cut along the third axis, into equal views or at the given positions."""
    return _split_evenly(input, indices_or_sections, 2, 3)
