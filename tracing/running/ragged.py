"""Fits a call's arrays to a program whose sizes change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...dsl.ir.dtypes import DType
from ...dsl.ir.lengths import capacities, evaluated, is_ragged
from ...dsl.ir.values import Shape
from ...runtime.device import Device, DeviceArray

Layouts = Sequence[tuple[Shape, DType]]


class Sized(NamedTuple):
    """What is the same in all calls with some sizes: the input that has those, and the outputs' forms."""

    sizes: DeviceArray
    outputs: Layouts
    output_bytes: int

    @classmethod
    def of(cls, outputs: Layouts, device: Device, sizes: Sequence[int]) -> Sized:
        own = with_sizes(outputs, sizes)
        return cls(DeviceArray.holding(np.array(sizes, np.int64), device), own, bytes_of(own))


def ragged_among(shapes: Sequence[Shape]) -> dict[int, int]:
    """The most elements that each can have, by position, if that is not always so many."""
    return {k: math.prod(capacities(s)) for k, s in enumerate(shapes) if any(map(is_ragged, s))}


def with_sizes(layouts: Layouts, sizes: Sequence[int]) -> Layouts:
    return [(tuple(evaluated(n, sizes) for n in shape), dtype) for shape, dtype in layouts]


def bytes_of(layouts: Layouts) -> int:
    return sum([math.prod(shape) * dtype.itemsize for shape, dtype in layouts])


def with_room(like: DeviceArray, elements: int) -> DeviceArray:
    """A new array at the start of so many elements, for kernels that may go past its lengths."""
    return DeviceArray.empty((elements,), like.dtype, like.device, True).part(0, like.shape)
