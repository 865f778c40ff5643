"""Loaded kernels, and graphs of their launches."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...codegen.cuda import nvrtc
from ...codegen.cuda.binary import CudaBinary
from ...schedules.cuda.gpu import Gpu
from .context import Context
from .driver import STREAM, api, call
from .library import LibraryProduct


class GpuKernel:
    """A binary that has been loaded."""

    def __init__(self, context: Context, binary: CudaBinary, gpu: Gpu) -> None:
        self._context, self._launches = context, []
        self.product = binary.product and LibraryProduct(binary.product)
        self._handle: Any = binary.product and context.library_handle  # made before any capture
        if not binary.launches:
            return
        code = binary.machine_code or nvrtc.machine_code(binary.source(), gpu)
        with context.current():
            module = call("cuModuleLoadData", code)
            context.release_with(self, ("cuStreamSynchronize", STREAM), ("cuModuleUnload", module))
            limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for shape in binary.launches:
                function = call("cuModuleGetFunction", module, shape.function.encode())
                call("cuFuncSetAttribute", function, limit, shape.shared_bytes)
                self._launches.append((function, shape))

    def launch(self, table: int, entries: Sequence[int], count: int, stream: Any) -> None:
        with self._context.current():
            if self.product:
                self.product.launch(self._handle, entries, stream)
            for function, (_, blocks, threads, shared_bytes) in self._launches:
                sizes = blocks, count, 1, threads, 1, 1, shared_bytes
                call("cuLaunchKernel", function, *sizes, stream, ((table,), (ctypes.c_void_p,)), 0)


class GpuCall(NamedTuple):
    """A kernel, with the device address of its table. The library takes the same `entries` from the host.

    One of ours can run on several `tables` at once, which follow each other.
    """

    kernel: GpuKernel
    table: int
    entries: Sequence[int]
    tables: int = 1

    def launch(self, stream: Any = STREAM) -> None:
        self.kernel.launch(self.table, self.entries, self.tables, stream)


class Graph:
    """Calls that the driver replays in one."""

    def __init__(self, context: Context, calls: Sequence[GpuCall]) -> None:
        self._context, self._kernels = context, [one.kernel for one in calls]
        driver = api()
        with context.current():
            # A stream of its own, so that nothing else that happens meanwhile is captured.
            stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            call("cuStreamBeginCapture", stream, relaxed)
            try:
                for one in calls:
                    one.launch(stream)
            finally:
                graph = call("cuStreamEndCapture", stream)
                call("cuStreamDestroy", stream)
            self._executable = call("cuGraphInstantiate", graph, 0)
            call("cuGraphDestroy", graph)
        context.release_with(self, ("cuGraphExecDestroy", self._executable))

    def launch(self) -> None:
        self._context.call("cuGraphLaunch", self._executable, STREAM)
