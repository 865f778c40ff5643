"""What a schedule needs to know about the processor that it is for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Protocol, runtime_checkable

from ..base.backtraces import prepare_for_tvm
from ..base.forks import delaying_forks
from ..base.resources import cache_bytes, usable_cpus
from ..base.settings import setting
from ..dsl.ir.dtypes import DType
from ..dsl.ir.expr import collector_paused

_WIDE_FEATURES = re.compile("avx512|avx10|amx|evex")


@runtime_checkable
class Machine(Protocol):
    """A processor that kernels can be compiled for. Its `repr` holds all that their code depends on."""

    kind: ClassVar[str]  # TVM's name for the kind of target, which selects the back end

    @property
    def name(self) -> str:
        """Tuning records are keyed by this, and by `threads`."""

    @property
    def threads(self) -> int:
        """How much runs side by side."""


@dataclass(frozen=True)
class Cpu:
    kind: ClassVar[str] = "llvm"
    triple: str
    cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    threads: int
    # One thread's share of each cache. A processor that is only named is given small ones.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def multiplies_pairs(self) -> bool:
        """Whether it has a dot product of bfloat16 pairs that beats multiply-adds. Intel's does not."""
        is_zen = self.cpu in ("znver4", "znver5") and self.vector_bytes == 64
        return is_zen and "-avx512bf16" not in self.features

    @property
    def name(self) -> str:
        return f"{self.triple.partition('-')[0]}-{self.cpu}"

    def __str__(self) -> str:
        return f"{self.name}, {self.threads} threads"

    def lanes(self, dtype: DType) -> int:
        """Narrow types go at the pace of the 32-bit values that they usually meet."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def tvm_target(self, **extra: Any) -> Any:
        import tvm

        config = {
            "kind": self.kind,
            "mtriple": self.triple,
            "mcpu": self.cpu,
            "num-cores": self.threads,
        }
        return tvm.target.Target(config | {"mattr": list(self.features)} | extra)


@cache
def thread_count() -> int:
    """`EINGRAD_NUM_THREADS`, or else every CPU that the affinity mask and the container allow."""
    share = usable_cpus() // setting("LOCAL_WORLD_SIZE", 1, least=1)  # torchrun's share them
    return setting("EINGRAD_NUM_THREADS", max(share, 1), least=1)


@cache
@delaying_forks()
@collector_paused()  # which would go through all of PyTorch's objects, several times, while TVM loads
def host() -> Cpu:
    """The CPU that this process runs on."""
    prepare_for_tvm()
    import tvm

    triple, cpu, features = (
        tvm.get_global_func(f"tvm.codegen.llvm.{query}")()
        for query in ("GetProcessTriple", "GetHostCPUName", "GetHostCPUFeatures")
    )
    # A virtual machine may lack features that its CPU's name implies, so list them all.
    is_narrow = setting("EINGRAD_VECTOR_BITS", 512, least=256) < 512
    flags = sorted(
        f"{'+' if int(present) and not (is_narrow and _WIDE_FEATURES.match(name)) else '-'}{name}"
        for name, present in features.items()
    )
    machine, caches = _cpu(str(triple), str(cpu), tuple(flags), thread_count()), cache_bytes()
    return replace(
        machine,
        l1_bytes=caches.get(1, machine.l1_bytes),
        l2_bytes=caches.get(2, machine.l2_bytes),
    )


def cpu_for(target: Any) -> Cpu:
    """The CPU that a TVM target for LLVM names."""
    attributes = target.attrs
    return _cpu(
        str(attributes.get("mtriple", host().triple)),
        str(attributes.get("mcpu", "generic")),
        tuple(map(str, attributes.get("mattr", ()))),
        int(attributes.get("num-cores", thread_count())),
    )


def _cpu(triple: str, cpu: str, features: tuple[str, ...], threads: int) -> Cpu:
    import tvm

    if not triple.startswith("x86"):
        return Cpu(triple, cpu, features, 16, 32, threads)
    target = Cpu(triple, cpu, features, 16, 16, threads).tvm_target()

    def has(feature: str) -> bool:
        return bool(tvm.target.codegen.target_has_features(feature, target))

    vector_bytes, registers = (64, 32) if has("avx512f") else (32, 16) if has("avx") else (16, 16)
    return Cpu(triple, cpu, features, vector_bytes, registers, threads)
