"""Views, which move no data, and the operators that join tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, overload

from ..base.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from ..base.integers import ceil_div
from ..dsl.ir.affine import strides_of
from ..dsl.ir.dtypes import promote
from ..dsl.ir.values import Shape
from ..dsl.scalar import Scalar
from ..dsl.views import broadcast_indices, repeats
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reindex_by
from ..tracing.tensor import Tensor, as_tensor
from ..tracing.trace import current_trace
from .axes import (
    Dims,
    Sizes,
    are_alike,
    as_integer,
    axes_of,
    axis_of,
    sizes_of,
    with_index,
    without,
)
from .pointwise import clone, where


@overload
def size(input: TensorLike, dim: None = None) -> Shape: ...
@overload
def size(input: TensorLike, dim: int) -> int: ...
def size(input: Tensor, dim: int | None = None) -> Shape | int:
    """Return the shape, or the size of axis `dim`."""
    if dim is not None and not input.ndim:
        raise BoundsError(f"a 0-d tensor has no dimension {dim}")
    return input.shape if dim is None else input.shape[axis_of(dim, input.ndim)]


def _infer_missing_size(shape: Shape, source: Shape) -> Shape:
    """Work out the -1 in `shape`, if any, so that it has as many elements as `source`."""
    known, total = math.prod(n for n in shape if n != -1), math.prod(source)
    if shape.count(-1) == 1 and known > 0:
        shape = tuple(total // known if n == -1 else n for n in shape)
    if any(n < 0 for n in shape) or math.prod(shape) != total:
        raise ShapeError(f"a tensor of shape {source} cannot be reshaped to {shape}")
    return shape


def view(input: TensorLike, *shape: Sizes) -> Tensor:
    """View the elements, in row-major order, in another shape. One size may be -1.

    Unlike PyTorch's, it accepts any layout.
    """
    x = as_tensor(input)
    target = _infer_missing_size(sizes_of(shape), x.shape)
    return reindex_by(x, _reshaped, target, target, x.shape)


def _reshaped(i: Sequence[Scalar], target: Shape, source: Shape) -> list[Any]:
    position = sum(index * stride for index, stride in zip(i, strides_of(target), strict=True))
    return [
        position // max(stride, 1) % max(n, 1)
        for stride, n in zip(strides_of(source), source, strict=True)
    ]


def reshape(input: TensorLike, *shape: Sizes) -> Tensor:
    """Give the elements another shape: as a view where PyTorch's is one, and otherwise as a copy."""
    result = view(input, *shape)
    return result if result.view_ and result.view_.to_backing.is_affine else clone(result)


def view_as(input: TensorLike, other: TensorLike) -> Tensor:
    """View the tensor in the shape of `other`."""
    return view(input, other.shape)


def flatten(input: TensorLike, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim` into one."""
    shape = tuple(input.shape)
    first, last = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape))
    if first > last:
        raise ArgumentError(f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}")
    return reshape(input, *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def unflatten(input: TensorLike, dim: int, sizes: Sequence[int]) -> Tensor:
    """View axis `dim` as several axes of the given sizes."""
    shape, axis = input.shape, axis_of(dim, input.ndim)
    return view(
        input,
        *shape[:axis],
        *_infer_missing_size(sizes_of([sizes]), shape[axis : axis + 1]),
        *shape[axis + 1 :],
    )


def permute(input: TensorLike, *dims: Sizes) -> Tensor:
    """View the axes in the given order."""
    order = [axis_of(dim, input.ndim) for dim in sizes_of(dims)]
    if sorted(order) != list(range(input.ndim)):
        raise ArgumentError(f"{sizes_of(dims)} is not an order of the {input.ndim} axes")
    return reindex_by(input, _permuted, [input.shape[axis] for axis in order], *order)


def _permuted(i: Sequence[Scalar], *order: int) -> list[Scalar]:
    return [i[order.index(axis)] for axis in range(len(order))]


def transpose(input: TensorLike, dim0: int, dim1: int) -> Tensor:
    """View the tensor with two axes swapped."""
    a, b = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    return permute(input, [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)])


def reversed_axes(input: TensorLike) -> Tensor:
    """View the axes in reverse order."""
    return permute(input, range(input.ndim)[::-1])


def matrix_transpose(input: TensorLike) -> Tensor:
    """View the tensor with its last two axes swapped."""
    return transpose(input, -2, -1)


def t(input: TensorLike) -> Tensor:
    """View a matrix transposed. A vector or a 0-d tensor stays as it is."""
    if input.ndim > 2:
        raise ShapeError(f"t() takes at most a matrix, not shape {input.shape}; use transpose")
    return reversed_axes(input)


def squeeze(input: TensorLike, dim: Dims = None) -> Tensor:
    """View the tensor without its axes of size 1, or without those among `dim`."""
    axes = () if dim in ((), []) else axes_of(dim, input.ndim)
    return view(input, [n for axis, n in enumerate(input.shape) if axis not in axes or n != 1])


def unsqueeze(input: TensorLike, dim: int) -> Tensor:
    """View the tensor with a new axis of size 1 at `dim`."""
    axis = axis_of(dim, input.ndim + 1)
    return reindex_by(input, without, (*input.shape[:axis], 1, *input.shape[axis:]), axis)


def expand(input: TensorLike, *sizes: Sizes) -> Tensor:
    """Repeat axes of size 1, and add leading ones, with no copy. -1 keeps a size."""
    wanted = sizes_of(sizes)
    own = (None,) * (len(wanted) - input.ndim) + input.shape
    shape = [old if new == -1 else new for old, new in zip(own, wanted, strict=False)]
    if len(own) != len(wanted) or any(
        n is None or not (old is None or repeats(old) or old == n)
        for old, n in zip(own, shape, strict=True)
    ):
        raise ShapeError(f"a tensor of shape {input.shape} cannot be expanded to {wanted}")
    return reindex_by(input, broadcast_indices, shape, tuple(input.shape))


def expand_as(input: TensorLike, other: TensorLike) -> Tensor:
    """Expand the tensor to the shape of `other`."""
    return expand(input, other.shape)


def narrow(input: TensorLike, dim: int, start: int | Tensor, length: int) -> Tensor:
    """View `length` elements along `dim`, from `start` on, which may be a 0-d tensor."""
    axis, total = axis_of(dim, input.ndim), size(input, dim)
    if isinstance(start, Tensor) and (start.ndim or not start.dtype.is_integer):
        raise DTypeError(f"start must be one integer, not {start.dtype} of shape {start.shape}")
    first: Tensor | int
    # A start that is not known until the program runs is checked then.
    if isinstance(start, Tensor) and current_trace():
        first, fits = where(start < 0, start + total, start), 0 <= length <= total
    else:
        first = as_integer(start, "start") + total * (as_integer(start, "start") < 0)
        fits = 0 <= first <= first + length <= total
    if not fits:
        raise BoundsError(
            f"{length} elements from {start} on do not fit in axis {dim} of shape {input.shape}"
        )
    return reindex_by(input, _shifted, with_index(input.shape, axis, length), axis, first)


def _shifted(i: Sequence[Scalar], axis: int, first: Any) -> Sequence[Scalar]:
    return with_index(i, axis, i[axis] + first)


def split(
    tensor: TensorLike, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut the tensor into views of one size, the last perhaps shorter, or of the given sizes."""
    total, sections = size(tensor, dim), split_size_or_sections
    if not isinstance(sections, Sequence):
        if sections <= 0 and total:
            raise ArgumentError(f"split needs a positive size, not {sections}")
        each, sections = sections, []
        while (left := total - each * len(sections)) > each:
            sections.append(each)
        sections.append(left)
    if sum(sections) != total:
        raise ShapeError(f"the sizes {list(sections)} do not add up to {total}")
    starts = itertools.accumulate(sections, initial=0)
    return tuple(
        narrow(tensor, dim, start, length) for start, length in zip(starts, sections, strict=False)
    )


def chunk(input: TensorLike, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut the tensor into at most `chunks` views of one size, the last perhaps shorter."""
    if chunks <= 0:
        raise ArgumentError(f"chunk needs a positive number of chunks, not {chunks}")
    total = size(input, dim)
    return split(input, ceil_div(total, chunks) if total else [0] * chunks, dim)


def unbind(input: TensorLike, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut the tensor into a view for each position along `dim`, without that axis."""
    return tuple(squeeze(piece, dim) for piece in split(input, [1] * size(input, dim), dim))


@op
def flip(input: TensorLike, dims: Sizes, *more: int) -> Tensor:
    """Copy the tensor, with the elements along `dims` in reverse order."""
    given = sizes_of([dims, *more])
    axes, shape = axes_of(given, input.ndim) if given else (), input.shape
    return compute(
        lambda *i: input[*(shape[a] - 1 - k if a in axes else k for a, k in enumerate(i))], shape
    )


@op
def cat(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    if not tensors or not all(x.ndim for x in tensors):
        raise ShapeError("cat needs at least one tensor, and none of them 0-d")
    dtype = reduce(promote, (x.dtype for x in tensors))
    # PyTorch lets an empty vector join tensors of any shape.
    tensors = [x for x in tensors if x.shape != (0,)] or tensors
    axis = axis_of(dim, tensors[0].ndim) if tensors[0].shape != (0,) else 0
    if not are_alike([(x.ndim, without(x.shape, axis)) for x in tensors]):
        raise ShapeError(f"shapes {[x.shape for x in tensors]} differ in more than axis {dim}")
    starts = list(itertools.accumulate((x.shape[axis] for x in tensors), initial=0))

    def pick(i: Sequence[Scalar], first: int, stop: int) -> Scalar:
        if stop - first == 1:
            return tensors[first][with_index(i, axis, i[axis] - starts[first])].to(dtype)
        middle = (first + stop) // 2
        return where(i[axis] < starts[middle], pick(i, first, middle), pick(i, middle, stop))

    return compute(
        lambda *i: pick(i, 0, len(tensors)), with_index(tensors[0].shape, axis, starts[-1])
    )


@op
def stack(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    if not (tensors and are_alike([x.shape for x in tensors])):
        raise ShapeError(f"stack needs tensors of one shape, not {[x.shape for x in tensors]}")
    return cat([unsqueeze(x, dim) for x in tensors], dim)
