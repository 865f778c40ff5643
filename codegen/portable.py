"""Kernels as bytes for another process or machine, and what that machine must have."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

from ..base.errors import DeviceError, FileError, first_line
from ..base.forks import delaying_forks
from ..schedules.machine import Cpu, Gpu, Machine, host
from .cuda import nvrtc
from .cuda.binary import CudaBinary, LaunchShape
from .llvm.binary import LIBRARY, LLVM_IR, LlvmBinary

# Of all that a processor reports, those that LLVM may use for arithmetic.
_INSTRUCTION_SETS = re.compile(
    r"s?sse.*|avx.*|evex.*|fma4?|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|adx|xop|tbm|egpr|ndd|ccmp|nf|cf|push2pop2|ppx"
    r"|neon|fp-armv8|sve.*|fullfp16|fp16fml|bf16|dotprod|i8mm|rdm"
    r"|sme.*|sha3|complxnum|fptoint|cssc|mops|faminmax|lut"
)


@delaying_forks()
def _instruction_sets(machine: Cpu) -> set[str]:
    """Those that its name implies count too: an Arm processor reports only a few."""
    import tvm

    target = machine.tvm_target()
    known = tvm.target.codegen.llvm_get_cpu_features(target)
    return {str(name) for name in known if _INSTRUCTION_SETS.fullmatch(name)}


def requirements(machine: Machine) -> dict[str, Any]:
    if isinstance(machine, Gpu):
        return {"capability": machine.capability}
    return {"triple": machine.triple, "instructions": sorted(_instruction_sets(machine))}


def _platform(triple: str) -> str:
    triple = triple.replace("arm64", "aarch64").replace("macos", "darwin")  # each has two names
    return " ".join([triple.partition("-")[0], *re.findall(r"linux|darwin|windows", triple)])


def require_met(needed: dict[str, Any], machine: Machine) -> None:
    if isinstance(machine, Gpu):
        if needed["capability"] != machine.capability:
            raise DeviceError(
                f"it is for sm_{needed['capability']}, and this GPU is sm_{machine.capability}"
            )
    elif _platform(needed["triple"]) != _platform(machine.triple):
        raise DeviceError(
            f"it is for {_platform(needed['triple'])}, and this is {_platform(machine.triple)}"
        )
    elif missing := sorted(set(needed["instructions"]) - _instruction_sets(machine)):
        raise DeviceError(
            f"this processor lacks {', '.join(missing)}; compile it here, or for an older target="
        )


def pack(binary: LlvmBinary | CudaBinary, machine: Machine) -> tuple[bytes, dict[str, Any]]:
    """Its code, and what else `unpack` needs, as JSON."""
    if isinstance(binary, CudaBinary):
        assert isinstance(machine, Gpu)
        return nvrtc.machine_code(binary.source(), machine), {"launches": binary.launches}
    assert isinstance(machine, Cpu)
    suffix, code = binary.code or binary.exported(
        link=_platform(machine.triple) == _platform(host().triple)
    )
    return code, {"suffix": suffix}


@delaying_forks()
def unpack(code: bytes, details: dict[str, Any]) -> LlvmBinary | CudaBinary:
    if "launches" in details:
        return CudaBinary(
            "", 0, "saved", [LaunchShape(*shape) for shape in details["launches"]], code
        )
    from .llvm.loading import from_ir, from_library

    suffix = details["suffix"]
    if suffix == LLVM_IR:
        return LlvmBinary(from_ir(code), 0, "saved", (suffix, code))
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"kernel{LIBRARY}")
            path.write_bytes(code)
            return LlvmBinary(from_library(path), 0, "saved", (suffix, code))
    except (OSError, RuntimeError) as error:
        raise FileError(
            f"cannot load a saved program's code ({first_line(error)}); "
            "set TMPDIR to a folder that has room, and from which programs may run"
        ) from error
