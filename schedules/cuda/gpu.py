"""What a schedule needs to know about the GPU that it is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from ...base.errors import DeviceError

LEAST_CAPABILITY = 80  # the first with tensor cores for bfloat16
_RESERVED_BYTES = 1 << 10  # of shared memory, which the system takes for each block


@dataclass(frozen=True)
class Gpu:
    kind: ClassVar[str] = "cuda"
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block can have

    @property
    def name(self) -> str:
        return f"cuda-sm_{self.capability}"

    @property
    def threads(self) -> int:
        return self.processors

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """On one multiprocessor, by their shared memory."""
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)

    def shared_for(self, blocks: int) -> int:
        """The shared memory that each can have, if so many are on a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES

    def __str__(self) -> str:
        return f"{self.name}, {self.processors} multiprocessors"


# For a target that is only named: the largest card of each generation, from NVIDIA's data sheets.
_GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu(80, 108, 163 << 10),
        Gpu(86, 84, 99 << 10),
        Gpu(89, 142, 99 << 10),
        Gpu(90, 132, 227 << 10),
        Gpu(100, 148, 227 << 10),
        Gpu(120, 188, 99 << 10),
    )
}


def gpu_for(target: Any) -> Gpu:
    """The GPU that a TVM target for CUDA names."""
    arch = str(target.attrs.get("arch"))
    if not (gpu := _GPUS.get(int("0" + "".join(filter(str.isdecimal, arch))))):
        known = ", ".join(f"sm_{capability}" for capability in _GPUS)
        raise DeviceError(f"a CUDA target needs one of the architectures {known}, not {arch}")
    return gpu
