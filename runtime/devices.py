"""Where tensors live and programs run. This file has the CPU; `cuda/` has the GPUs."""

from __future__ import annotations

import contextlib
import ctypes
import math
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.errors import DeviceError
from ..base.resources import require_memory
from ..codegen.llvm.binary import LlvmBinary
from ..dsl.ir.dtypes import DType
from ..dsl.ir.primitives import Array
from ..dsl.ir.values import Shape
from ..graph.planning.memory import ALIGNMENT
from ..schedules.machine import Machine, host
from .executable import CompiledPlan, Executable, HostLauncher, KernelFunction, address_of

_LEAST_POOLED_BYTES, _MOST_POOLED_BYTES, _MOST_POOLED_BLOCKS = 128 << 10, 40 << 20, 8


class Device:
    """Its work is done in the order in which it was asked for."""

    name: str
    queues_work = False  # its calls return before their work is done

    @property
    def machine(self) -> Machine:
        raise NotImplementedError

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Any, int]:
        """Uninitialised memory, which lasts as long as the object that is returned, and its address."""
        raise NotImplementedError

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        """A copy on the host."""
        raise NotImplementedError

    def write(self, address: int, array: Array) -> None:
        """From a contiguous array on the host."""
        raise NotImplementedError

    def copy(self, to: int, source: int, nbytes: int) -> None:
        raise NotImplementedError

    def kernel(self, binary: Any) -> KernelFunction:
        """Load one kernel, which this device's back end has compiled."""
        raise NotImplementedError

    def load(self, compiled: CompiledPlan) -> Executable:
        """Load all the kernels of a plan."""
        raise NotImplementedError

    def seconds(self, work: Callable[[], object]) -> float:
        """Call `work`, and say how long the device took over it."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for all work, and raise for any fault in it."""

    def __reduce__(self) -> Any:
        return as_device, (self.name,)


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


def arena_growth(size: int) -> int:
    """The bytes that this thread would have to add, to have an arena of that size."""
    return max(size - _arena.size, 0)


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


class _Cpu(Device):
    name = "cpu"

    def __init__(self) -> None:
        self._pool = _Pool()

    @property
    def machine(self) -> Machine:
        return host()

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Array, int]:
        """The object is an array, which starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        require_memory(size, "this tensor")
        block = self._pool.take(size) if pooled else np.empty(size, np.uint8)
        address = address_of(block)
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

    def kernel(self, binary: LlvmBinary) -> KernelFunction:
        return binary.function

    def load(self, compiled: CompiledPlan) -> Executable:
        kernels = list(map(self.kernel, compiled.binaries))
        launcher = HostLauncher(compiled.launch_list, kernels, self.copy, _arena.address)
        return Executable(compiled, launcher.run)

    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


CPU: Device = _Cpu()


def names_device(spec: object) -> bool:
    """Tells a device from a dtype, where an argument can be either."""
    return isinstance(spec, Device) or str(spec).partition(":")[0] in ("cpu", "cuda", "mps")


def as_device(spec: object) -> Device:
    """From "cpu", "cuda", "cuda:1", or PyTorch's object for one of those."""
    if isinstance(spec, Device):
        return spec
    if str(spec) == "cpu":
        return CPU
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,3}))?", str(spec))):
        raise DeviceError(f"device {str(spec)!r} is not supported; use 'cpu' or 'cuda'")
    from .cuda.device import cuda_device

    return cuda_device(int(match[1] or 0))
