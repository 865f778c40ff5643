"""The memory behind tensors, and the way in for other libraries' arrays."""

from __future__ import annotations

import math
import os
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.errors import DeviceError, DTypeError
from ..dsl.ir.dtypes import DType, as_dtype
from ..dsl.ir.primitives import Array
from ..dsl.ir.values import Shape, Value
from .devices import CPU, Device

if TYPE_CHECKING:
    from ..tracing.trace import Trace

DLPACK_CPU, DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3

# Held while a portable cell moves, and by a call that assigns to one, so that it stays put meanwhile.
moving = threading.RLock()
os.register_at_fork(
    before=moving.acquire, after_in_parent=moving.release, after_in_child=moving.release
)


@dataclass(eq=False, slots=True)
class Cell:
    """What a tensor and its views point at: memory, or a value of the trace that made it."""

    shape: Shape
    dtype: DType
    memory: Any = None  # on the CPU, an array; elsewhere, whatever keeps the address valid
    address: int = 0
    device: Device = CPU
    trace: Trace | None = None
    value: Value | None = None
    is_exported: bool = False  # through DLPack, so another library's array may be this memory
    follows_program: bool = False  # it has no say in where a program runs, and moves there
    is_unreached: bool = False  # it is the gradient of something that the loss did not use
    has_parameter: bool = False

    @classmethod
    def empty(cls, shape: Shape, dtype: DType, device: Device = CPU, pooled: bool = False) -> Cell:
        return cls(shape, dtype, *device.allocate(shape, dtype, pooled), device)

    @classmethod
    def holding(cls, array: Array, device: Device = CPU) -> Cell:
        """A cell with a copy of the array."""
        cell = cls.empty(array.shape, as_dtype(array.dtype), device)
        cell.write(array)
        return cell

    @property
    def kind(self) -> object:
        """All that a trace knows of it."""
        return self.shape, self.dtype, self.follows_program or self.device, self.is_unreached

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        """On the CPU, the memory itself. From any other device, a copy."""
        array: Array = (
            self.memory
            if self.device is CPU
            else self.device.read(self.address, self.shape, self.dtype)
        )
        return array

    def write(self, array: Array) -> None:
        if self.device is CPU:
            self.memory[...] = array
        else:
            # Always a copy: the driver would read pinned memory later, when it may have changed.
            whole = np.array(np.broadcast_to(array, self.shape), self.dtype.numpy, order="C")
            self.device.write(self.address, whole)

    def copy(self, device: Device | None = None) -> Cell:
        if device and device is not self.device:
            return Cell.holding(self.read(), device)
        cell = Cell.empty(self.shape, self.dtype, self.device)
        self.device.copy(cell.address, self.address, self.nbytes)
        return cell

    def on(self, device: Device) -> Cell:
        """Its elements there: in itself if it is there or can move, and otherwise in a copy."""
        if not self.follows_program:
            return self if self.device is device else self.copy(device)
        with moving:
            if self.device is not device:
                moved = self.copy(device)
                self.memory, self.address, self.device = moved.memory, moved.address, device
        return self


def is_on_gpu(x: object) -> bool:
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == DLPACK_CUDA


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or hasattr(x, "__dlpack__")


def as_array(x: Any) -> Array:
    """A NumPy view of a NumPy, PyTorch or other DLPack array."""
    if isinstance(x, np.ndarray):
        if isinstance(x, np.ma.MaskedArray):
            raise DTypeError("a masked array would lose its mask; pass x.filled(value) instead")
        return np.asarray(
            x, as_dtype(x.dtype.newbyteorder("=") if x.dtype.byteorder in "<>" else x.dtype).numpy
        )
    if x.__dlpack_device__()[0] not in (DLPACK_CPU, _DLPACK_PINNED):
        raise DeviceError(
            "this array is neither on the CPU nor on a CUDA GPU; copy it to one of them first"
        )
    if type(x).__module__.partition(".")[0] == "torch":
        import torch

        dtype = as_dtype(x.dtype)
        # NumPy cannot receive bfloat16, but it can receive its bits.
        x = x.detach().view(torch.int16) if dtype is DType.bfloat16 else x.detach()
        return np.from_dlpack(x).view(dtype.numpy)
    return np.from_dlpack(x)
