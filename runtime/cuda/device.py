"""One GPU as a device."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...base.contexts import set_to
from ...base.errors import DeviceError
from ...base.forks import fork_safe_lock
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
from .context import Capture, Context, capture, current_stream
from .driver import STREAM, api, call
from .faults import Faults
from .kernels import GpuCall, GpuKernel, Graph
from .launcher import GraphLauncher
from .memory import Memory

_LEGACY_STREAM, _NO_WAITING = 1, -1  # as DLPack numbers them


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
        self.context = Context(handle)
        self.call, self._memory = self.context.call, Memory(self.context, index, self.model)

        self.lock = fork_safe_lock()  # held while a program's table and launches are queued
        self._kernels = weakref.WeakKeyDictionary[CudaBinary, GpuKernel]()
        self._arena: tuple[Any, int, int] = None, 0, -1
        self.faults = Faults(self, self.lock, lambda word: self._download(word, (), INT64))

    @property
    def machine(self) -> Gpu:
        return self._gpu

    def allocate(self, shape: Shape, dtype: DType, pooled: bool = False) -> tuple[Any, int]:
        return self._memory.allocate(math.prod(shape) * dtype.itemsize)

    def arena(self, size: int) -> int:
        """Return the address of the arena that all programs share. Hold `lock` while it is in use."""
        if size > self._arena[2]:
            self._arena = None, 0, -1  # free the old one first
            self._arena = (*self.allocate((size,), DType.uint8), size)
        return self._arena[1]

    def loaded(self, binary: CudaBinary) -> GpuKernel:
        if (kernel := self._kernels.get(binary)) is None:
            kernel = self._kernels[binary] = GpuKernel(self.context, binary, self.machine)
        return kernel

    def repeating(self, binary: CudaBinary, table: DeviceArray, calls: int) -> Callable[[], None]:
        one = GpuCall(self.loaded(binary), table.address, table.read().tolist())
        return Graph(self.context, [one] * calls).launch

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
        if array.size:
            self._memory.upload(address, array)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.call("cuMemcpyDtoDAsync", to, source, nbytes, current_stream())

    def launch(
        self,
        executable: Executable,
        inputs: Sequence[int],
        outputs: Sequence[int],
        checks: Sequence[Check],
        observer: Observer | None,
    ) -> None:
        """A program with checks has two more inputs, by which it reports one that fails."""
        extra = (self.faults.ticket(checks).address, self.faults.word.address) if checks else ()
        super().launch(executable, [*inputs, *extra], outputs, checks, observer)
        if checks:
            self.faults.may_be_set = True
            self.faults.is_in_foreign_graph |= capture.get() is not None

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

    @contextlib.contextmanager
    def captured(self, stream: int, allocate: Callable[[int], tuple[Any, int]]) -> Iterator[None]:
        # In the usual mode, a thread may not so much as pin memory while any stream is captured.
        mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = self.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            with set_to(capture, Capture(stream, allocate)):
                yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", mode)

    def borrow(self, foreign: Any) -> tuple[DeviceArray, IndexMap | None]:
        stream = _NO_WAITING if capture.get() else _LEGACY_STREAM
        with self.context.current():  # PyTorch only exports from the current GPU
            return dlpack.imported(foreign, self, stream, VECTOR_BYTES)

    def give_back(self, foreign: Any) -> None:
        if capture.get():
            return
        if not (torch := pytorch_of(foreign)):
            self.call("cuStreamSynchronize", STREAM)  # DLPack does not tell which stream it uses
        elif stream := torch.cuda.current_stream(self.index).cuda_stream:
            self._hand_over(stream)

    def lend_to(self, stream: int | None) -> None:
        if capture.get():
            return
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
