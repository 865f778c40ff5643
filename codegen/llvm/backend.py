"""The `Backend` for CPUs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...base.errors import DeviceError
from ...base.forks import delaying_forks, fork_safe_lock
from ...dsl.ir.kernel import Kernel
from ...graph.planning.plan import Limits
from ...schedules import cpu
from ...schedules.choices import Choices
from ...schedules.families import Schedule
from ...schedules.loops import Statement
from ...schedules.machine import Cpu, cpu_for, host
from ...schedules.places import Aliases
from ...schedules.records import Variant
from ..backend import Backend, Json
from ..sealed import kernel_directory, sealed, store
from .binary import LIBRARY, LLVM_IR, LlvmBinary

if TYPE_CHECKING:  # it loads TVM
    from ...schedules.search import Search

# Of all that a processor reports, those that LLVM may use for arithmetic.
_INSTRUCTION_SETS = re.compile(
    r"s?sse.*|avx.*|evex.*|fma4?|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|adx|xop|tbm|egpr|ndd|ccmp|nf|cf|push2pop2|ppx"
    r"|neon|fp-armv8|sve.*|fullfp16|fp16fml|bf16|dotprod|i8mm|rdm"
    r"|sme.*|sha3|complxnum|fptoint|cssc|mops|faminmax|lut"
)


# Two threads that both call TVM from Python would pass its lock to and fro at each call.
_in_python = fork_safe_lock()


class LlvmBackend(Backend[LlvmBinary]):
    device = "cpu"
    copies_are_kernels = False
    has_stock_space = True
    limits = Limits(heeds_lengths=True)
    machine_for = staticmethod(cpu_for)

    def __init__(self, machine: Cpu) -> None:
        self._cpu = machine

    def schedule(self, kernel: Kernel, choices: Choices, aliases: Aliases) -> Schedule[Statement]:
        return cpu.schedule(kernel, self._cpu, choices, aliases)

    def stock_search(self, kernel: Kernel, batch: int) -> Search | None:
        from ...schedules.search import StockSearch
        from .te import has_te_form, te_function

        return StockSearch(te_function(kernel), self._cpu, batch) if has_te_form(kernel) else None

    @staticmethod
    def load_compiler() -> None:
        from . import build  # noqa: F401

    def compile(self, kernel: Kernel, variant: Variant, aliases: Aliases, key: str) -> LlvmBinary:
        from .build import compile_loops, compile_stock
        from .statements import prim_func

        if variant.trace:
            return LlvmBinary(compile_stock(kernel, self._cpu, variant.trace), 0, "stock")
        with _in_python:
            loops = self.schedule(kernel, Choices(dict(variant.decisions)), aliases)
            function = prim_func(loops, self._cpu)
        return LlvmBinary(compile_loops(function, self._cpu), loops.workspace_bytes, loops.family)

    def listing(self, binaries: Sequence[tuple[str, LlvmBinary]]) -> str:
        return "\n".join(f"; {b.family} kernel {name!a}\n{b.source()}" for name, b in binaries)

    def store(self, binary: LlvmBinary, key: str) -> LlvmBinary:
        suffix, code = binary.exported(link=self._cpu == host())
        path = kernel_directory() / f"{key}{suffix}"
        store(path, sealed(key, code, [binary.workspace_bytes, binary.family]))
        # The library takes a fraction of the memory that LLVM would hold on to.
        return self._ready((suffix == LIBRARY and LlvmBinary.from_file(key, path)) or binary)

    def fetch(self, key: str) -> LlvmBinary | None:
        for suffix in (LIBRARY, LLVM_IR):
            if binary := LlvmBinary.from_file(key, kernel_directory() / f"{key}{suffix}"):
                return self._ready(binary)
        return None

    def _ready(self, binary: LlvmBinary) -> LlvmBinary:
        """Make its machine code now, while the kernels are spread over all cores."""
        if self._cpu == host():
            _ = binary.function
        return binary

    def exported_target(self) -> Any:
        return self._cpu.tvm_target(**{"opt-level": 2})

    def exported_function(self, kernel: Kernel, aliases: Aliases) -> tuple[Any, int]:
        from .exporting import exported

        loops = self.schedule(kernel, Choices(), aliases)
        return exported(loops, self._cpu), loops.workspace_bytes

    def stock_workload(self, kernel: Kernel) -> Any | None:
        from .te import has_te_form
        from .workload import workload_function

        return workload_function(kernel) if has_te_form(kernel) else None

    def pack(self, binary: LlvmBinary) -> tuple[bytes, Json]:
        can_link = _platform(self._cpu.triple) == _platform(host().triple)
        suffix, code = binary.code or binary.exported(link=can_link)
        return code, {"suffix": suffix}

    def unpack(self, code: bytes, details: Json) -> LlvmBinary:
        return LlvmBinary.from_saved(details["suffix"], code)

    def requirements(self) -> Json:
        return {"triple": self._cpu.triple, "instructions": sorted(_instruction_sets(self._cpu))}

    @staticmethod
    def wrote(requirements: Json) -> bool:
        return "triple" in requirements

    def require(self, requirements: Json) -> None:
        needed, own = _platform(requirements["triple"]), _platform(self._cpu.triple)
        if needed != own:
            raise DeviceError(f"it is for {needed}, and this is {own}")
        if missing := sorted(set(requirements["instructions"]) - _instruction_sets(self._cpu)):
            raise DeviceError(
                f"this processor lacks {', '.join(missing)}; compile it here, or for an older target="
            )


@delaying_forks()
def _instruction_sets(machine: Cpu) -> set[str]:
    """Those that its name implies count too: an Arm processor reports only a few."""
    import tvm

    target = machine.tvm_target()
    known = tvm.target.codegen.llvm_get_cpu_features(target)
    return {str(name) for name in known if _INSTRUCTION_SETS.fullmatch(name)}


def _platform(triple: str) -> str:
    triple = triple.replace("arm64", "aarch64").replace("macos", "darwin")  # each has two names
    return " ".join([triple.partition("-")[0], *re.findall(r"linux|darwin|windows", triple)])
