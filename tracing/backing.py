"""What a tensor and all its views point at."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import Protocol

from ..dsl.ir.dtypes import DType
from ..dsl.ir.values import Shape, Value
from ..runtime.cpu import CPU
from ..runtime.device import Device, DeviceArray

# Held while a backing follows a program, and by a call that assigns to such a one, so that it stays put.
moving = threading.RLock()
os.register_at_fork(
    before=moving.acquire, after_in_parent=moving.release, after_in_child=moving.release
)


class Recording(Protocol):
    """All that a tensor needs to know of the trace that made it."""

    device: Device


@dataclass(eq=False, slots=True)
class Backing:
    """The identity of a tensor's elements, which stays the same when they are replaced or moved.

    A real tensor's has `memory`, and that of a tensor made in a trace has a `value` of that `trace`.
    The stand-in for an argument has neither: each call brings its own memory.
    """

    shape: Shape
    dtype: DType
    device: Device = CPU
    memory: DeviceArray | None = None
    is_exported: bool = False  # through DLPack, so another library's array may be this memory
    follows_program: bool = False  # it has no say in where a program runs, and moves there
    is_unreached: bool = False  # it is the gradient of something that the loss did not use
    has_parameter: bool = False
    trace: Recording | None = None
    value: Value | None = None

    @classmethod
    def of(cls, array: DeviceArray, is_exported: bool = False) -> Backing:
        return cls(array.shape, array.dtype, array.device, array, is_exported)

    @property
    def array(self) -> DeviceArray:
        """The memory of a tensor that is known to be real."""
        assert self.memory is not None
        return self.memory

    @property
    def kind(self) -> object:
        """All that a trace knows of it."""
        return self.shape, self.dtype, self.follows_program or self.device, self.is_unreached

    def on(self, device: Device) -> DeviceArray:
        """Return its elements there: its own memory if that is there or may move, or else a copy."""
        if (array := self.array).device is device:
            return array
        if not self.follows_program:
            return DeviceArray.holding(array.read(), device)
        with moving:
            if self.device is not device:
                self.memory, self.device = DeviceArray.holding(self.array.read(), device), device
            return self.array
