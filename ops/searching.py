"""Finding elements: by position, by a binary search, and by counting.

Where the result's shape depends on the data, a call outside `jit` reads the count first. Inside, it
needs `size=`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, overload

from ..base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from ..dsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, scatter_add, scatter_max
from ..tracing.scan import scan
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor, as_tensor, tensor
from ..tracing.trace import current_trace
from .axes import axis_of, broadcast_shapes, with_index
from .creation import full, zeros
from .cumulative import cumsum
from .pointwise import isnan, maximum, minimum, where
from .reductions import require_floats
from .selection import gather
from .shapes import stack
from .sorting import sort
from .views import broadcast_tensors


def _size_from_data(name: str, size: int | None, count: Callable[[], Any]) -> int:
    if size is None and current_trace():
        raise TraceError(
            f"the shape of {name}'s result depends on the data, which is not known inside jit; "
            "pass size=, or keep the shape and mask with eg.where"
        )
    if size is not None and size < 0:
        raise ArgumentError(f"size cannot be {size}")
    return int(count()) if size is None else size


@op
def take(input: TensorLike, index: TensorLike) -> Tensor:
    """Read the elements at positions that count them in order; the result has the shape of `index`."""
    return input.flatten()[index.flatten()].view(index.shape)


@op
def take_along_dim(input: TensorLike, indices: TensorLike, dim: int | None = None) -> Tensor:
    """Like `gather`, but the other axes broadcast. With no `dim`, both tensors are flattened."""
    if dim is None:
        return take(input, indices.flatten())
    if input.ndim != indices.ndim:
        raise ShapeError(f"indices of shape {indices.shape} do not fit shape {input.shape}")
    axis = axis_of(dim, input.ndim)
    shape = broadcast_shapes(*(with_index(x.shape, axis, 1) for x in (input, indices)))
    x, positions = (t.expand(with_index(shape, axis, -1)) for t in (input, indices))
    length = x.shape[axis] if x.ndim else 1
    return gather(x, axis, where(positions < 0, positions + length, positions))


@op
def count_nonzero(input: TensorLike, dim: Any = None) -> Tensor:
    """Count the elements along `dim` that are not zero."""
    return (input != 0).sum(dim)


def first_true(flags: Tensor, size: int) -> Tensor:
    """The positions of the first `size` true elements of a vector, and then -1."""
    counts = cumsum(flags, 0)
    if not size:
        return zeros(0, dtype=INT64)
    return scatter_max(
        full((size,), -1),
        lambda k: (minimum(maximum(counts[k] - 1, 0), size - 1), k),
        flags.shape,
        lambda k: flags[k] & (counts[k] <= size),
    )


def _read_or_zero(values: Tensor, positions: Tensor) -> Tensor:
    zero = as_scalar(0).to(values.dtype)
    return compute(lambda k: where(positions[k] >= 0, values[positions[k]], zero), positions.shape)


@op
def unravel_index(indices: TensorLike, shape: Any) -> tuple[Tensor, ...]:
    """Turn positions that count the elements of a shape into a tensor of subscripts for each axis."""
    sizes = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
    positions = indices.to(INT64)
    return tuple(
        positions // max(math.prod(sizes[axis + 1 :]), 1) % max(size, 1)
        for axis, size in enumerate(sizes)
    )


@op
def nonzero_static(input: TensorLike, *, size: int, fill_value: int = -1) -> Tensor:
    """List the subscripts of the first `size` nonzero elements, and then rows of `fill_value`."""
    if not input.ndim:
        return zeros(size, 0, dtype=INT64)
    found = first_true(input.flatten() != 0, size)
    return where(found[:, None] < 0, fill_value, stack(unravel_index(found, input.shape), 1))


@overload
def nonzero(
    input: TensorLike,
    *,
    as_tuple: Literal[False] = False,
    size: int | None = None,
    fill_value: int = -1,
) -> Tensor: ...
@overload
def nonzero(
    input: TensorLike, *, as_tuple: Literal[True], size: int | None = None, fill_value: int = -1
) -> tuple[Tensor, ...]: ...
def nonzero(
    input: TensorLike, *, as_tuple: bool = False, size: int | None = None, fill_value: int = -1
) -> Tensor | tuple[Tensor, ...]:
    """List the subscripts of the nonzero elements: a row for each, or a vector for each axis.

    Inside `jit` it needs `size`, to which the list is cut, or padded with `fill_value`.
    """
    x = as_tensor(input)
    count = _size_from_data("nonzero", size, lambda: count_nonzero(x))
    rows = nonzero_static(
        x.view(1) if as_tuple and not x.ndim else x, size=count, fill_value=fill_value
    )
    return rows.unbind(1) if as_tuple else rows


def argwhere(input: TensorLike, *, size: int | None = None) -> Tensor:
    """List the subscripts of the nonzero elements, as `nonzero` does."""
    return nonzero(input, size=size)


@op
def _selected(x: Tensor, mask: Tensor, size: int) -> Tensor:
    return _read_or_zero(x.flatten(), first_true(mask.flatten(), size))


def masked_select(input: TensorLike, mask: TensorLike, *, size: int | None = None) -> Tensor:
    """List the elements where `mask` is true.

    Inside `jit` it needs `size`, to which the list is cut, or padded with zeros.
    """
    x, flags = broadcast_tensors(input, mask)
    if flags.dtype is not BOOL:
        raise DTypeError(f"a mask must hold bools, not {flags.dtype}")
    return _selected(x, flags, _size_from_data("masked_select", size, flags.sum))


@op
def searchsorted(
    sorted_sequence: TensorLike,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: TensorLike | None = None,
) -> Tensor:
    """Find where each value would go in a sorted last axis: before its equals, or `right` after them."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise ArgumentError(f"side must be 'left' or 'right', and agree with right, not {side!r}")
    rows = sorted_sequence if sorter is None else gather(sorted_sequence, -1, sorter)
    shape = getattr(input, "shape", ())
    if not rows.ndim or (rows.ndim > 1 and rows.shape[:-1] != shape[:-1]):
        raise ShapeError(f"values of shape {shape} do not fit sequences of shape {rows.shape}")
    length, dtype = rows.shape[-1], INT32 if out_int32 else INT64
    narrow = INT32 if capacity(length) < 1 << 30 else INT64

    def bisect(found: Tensor, step: Tensor) -> tuple[Tensor, None]:
        def element(*i: Scalar) -> Scalar:
            value = input[i] if isinstance(input, Tensor) else as_scalar(input)
            count = found[i] + step[()]
            last = rows[*i[: rows.ndim - 1], minimum(maximum(count.to(INT64) - 1, 0), length - 1)]
            precedes = last <= value if right or side == "right" else last < value
            return where((count <= length) & (precedes | isnan(value)), count, found[i])

        return compute(element, shape), None

    if not length:
        return zeros(shape, dtype=dtype)
    steps = tensor([1 << k for k in reversed(range(capacity(length).bit_length()))], narrow)
    found: Tensor = scan(bisect, zeros(shape, dtype=narrow), steps)[0]
    return found.to(dtype)


@op
def bucketize(
    input: Any, boundaries: TensorLike, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """Count the sorted `boundaries` that are below each value, or with `right`, not above it."""
    if boundaries.ndim != 1:
        raise ShapeError(f"the boundaries must be a vector, not of shape {boundaries.shape}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@op
def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Test whether each element is among `test_elements`. Neither has to be unique."""
    x, known = as_tensor(elements), sort(as_tensor(test_elements).flatten()).values
    if not known.numel():
        return full(x.shape, invert)
    nearest = take(known, searchsorted(known, x).clamp(max=known.shape[0] - 1))
    return nearest != x if invert else nearest == x


@op
def _counted(ids: Tensor, weights: Tensor | None, size: int) -> Tensor:
    dtype = INT64 if weights is None else FLOAT32 if weights.dtype is FLOAT32 else FLOAT64
    return scatter_add(
        zeros(size, dtype=dtype),
        lambda k: (ids[k], 1 if weights is None else weights[k].to(dtype)),
        ids.shape,
    )


def bincount(
    input: TensorLike,
    weights: TensorLike | None = None,
    minlength: int = 0,
    *,
    size: int | None = None,
) -> Tensor:
    """Count how often each whole number from 0 up occurs in a vector, or add up its `weights`.

    Inside `jit` it needs `size`, the number of bins. An element beyond those raises.
    """
    ids = as_tensor(input)
    if not ids.dtype.is_integer:
        raise DTypeError(f"bincount counts integers, not {ids.dtype}")
    if ids.ndim != 1 or (weights is not None and tuple(weights.shape) != ids.shape):
        raise ShapeError("bincount takes a vector, and weights of the same shape")
    if minlength < 0:
        raise ArgumentError(f"minlength cannot be {minlength}")
    bins = _size_from_data("bincount", size, lambda: int(ids.max()) + 1 if ids.numel() else 0)
    return _counted(ids, weights, max(bins, minlength))


@op
def histc(input: TensorLike, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count the elements in equal bins from `min` to `max`, or if those are equal, over all of them."""
    require_floats(input, "histc")
    if bins < 1 or min > max:
        raise ArgumentError(f"there are no {bins} bins from {min} to {max}")
    x = input.detach().flatten().to(input.dtype.working)
    low, high = tensor(min, x.dtype), tensor(max, x.dtype)
    if min == max and x.numel():
        low, high = x.min(), x.max()
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    require(low.isfinite() & high.isfinite(), "histc needs a finite range")
    places = ((x - low) * bins / (high - low)).to(INT64)
    return scatter_add(
        zeros(bins, dtype=INT64),
        lambda k: (minimum(maximum(places[k], 0), bins - 1), 1),
        x.shape,
        lambda k: (x[k] >= low[()]) & (x[k] <= high[()]),
    ).to(input.dtype)


@op
def _starts_of_runs(x: Tensor) -> Tensor:
    return compute(lambda k: where(k > 0, x[k] != x[k - 1], True), x.shape)


@op
def _runs(x: Tensor, starts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run, the run of each element, and the length of each run."""
    runs = cumsum(starts, 0) - 1
    lengths = scatter_add(
        zeros(size, dtype=INT64), lambda k: (runs[k], 1), x.shape, lambda k: runs[k] < size
    )
    return _selected(x, starts, size), runs, lengths


def _distinct(
    name: str, x: Tensor, order: Tensor | None, wanted: tuple[bool, bool], size: int | None
) -> Tensor | tuple[Tensor, ...]:
    flat = x.detach().flatten() if order is None else take(x.detach(), order)
    starts = _starts_of_runs(flat)
    values, runs, lengths = _runs(flat, starts, _size_from_data(name, size, starts.sum))
    if wanted[0] and order is not None:
        runs = runs.scatter(0, order, runs)
    extras = [y for y, asked in zip((runs.view(x.shape), lengths), wanted, strict=True) if asked]
    return (values, *extras) if extras else values


def unique(
    input: TensorLike,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    size: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """List the distinct elements, always in order; if asked, also which each one is, and their counts.

    Inside `jit` it needs `size`, to which the lists are cut, or padded with zeros.
    """
    x = as_tensor(input)
    return _distinct("unique", x, x.flatten().argsort(), (return_inverse, return_counts), size)


def unique_consecutive(
    input: TensorLike,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    size: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Like `unique`, but it only merges equal elements that are next to each other."""
    wanted = return_inverse, return_counts
    return _distinct("unique_consecutive", as_tensor(input), None, wanted, size)
