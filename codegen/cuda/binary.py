"""A kernel for a GPU: its CUDA source, and how to launch each function in that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..sealed import sealed, unsealed

CUDA_SOURCE = ".cu"


class LaunchShape(NamedTuple):
    function: str
    blocks: int
    threads: int
    shared_bytes: int


@cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.cuh").read_text()


def translation_unit(parts: Iterable[str]) -> str:
    """A file that nvcc or NVRTC compiles as it is."""
    return "\n".join((_prelude(), *parts))


@dataclass(eq=False)
class CudaBinary:
    functions: str
    workspace_bytes: int
    family: str
    launches: list[LaunchShape]
    machine_code: bytes | None = None  # a saved program has this, and no source

    def source(self) -> str:
        return translation_unit([self.functions])

    def as_file(self, key: str) -> tuple[str, bytes]:
        return CUDA_SOURCE, sealed(
            key, self.functions.encode(), [self.workspace_bytes, self.family, self.launches]
        )

    @classmethod
    def from_file(cls, key: str, path: Path) -> CudaBinary | None:
        """None if the file is missing or damaged."""
        if (content := unsealed(key, path)) is None:
            return None
        code, (workspace_bytes, family, launches) = content
        return cls(
            code.decode(), workspace_bytes, family, [LaunchShape(*shape) for shape in launches]
        )
