"""What a schedule needs to know about the processor that it is for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from ..base.errors import DeviceError
from ..base.forks import delaying_forks
from ..base.resources import usable_cpus
from ..base.settings import setting
from ..dsl.ir.dtypes import DType


@dataclass(frozen=True)
class Cpu:
    triple: str
    cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    threads: int

    @property
    def l2_bytes(self) -> int:
        """What cores with this kind of vector unit have; the kernel must not depend on the host."""
        return (512 if self.registers == 16 else 1024) << 10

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
            "kind": "llvm",
            "mtriple": self.triple,
            "mcpu": self.cpu,
            "num-cores": self.threads,
        }
        return tvm.target.Target(config | {"mattr": list(self.features)} | extra)


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block can have

    @property
    def name(self) -> str:
        return f"cuda-sm_{self.capability}"

    @property
    def threads(self) -> int:
        """What tuning records are keyed by, besides the name: how much runs side by side."""
        return self.processors

    def __str__(self) -> str:
        return f"{self.name}, {self.processors} multiprocessors"


Machine = Cpu | Gpu

LEAST_CAPABILITY = 80  # the first with tensor cores for bfloat16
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


@cache
def thread_count() -> int:
    """`EINGRAD_NUM_THREADS`, or else every CPU that the affinity mask and the container allow."""
    share = usable_cpus() // setting("LOCAL_WORLD_SIZE", 1, least=1)  # torchrun's share them
    return setting("EINGRAD_NUM_THREADS", max(share, 1), least=1)


@cache
@delaying_forks()
def host() -> Cpu:
    import tvm

    triple, cpu, features = (
        tvm.get_global_func(f"tvm.codegen.llvm.{query}")()
        for query in ("GetProcessTriple", "GetHostCPUName", "GetHostCPUFeatures")
    )
    # A virtual machine may lack features that its CPU's name implies, so list them all.
    flags = sorted(f"{'+' if int(present) else '-'}{name}" for name, present in features.items())
    return _machine(str(triple), str(cpu), tuple(flags), thread_count())


@delaying_forks()
def machine_for(target: Any) -> Machine:
    """The machine behind a TVM target: a tag, a dict or a `Target`."""
    if isinstance(target, Machine):
        return target
    import tvm

    try:
        target = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeviceError(f"{target!r} is not a TVM target") from error
    attributes = target.attrs
    if target.kind.name == "cuda":
        arch = str(attributes.get("arch"))
        if not (gpu := _GPUS.get(int("0" + "".join(filter(str.isdecimal, arch))))):
            known = ", ".join(f"sm_{capability}" for capability in _GPUS)
            raise DeviceError(f"a CUDA target needs one of the architectures {known}, not {arch}")
        return gpu
    if target.kind.name != "llvm":
        raise DeviceError(f"only llvm and cuda targets are supported, not {target.kind.name}")
    return _machine(
        str(attributes.get("mtriple", host().triple)),
        str(attributes.get("mcpu", "generic")),
        tuple(map(str, attributes.get("mattr", ()))),
        int(attributes.get("num-cores", thread_count())),
    )


def _machine(triple: str, cpu: str, features: tuple[str, ...], threads: int) -> Cpu:
    import tvm

    if not triple.startswith("x86"):
        return Cpu(triple, cpu, features, 16, 32, threads)
    target = Cpu(triple, cpu, features, 16, 16, threads).tvm_target()

    def has(feature: str) -> bool:
        return bool(tvm.target.codegen.target_has_features(feature, target))

    vector_bytes, registers = (64, 32) if has("avx512f") else (32, 16) if has("avx") else (16, 16)
    return Cpu(triple, cpu, features, vector_bytes, registers, threads)
