"""One GPU: its memory, its loaded kernels, and its graphs."""

from __future__ import annotations

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...base.errors import DeviceError, OutOfMemoryError, in_bytes
from ...base.forks import fork_safe_lock
from ...base.integers import ceil_div
from ...codegen.cuda import nvrtc
from ...codegen.cuda.binary import CudaBinary
from ...dsl.ir.dtypes import INT64, DType
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Check, Shape
from ...dsl.views import IndexMap
from ...schedules.cuda.builder import VECTOR_BYTES
from ...schedules.cuda.gpu import LEAST_CAPABILITY, Gpu
from .. import dlpack
from ..device import Device, DeviceArray
from ..executable import CompiledPlan, Executable, Observer, address_of
from ..foreign import DLPACK_CUDA, pytorch_of
from .driver import STREAM, api, call
from .faults import Faults
from .launcher import GraphLauncher

_ATOMIC_WORD = 4  # an atomic on a narrower type touches the whole word
_LEGACY_STREAM, _NO_WAITING = 1, -1  # as DLPack numbers them


class Allocation:
    """Device memory that is freed, in stream order, when this is."""


class GpuKernel:
    """A binary that has been loaded. Call it with the device address of its table."""

    def __init__(self, device: CudaDevice, binary: CudaBinary) -> None:
        self._device, self._launches = device, []
        if not binary.launches:
            return
        code = binary.machine_code or nvrtc.machine_code(binary.source(), device.machine)
        with device.current():
            module = call("cuModuleLoadData", code)
            device.release_with(self, ("cuStreamSynchronize", STREAM), ("cuModuleUnload", module))
            limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for name, blocks, threads, shared_bytes in binary.launches:
                function = call("cuModuleGetFunction", module, name.encode())
                call("cuFuncSetAttribute", function, limit, shared_bytes)
                self._launches.append((function, blocks, 1, 1, threads, 1, 1, shared_bytes))

    def __call__(self, table: int, stream: Any = STREAM) -> None:
        with self._device.current():
            for launch in self._launches:
                call("cuLaunchKernel", *launch, stream, ((table,), (ctypes.c_void_p,)), 0)


class Graph:
    """Launches that the driver replays in one call."""

    def __init__(self, device: CudaDevice, launches: Sequence[tuple[GpuKernel, int]]) -> None:
        self._device, self._kernels = device, [kernel for kernel, _ in launches]
        driver = api()
        with device.current():
            # A stream of its own, so that nothing else that happens meanwhile is captured.
            stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            call("cuStreamBeginCapture", stream, relaxed)
            try:
                for kernel, table in launches:
                    kernel(table, stream)
            finally:
                graph = call("cuStreamEndCapture", stream)
                call("cuStreamDestroy", stream)
            self._executable = call("cuGraphInstantiate", graph, 0)
            call("cuGraphDestroy", graph)
        device.release_with(self, ("cuGraphExecDestroy", self._executable))

    def launch(self) -> None:
        self._device.call("cuGraphLaunch", self._executable, STREAM)


class CudaDevice(Device):
    """One GPU. Its work is queued on one stream, and a failed check is reported at the next read."""

    is_host = False
    queues_work = True

    def __init__(self, index: int) -> None:
        if index >= (count := call("cuDeviceGetCount")):
            raise DeviceError(f"there is no GPU number {index}; the driver finds {count}")
        self.index, self.name = index, f"cuda:{index}" if index else "cuda"
        self.dlpack_id = DLPACK_CUDA, index
        driver, handle = api(), call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", key, handle))

        self.model = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        capability = 10 * major + minor
        if capability < LEAST_CAPABILITY:
            raise DeviceError(
                f"the {self.model} is sm_{capability}; eingrad needs sm_{LEAST_CAPABILITY} or later"
            )
        self._gpu = Gpu(
            capability,
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._context = call("cuDevicePrimaryCtxRetain", handle)
        # Left alone, the pool gives its memory back at each synchronisation, and must fetch it again.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        pool = self.call("cuDeviceGetDefaultMemPool", handle)
        self.call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(2**64 - 1))

        self.lock = fork_safe_lock()  # held while a program's table and launches are queued
        self._kernels = weakref.WeakKeyDictionary[CudaBinary, GpuKernel]()
        self._arena: tuple[Allocation | None, int, int] = None, 0, -1
        self.faults = Faults(self, self.lock, lambda word: self._download(word, (), INT64))

    @property
    def machine(self) -> Gpu:
        return self._gpu

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's GPU for a block, and then give other libraries their context back."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def call(self, name: str, *args: Any) -> Any:
        with self.current():
            return call(name, *args)

    def release_with(self, owner: object, *calls: tuple[Any, ...]) -> None:
        """Make these calls of the driver when `owner` is collected."""

        def release() -> None:
            with contextlib.suppress(DeviceError):  # after a fork, or a failure that was reported
                for arguments in calls:
                    self.call(*arguments)

        weakref.finalize(owner, release).atexit = False

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Allocation, int]:
        size = max(ceil_div(math.prod(shape) * dtype.itemsize, _ATOMIC_WORD), 1) * _ATOMIC_WORD
        try:
            address = int(self.call("cuMemAllocAsync", size, STREAM))
        except OutOfMemoryError as error:
            free, total = map(in_bytes, self.call("cuMemGetInfo"))
            raise OutOfMemoryError(
                f"the {self.model} has too little memory: this needs {in_bytes(size)} more, and "
                f"{free} of {total} is free; use a smaller batch or model"
            ) from error
        allocation = Allocation()
        self.release_with(allocation, ("cuMemFreeAsync", address, STREAM))
        return allocation, address

    def arena(self, size: int) -> int:
        """Return the address of the arena that all programs share. Hold `lock` while it is in use."""
        if size > self._arena[2]:
            self._arena = None, 0, -1  # free the old one first
            self._arena = (*self.allocate((size,), DType.uint8), size)
        return self._arena[1]

    def kernel(self, binary: CudaBinary) -> GpuKernel:
        if (kernel := self._kernels.get(binary)) is None:
            kernel = self._kernels[binary] = GpuKernel(self, binary)
        return kernel

    def graph(self, launches: Sequence[tuple[GpuKernel, int]]) -> Callable[[], None]:
        """Make a function that launches these kernels, each on its table, in one call of the driver."""
        return Graph(self, launches).launch

    def load(self, compiled: CompiledPlan) -> Executable:
        return Executable(compiled, GraphLauncher(compiled, self).run)

    def _download(self, address: int, shape: Shape, dtype: DType) -> Array:
        """As `read`, but it does not look for faults."""
        array = np.empty(shape, dtype.numpy)
        if array.size:
            self.call("cuMemcpyDtoH", address_of(array), address, array.nbytes)
        return array

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        self.faults.raise_any()
        return self._download(address, shape, dtype)

    def write(self, address: int, array: Array) -> None:
        # The driver has taken its own copy of pageable memory by the time that this returns.
        if array.size:
            self.call("cuMemcpyHtoDAsync", address, address_of(array), array.nbytes, STREAM)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.call("cuMemcpyDtoDAsync", to, source, nbytes, STREAM)

    def launch(
        self,
        executable: Executable,
        inputs: Sequence[DeviceArray],
        outputs: Sequence[DeviceArray],
        checks: Sequence[Check],
        observer: Observer | None,
    ) -> None:
        """A program with checks has two more inputs, by which it reports one that fails."""
        extra = (self.faults.ticket(checks), self.faults.word) if checks else ()
        super().launch(executable, [*inputs, *extra], outputs, checks, observer)
        if checks:
            self.faults.may_be_set = True

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", STREAM)
        self.faults.raise_any()

    @contextlib.contextmanager
    def _event(self) -> Iterator[Any]:
        """Mark the present point in the stream."""
        event = self.call("cuEventCreate", 0)
        try:
            self.call("cuEventRecord", event, STREAM)
            yield event
        finally:
            self.call("cuEventDestroy", event)

    def seconds(self, work: Callable[[], object]) -> float:
        with self._event() as start:
            work()
            with self._event() as end:
                self.call("cuEventSynchronize", end)
                return float(self.call("cuEventElapsedTime", start, end)) / 1e3

    def _hand_over(self, stream: int) -> None:
        """Make another stream wait for the work so far."""
        with self._event() as event:
            self.call("cuStreamWaitEvent", stream, event, 0)

    def borrow(self, foreign: Any) -> tuple[DeviceArray, IndexMap | None]:
        with self.current():  # PyTorch only exports from the current GPU
            return dlpack.imported(foreign, self, _LEGACY_STREAM, VECTOR_BYTES)

    def give_back(self, foreign: Any) -> None:
        if not (torch := pytorch_of(foreign)):
            self.call("cuStreamSynchronize", STREAM)  # DLPack does not tell which stream it uses
        elif stream := torch.cuda.current_stream(self.index).cuda_stream:
            self._hand_over(stream)

    def lend_to(self, stream: int | None) -> None:
        self.faults.raise_any()
        if stream not in (None, _LEGACY_STREAM, _NO_WAITING):
            self._hand_over(stream)

    def __reduce__(self) -> Any:
        return cuda_device, (self.index,)


_opening = fork_safe_lock()
_opened = cache(CudaDevice)


def cuda_device(index: int) -> CudaDevice:
    with _opening:
        return _opened(index)
