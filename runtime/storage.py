"""The memory behind tensors, and the way in for other libraries' arrays."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dsl.dtypes import DType, as_dtype
from ..dsl.errors import DeviceError, DTypeError
from ..dsl.primitives import Array
from ..dsl.values import Shape, Value
from ..graph.memory import ALIGNMENT

if TYPE_CHECKING:
    from .trace import Trace

_DLPACK_CPU = 1
_LEAST_POOLED_BYTES, _MOST_POOLED_BYTES, _MOST_POOLED_BLOCKS = 128 << 10, 40 << 20, 8


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class _Pool:
    """Keeps the memory of large results for the next call: fresh pages cost more than most kernels."""

    def __init__(self) -> None:
        self._idle: deque[Array] = deque(maxlen=_MOST_POOLED_BLOCKS)

    def take(self, size: int) -> Array:
        if not _LEAST_POOLED_BYTES <= size <= _MOST_POOLED_BYTES:
            return np.empty(size, np.uint8)
        # Blocks come back whenever the collector runs, so this uses only a deque's atomic steps.
        for _ in range(len(self._idle)):
            with contextlib.suppress(IndexError):
                if (block := self._idle.popleft()).size == size:
                    break
                self._idle.append(block)
        else:
            block = np.empty(size, np.uint8)
        lease = np.frombuffer(block.data, np.uint8)  # every view of it keeps it alive
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return lease


_pool = _Pool()


def allocate(shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Array, int]:
    """An uninitialised array that starts on a cache line, and its address."""
    size = math.prod(shape) * dtype.itemsize + ALIGNMENT
    block = _pool.take(size) if pooled else np.empty(size, np.uint8)
    address = address_of(block)
    skipped = -address % ALIGNMENT
    return np.ndarray(shape, dtype.numpy, block, skipped), address + skipped


@dataclass(eq=False, slots=True)
class Cell:
    """What a tensor and its views point at: memory, or a value of the trace that made it."""

    shape: Shape
    dtype: DType
    array: Array | None = None
    address: int = 0
    trace: Trace | None = None
    value: Value | None = None
    is_exported: bool = False  # through DLPack, so another library's array may be this memory

    @classmethod
    def empty(cls, shape: Shape, dtype: DType, pooled: bool = False) -> Cell:
        return cls(shape, dtype, *allocate(shape, dtype, pooled))

    @classmethod
    def holding(cls, array: Array) -> Cell:
        """A cell with a copy of the array."""
        cell = cls.empty(array.shape, as_dtype(array.dtype))
        assert cell.array is not None
        cell.array[...] = array
        return cell

    def copy(self) -> Cell:
        assert self.array is not None
        return Cell.holding(self.array)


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
    if x.__dlpack_device__()[0] != _DLPACK_CPU:
        raise DeviceError("this array is not in the CPU's memory; copy it there first")
    if type(x).__module__.partition(".")[0] == "torch":
        import torch

        dtype = as_dtype(x.dtype)
        # NumPy cannot receive bfloat16, but it can receive its bits.
        x = x.detach().view(torch.int16) if dtype is DType.bfloat16 else x.detach()
        return np.from_dlpack(x).view(dtype.numpy)
    return np.from_dlpack(x)


def check_device(device: object) -> None:
    if device is not None and str(device) != "cpu":
        raise DeviceError(f"device {str(device)!r} is not supported; eingrad runs on 'cpu'")
