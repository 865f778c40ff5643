"""Fits a call's arrays to a program whose sizes change. It has room for their largest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...dsl.ir.lengths import capacities, evaluated, is_ragged
from ...dsl.ir.values import Shape
from ...runtime.device import DeviceArray


def ragged_among(shapes: Sequence[Shape]) -> dict[int, int]:
    """The most elements that each can have, by position, if that is not always so many."""
    return {k: math.prod(capacities(s)) for k, s in enumerate(shapes) if any(map(is_ragged, s))}


def with_room(array: DeviceArray, elements: int) -> DeviceArray:
    """A copy at the start of so many elements. Kernels may read past a length, and write past one."""
    copy = DeviceArray.empty((elements,), array.dtype, array.device, True).part(0, array.shape)
    copy.copy_from(array)
    return copy


def trimmed(array: DeviceArray, shape: Shape, sizes: Sequence[int]) -> DeviceArray:
    """What a call has made of an output, in memory that a caller may keep many of."""
    part = array.part(0, tuple(evaluated(extent, sizes) for extent in shape))
    copy = DeviceArray.empty(part.shape, part.dtype, part.device, True)
    copy.copy_from(part)
    return copy
