"""The CPU as a device. Its arrays are NumPy's, and its work is done by the time a call returns."""

from __future__ import annotations

import ctypes
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.errors import ArgumentError
from ..base.resources import require_memory
from ..codegen.llvm.binary import LlvmBinary
from ..dsl.ir.dtypes import DType, as_dtype
from ..dsl.ir.primitives import Array
from ..dsl.ir.values import Shape
from ..graph.planning.memory import ALIGNMENT
from ..schedules.machine import Machine, host
from .device import Device, DeviceArray
from .executable import (
    CompiledPlan,
    Executable,
    HostLauncher,
    address_of,
    writable_address,
)
from .foreign import DLPACK_CPU, as_array

_LEAST_POOLED_BYTES, _MOST_POOLED_BYTES, _MOST_POOLED_BLOCKS = 128 << 10, 40 << 20, 8


class _Arena(threading.local):
    """All programs on a thread share one arena, as nothing in it outlives a call."""

    size = -1

    def address(self, size: int) -> int:
        if size > self.size:
            self.memory, self.size = None, -1  # free the old one first
            self.memory, self.start = CPU.allocate((size,), DType.uint8)
            self.size = size
        return self.start


_arena = _Arena()


class _Lease(weakref.ref[Array]):
    """Watches the array through which a pooled block is in use."""

    __slots__ = ("block",)
    block: memoryview


class _Pool:
    """Keeps the memory of large results for the next call: fresh pages cost more than most kernels."""

    def __init__(self) -> None:
        self._idle: deque[memoryview] = deque(maxlen=_MOST_POOLED_BLOCKS)
        self._leases: dict[int, _Lease] = {}

    def take(self, size: int) -> Array:
        # Blocks come back whenever the collector runs, so this uses only a deque's atomic steps.
        # The last to have come back is the likeliest to be in cache.
        for _ in range(len(self._idle)):
            try:
                if len(block := self._idle.pop()) == size:
                    break
            except IndexError:
                continue
            self._idle.appendleft(block)
        else:
            block = _fresh(size).data
        array = np.frombuffer(block, np.uint8)  # every view of it keeps it alive
        lease = _Lease(array, self._take_back)
        lease.block, self._leases[id(lease)] = block, lease
        return array

    def _take_back(self, lease: _Lease) -> None:
        self._idle.append(self._leases.pop(id(lease)).block)


def _fresh(size: int) -> Array:
    require_memory(size, "this tensor")
    return np.empty(size, np.uint8)


class _Cpu(Device):
    name, dlpack_id, is_host = "cpu", (DLPACK_CPU, 0), True

    def __init__(self) -> None:
        self._pool = _Pool()

    @property
    def machine(self) -> Machine:
        return host()

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Array, int]:
        """The object is an array, which starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        is_pooled = pooled and _LEAST_POOLED_BYTES <= size <= _MOST_POOLED_BYTES
        block = self._pool.take(size) if is_pooled else _fresh(size)
        address = writable_address(block)
        skipped = -address % ALIGNMENT
        return np.ndarray(shape, dtype.numpy, block, skipped), address + skipped

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        array = np.empty(shape, dtype.numpy)
        self.copy(address_of(array), address, array.nbytes)
        return array

    def write(self, address: int, array: Array) -> None:
        self.copy(address, address_of(array), array.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def repeating(self, binary: LlvmBinary, table: DeviceArray, calls: int) -> Callable[[], None]:
        function = binary.function

        def run() -> None:
            for _ in range(calls):
                function(table.address)

        return run

    def load(self, compiled: CompiledPlan) -> Executable:
        kernels = [binary.function for binary in compiled.binaries]
        launcher = HostLauncher(compiled.launch_list, kernels, self.copy, _arena.address)
        return Executable(compiled, launcher.run)

    def require_room(self, executable: Executable, output_bytes: int) -> None:
        growth = max(executable.compiled.launch_list.arena_bytes - _arena.size, 0)
        require_memory(output_bytes + growth, "this program")

    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def borrow(self, foreign: Any) -> tuple[DeviceArray, None]:
        array = as_array(foreign)
        if not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable):
            raise ArgumentError(
                "on the CPU, only a contiguous, aligned and writable array can be shared; "
                "eg.tensor makes a copy"
            )
        return on_cpu(array), None

    def __reduce__(self) -> str:
        return "CPU"


CPU: Device = _Cpu()


def on_cpu(array: Array) -> DeviceArray:
    """Use the array's own memory if kernels can read it, and otherwise a copy."""
    if array.flags.c_contiguous and array.flags.aligned:
        return DeviceArray(array.shape, as_dtype(array.dtype), array, address_of(array), CPU)
    return DeviceArray.holding(array, CPU)
