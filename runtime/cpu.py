"""The CPU as a device. Its arrays are NumPy's, and its work is done by the time a call returns."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.errors import ArgumentError
from ..base.resources import require_memory
from ..codegen.llvm.binary import LlvmBinary
from ..codegen.llvm.borrowing import parallel_for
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
from .pool import LEAST_POOLED_BYTES, Pool, fresh

_MOST_POOLED_BYTES, _MOST_POOLED_BLOCKS = 40 << 20, 8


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


class _Cpu(Device):
    name, dlpack_id, is_host = "cpu", (DLPACK_CPU, 0), True

    def __init__(self) -> None:
        self._pool = Pool(_MOST_POOLED_BLOCKS)

    @property
    def machine(self) -> Machine:
        return host()

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Array, int]:
        """The object is an array, which starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        is_pooled = pooled and LEAST_POOLED_BYTES <= size <= _MOST_POOLED_BYTES
        block = self._pool.take(size) if is_pooled else fresh(size)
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


def borrow_threads(function: int | None) -> None:
    """Have kernels use this parallel loop of another library's, as `borrowing.py` says, or our own again."""
    parallel_for.value = function


def on_cpu(array: Array) -> DeviceArray:
    """Use the array's own memory if kernels can read it, and otherwise a copy."""
    if array.flags.c_contiguous and array.flags.aligned:
        return DeviceArray(array.shape, as_dtype(array.dtype), array, address_of(array), CPU)
    return DeviceArray.holding(array, CPU)
