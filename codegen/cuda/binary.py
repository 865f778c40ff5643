"""A kernel for a GPU: its CUDA source, and how to launch each function in that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...schedules.cuda.library import LibraryCall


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
    product: LibraryCall | None = None  # it comes before the launches
    machine_code: bytes | None = None  # a saved program has this, and no source

    @property
    def details(self) -> dict[str, Any]:
        """How to launch it, as plain data."""
        return {"launches": self.launches, "product": self.product and asdict(self.product)}

    def with_details(self, details: dict[str, Any]) -> Self:
        self.launches = [*map(LaunchShape._make, details["launches"])]
        self.product = details.get("product") and LibraryCall.from_dict(details["product"])
        return self

    @property
    def has_source(self) -> bool:
        return self.machine_code is None

    def source(self) -> str:
        return translation_unit([self.functions])
