"""NumPy's indexing of whole tensors. Integers and slices give views; index tensors give copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from ..base.integers import ceil_div
from ..dsl.capture import position
from ..dsl.ir.dtypes import BOOL, INT64
from ..dsl.ir.values import Shape
from ..dsl.scalar import Scalar, as_scalar
from ..runtime.foreign import is_array
from ..tracing.function import op
from ..tracing.notation import compute, reindex_by, scatter_max
from ..tracing.tensor import Tensor, as_tensor, portable, tensor
from ..tracing.trace import current_trace
from .axes import as_integer, at, broadcast_shapes
from .creation import full
from .pointwise import where
from .shapes import expand, reshape

# Index tensors by the axis that they index.
_Lookups = dict[int, Tensor]


def _key_entries(key: Any) -> list[Any]:
    """List the key's entries, with lists as tensors and a mask as the positions where it holds."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, list | range) or is_array(entry):
            indices = as_tensor(entry) if is_array(entry) or len(entry) else tensor([], INT64)
            indices = indices if indices is entry else portable(indices)
            if indices.dtype is BOOL:
                mask = indices.numpy() if isinstance(entry, Tensor) else np.asarray(entry)
                entries += [
                    _MaskAxis(portable(tensor(p)), n)
                    for p, n in zip(np.nonzero(mask), mask.shape, strict=True)
                ]
            elif indices.dtype.is_integer:
                entries.append(indices if indices.ndim or current_trace() else int(indices))
            else:
                raise DTypeError(f"an index must hold integers or bools, not {indices.dtype}")
        else:
            entries.append(entry)
    return entries


class _MaskAxis:
    """One axis of a mask: the positions along it where the mask holds, and its size."""

    def __init__(self, positions: Tensor, size: int) -> None:
        self.positions, self.size = positions, size


def _taken(entry: slice, size: int) -> tuple[int, int, int]:
    """A slice's start, step and count. `range(size)[entry]` would need the value of a size that changes."""
    step = 1 if entry.step is None else as_integer(entry.step, "a slice's step")
    if step == 0:
        raise ArgumentError("a slice's step cannot be zero")
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def end(given: Any, default: int) -> int:
        if given is None:
            return default
        place = as_integer(given, "a slice's end")
        return max(place + size, least) if place < 0 else min(place, most)

    first, last = (least, most) if step > 0 else (most, least)
    start, stop = end(entry.start, first), end(entry.stop, last)
    return start, step, max(ceil_div(stop - start, step), 0)


def _apply_slices(x: Tensor, key: Any) -> tuple[Tensor, _Lookups]:
    """Take the view that the key's integers and slices give, and return the lookups that remain."""
    entries = _key_entries(key)
    used = sum(entry is not None and entry is not Ellipsis for entry in entries)
    ellipses = [k for k, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if used > x.ndim or len(ellipses) > 1:
        raise BoundsError(f"too many indices for a tensor of shape {x.shape}")
    entries[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (x.ndim - used)

    shape: list[int] = []
    # For each axis of `x`: where it starts, its step, and the view's axis that moves along it.
    sources: list[tuple[Any, int, int | None]] = []
    lookups: _Lookups = {}
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        size = x.shape[len(sources)]
        if isinstance(entry, _MaskAxis) and entry.size != size:
            raise ShapeError(
                f"a mask of size {entry.size} does not fit axis {len(sources)} of shape {x.shape}"
            )
        if isinstance(entry, Tensor) and not entry.ndim:
            sources.append((entry, 0, None))
            continue
        if isinstance(entry, Tensor | _MaskAxis):
            lookups[len(shape)] = entry if isinstance(entry, Tensor) else entry.positions
            entry = slice(None)
        if isinstance(entry, slice):
            start, step, count = _taken(entry, size)
            sources.append((start, step, len(shape)))
            shape.append(count)
        elif isinstance(entry, bool):
            raise DTypeError("True and False are not indices; use None to add an axis")
        elif -size <= (place := as_integer(entry, "an index")) < size:
            sources.append((place + size if place < 0 else place, 0, None))
        else:
            raise BoundsError(
                f"index {entry} is out of range for axis {len(sources)} of shape {x.shape}"
            )

    return reindex_by(x, _sliced, shape, tuple(sources), x.shape), lookups


def _sliced(
    i: Sequence[Scalar], sources: Sequence[tuple[Any, int, int | None]], shape: Shape
) -> list[Any]:
    return [
        _wrap_negative(start, size) if axis is None else start + step * i[axis]
        for (start, step, axis), size in zip(sources, shape, strict=True)
    ]


def _result_layout(x: Tensor, lookups: _Lookups) -> tuple[Shape, int, int]:
    """Find the result's shape, and the range of its axes that the index tensors run over."""
    looked_up, axes = (
        broadcast_shapes(*(indices.shape for indices in lookups.values())),
        sorted(lookups),
    )
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    kept = [n for axis, n in enumerate(x.shape) if axis not in lookups]
    return (*kept[:first], *looked_up, *kept[first:]), first, first + len(looked_up)


def _subscripts(x: Tensor, lookups: _Lookups, i: Sequence[Any]) -> tuple[Any, ...]:
    """Find the place in `x` that the result's element at `i` comes from."""
    _, first, stop = _result_layout(x, lookups)
    kept = iter((*i[:first], *i[stop:]))

    return tuple(
        _wrap_negative(at(lookups[axis], i[first:stop]), size) if axis in lookups else next(kept)
        for axis, size in enumerate(x.shape)
    )


def _wrap_negative(index: Any, size: int) -> Scalar:
    """Count a negative index from the end."""
    position = as_scalar(index).to(INT64)
    return where(position < 0, position + size, position)


@op
def lookup(x: Tensor, lookups: _Lookups) -> Tensor:
    """Copy out the elements that the index tensors name."""
    return compute(lambda *i: x[_subscripts(x, lookups, i)], _result_layout(x, lookups)[0])


@op
def put(x: Tensor, lookups: _Lookups, value: Tensor) -> Tensor:
    """Copy `x`, with `value` at the looked-up places. Where a place repeats, the last value wins."""
    shape, first, stop = _result_layout(x, lookups)
    axes, looked_up = sorted(lookups), shape[first:stop]
    values = reshape(expand(value, shape), (*shape[:first], math.prod(looked_up), *shape[stop:]))

    def place(*i: Scalar) -> tuple[Any, ...]:
        return tuple(
            _wrap_negative(at(lookups[axis], i), x.shape[axis]) for axis in axes
        ), position()

    # For each place along the looked-up axes, which of the values goes there.
    writers = scatter_max(full([x.shape[axis] for axis in axes], -1), place, looked_up)

    def element(*i: Scalar) -> Scalar:
        writer = writers[tuple(i[axis] for axis in axes)]
        kept = [index for axis, index in enumerate(i) if axis not in lookups]
        return where(writer >= 0, values[*kept[:first], writer, *kept[first:]].to(x.dtype), x[i])

    return compute(element, x.shape)


def index(x: Tensor, key: Any) -> Tensor:
    """Compute `x[key]`, as NumPy does."""
    sliced, lookups = _apply_slices(x, key)
    return lookup(sliced, lookups) if lookups else sliced


def index_assign(x: Tensor, key: Any, value: Any) -> None:
    """Carry out `x[key] = value`, as NumPy does."""
    value = as_tensor(value) if is_array(value) else tensor(value, x.dtype)
    if (
        is_array(key)
        and as_tensor(key).dtype is BOOL
        and not value.shape
        and key.shape == x.shape[: len(key.shape)]
    ):
        # How many elements a mask picks is not known in a trace, and for one value it does not matter.
        mask = as_tensor(key)
        x.assign(where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), value.to(x.dtype), x))
        return
    sliced, lookups = _apply_slices(x, key)
    rank = len(_result_layout(sliced, lookups)[0]) if lookups else sliced.ndim
    while value.ndim > rank and value.shape[0] == 1:
        value = value.squeeze(0)
    sliced.assign(put(sliced, lookups, value) if lookups else value)
