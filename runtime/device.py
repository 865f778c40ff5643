"""What every device can do, and `DeviceArray`, an array in one's memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dsl.ir.dtypes import DType, as_dtype
from ..dsl.ir.primitives import Array
from ..dsl.ir.values import Check, Shape
from ..dsl.views import IndexMap
from ..schedules.machine import Machine
from .executable import CompiledPlan, Executable, Observer


class Device:
    """A place where arrays live and programs run. It does its work in the order of the requests."""

    name: str
    dlpack_id: tuple[int, int]  # DLPack's number for its type, and its index among those
    is_host: bool  # whether its memory is this process's own, which NumPy can use in place
    queues_work = False  # its calls return before their work is done

    @property
    def machine(self) -> Machine:
        raise NotImplementedError

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Any, int]:
        """Return an object that keeps some uninitialised memory alive, and that memory's address."""
        raise NotImplementedError

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        """Copy memory to a new array on the host."""
        raise NotImplementedError

    def write(self, address: int, array: Array) -> None:
        """Copy a contiguous array from the host."""
        raise NotImplementedError

    def copy(self, to: int, source: int, nbytes: int) -> None:
        raise NotImplementedError

    def repeating(self, binary: Any, table: DeviceArray, calls: int) -> Callable[[], None]:
        """Make a function that runs one kernel so many times, with the least in between."""
        raise NotImplementedError

    def load(self, compiled: CompiledPlan) -> Executable:
        """Load all the kernels of a plan."""
        raise NotImplementedError

    def require_room(self, executable: Executable, output_bytes: int) -> None:
        """Raise if a run would not fit, where `allocate` promises more memory than there is."""

    def launch(
        self,
        executable: Executable,
        inputs: Sequence[int],
        outputs: Sequence[int],
        checks: Sequence[Check],
        observer: Observer | None,
    ) -> int | None:
        """Run a program that this device has loaded, on the arrays at these addresses.

        Returns the number of a check that failed. A device that does not wait for its work returns
        None, and raises at the next read.
        """
        return executable.run([*inputs, *outputs], None, observer)

    def seconds(self, work: Callable[[], object]) -> float:
        """Call `work`, and say how long the device took over it."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for all work, and raise for any fault in it."""

    def captured(
        self, stream: int, allocate: Callable[[int], tuple[Any, int]]
    ) -> AbstractContextManager[None]:
        """Inside, work goes to a stream that another library is recording, on memory from `allocate`."""
        raise NotImplementedError

    def borrow(self, foreign: Any) -> tuple[DeviceArray, IndexMap | None]:
        """Share another library's array: return its memory, and a view if it is not all of that."""
        raise NotImplementedError

    def give_back(self, foreign: Any) -> None:
        """Keep another library from changing or reusing its array before our work on it is done."""

    def lend_to(self, stream: int | None) -> None:
        """Make the work so far visible to another library, on the stream that DLPack numbers so."""


@dataclass(eq=False, slots=True)
class DeviceArray:
    """A contiguous array in the memory of a device."""

    shape: Shape
    dtype: DType
    owner: Any  # keeps the address valid; on the host, it is a NumPy array of these elements
    address: int
    device: Device

    @classmethod
    def empty(cls, shape: Shape, dtype: DType, device: Device, pooled: bool = False) -> DeviceArray:
        owner, address = device.allocate(shape, dtype, pooled)
        return cls(shape, dtype, owner, address, device)

    @classmethod
    def holding(cls, elements: Array, device: Device) -> DeviceArray:
        """Copy a NumPy array to the device."""
        array = cls.empty(elements.shape, as_dtype(elements.dtype), device)
        array.write(elements)
        return array

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        """Return the memory itself on the host, and a copy from any other device."""
        device = self.device
        elements: Array = (
            self.owner if device.is_host else device.read(self.address, self.shape, self.dtype)
        )
        return elements

    def write(self, elements: Array) -> None:
        if self.device.is_host:
            self.owner[...] = elements
        else:
            # Always a copy: the driver would read pinned memory later, when it may have changed.
            whole = np.array(np.broadcast_to(elements, self.shape), self.dtype.numpy, order="C")
            self.device.write(self.address, whole)

    def part(self, start: int, shape: Shape) -> DeviceArray:
        """Return the elements from position `start` on as an array in the same memory."""
        owner, skipped = self.owner, start * self.dtype.itemsize
        if self.device.is_host:
            owner = np.ndarray(shape, owner.dtype, owner, skipped)
        return DeviceArray(shape, self.dtype, owner, self.address + skipped, self.device)

    def copy(self) -> DeviceArray:
        array = DeviceArray.empty(self.shape, self.dtype, self.device)
        array.copy_from(self)
        return array

    def copy_from(self, source: DeviceArray) -> None:
        """Take the elements of a like array on the same device."""
        self.device.copy(self.address, source.address, self.nbytes)
