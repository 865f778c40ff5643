"""The `Backend` for NVIDIA GPUs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...base.errors import DeviceError, in_bytes
from ...dsl.ir.kernel import Kernel
from ...graph.planning.plan import Limits
from ...schedules import cuda
from ...schedules.choices import Choices
from ...schedules.cuda.builder import WARP, Grid
from ...schedules.cuda.gpu import Gpu, gpu_for
from ...schedules.cuda.library import ALIGNMENT, LibraryCall
from ...schedules.cuda.roofline import estimate
from ...schedules.cuda.rows import STEP_SHARED_BYTES
from ...schedules.estimates import Estimate
from ...schedules.families import Schedule
from ...schedules.places import Aliases
from ...schedules.records import Variant
from ..backend import Backend, Json
from ..sealed import kernel_directory, sealed, store, unsealed
from . import nvrtc
from .binary import CudaBinary, LaunchShape, translation_unit


class CudaBackend(Backend[CudaBinary]):
    device = "cuda"
    copies_are_kernels = True  # the driver's own copy would fix its addresses in the CUDA graph
    has_stock_space = False
    machine_for = staticmethod(gpu_for)

    def __init__(self, machine: Gpu) -> None:
        self._gpu = machine

    @property
    def limits(self) -> Limits:
        return Limits(
            row_bytes=self._gpu.shared_bytes - STEP_SHARED_BYTES - 1024,
            plenty_of_rows=math.inf,  # a row must fit in shared memory, however many there are
            least_rows=self._gpu.processors,
            small_work=1 << 18,
            columns_at_once=WARP,
            reread_bytes=8 << 20,
            step_stages=24,
            group_heights=(32, 64, 128),  # no tile of a product's depth overhangs the last
            small_scan_step=1 << 17,
            scatters_in_scans=False,
            streamed_row=512,
            streamed_band_row=512,
            stored_bytes=4 << 30,
            has_tensor_cores=True,
            batch_bytes=64 << 20,
            alignment=ALIGNMENT,
            recomputes_cheap_stages=False,  # it would be one more launch
            defers_checks=True,
        )

    def schedule(
        self, kernel: Kernel, choices: Choices, aliases: Aliases
    ) -> Schedule[Grid | LibraryCall]:
        return cuda.schedule(kernel, self._gpu, choices, aliases)

    def estimates(self, schedule: Schedule[Grid | LibraryCall], count: int) -> list[Estimate]:
        return [estimate(launch, self._gpu, count) for launch in schedule.body]

    @staticmethod
    def load_compiler() -> None:
        from . import statements  # noqa: F401

    def compile(self, kernel: Kernel, variant: Variant, aliases: Aliases, key: str) -> CudaBinary:
        from .statements import function_source

        scheduled = self.schedule(kernel, Choices(dict(variant.decisions)), aliases)
        functions, launches, product = [], [], None
        for k, grid in enumerate(scheduled.body):
            if isinstance(grid, LibraryCall):
                product = grid
                functions.append(f"// cuBLASLt: {grid}\n")
                continue
            name = f"{scheduled.family}_{key[:12]}_{k}"
            functions.append(function_source(name, grid, scheduled.arguments, self._gpu))
            launches.append(
                LaunchShape(name, grid.block.extent, grid.thread.extent, grid.shared_bytes)
            )
        return CudaBinary(
            "\n".join(functions), scheduled.workspace_bytes, scheduled.family, launches, product
        )

    def listing(self, binaries: Sequence[tuple[str, CudaBinary]]) -> str:
        return translation_unit(f"// {name!a}\n{binary.functions}" for name, binary in binaries)

    def store(self, binary: CudaBinary, key: str) -> CudaBinary:
        details = [binary.workspace_bytes, binary.family, binary.details]
        store(kernel_directory() / f"{key}.cu", sealed(key, binary.functions.encode(), details))
        return binary

    def fetch(self, key: str) -> CudaBinary | None:
        if not (content := unsealed(key, kernel_directory() / f"{key}.cu")):
            return None
        code, (workspace_bytes, family, details) = content
        return CudaBinary(code.decode(), workspace_bytes, family, []).with_details(details)

    def pack(self, binary: CudaBinary) -> tuple[bytes, Json]:
        return nvrtc.machine_code(binary.source(), self._gpu), binary.details

    def unpack(self, code: bytes, details: Json) -> CudaBinary:
        binary = CudaBinary("", 0, "saved", [], machine_code=code).with_details(details)
        needed = max((launch.shared_bytes for launch in binary.launches), default=0)
        if needed > self._gpu.shared_bytes:
            raise DeviceError(
                f"it needs {in_bytes(needed)} of shared memory, and this GPU has "
                f"{in_bytes(self._gpu.shared_bytes)}; compile it for sm_{self._gpu.capability}"
            )
        return binary

    def requirements(self) -> Json:
        return {"capability": self._gpu.capability}

    @staticmethod
    def wrote(requirements: Json) -> bool:
        return "capability" in requirements

    def require(self, requirements: Json) -> None:
        """Machine code also runs on the later GPUs of its own generation."""
        needed, own = requirements["capability"], self._gpu.capability
        if needed > own or needed // 10 != own // 10:
            raise DeviceError(f"it is for sm_{needed}, and this GPU is sm_{own}")
