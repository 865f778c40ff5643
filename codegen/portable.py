"""Kernels as bytes for another process or machine, and what that machine must have."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

from ..dsl.errors import DeviceError
from ..schedules.machine import Gpu, Machine, Target, host
from .binary import Binary
from .cuda import nvrtc
from .cuda.binary import GpuBinary, LaunchShape

# Of all that a processor reports, those that LLVM may use for arithmetic.
_INSTRUCTION_SETS = re.compile(
    r"s?sse.*|avx.*|evex.*|fma4?|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|adx|xop|tbm|egpr|ndd|ccmp|nf|cf|push2pop2|ppx"
    r"|neon|fp-armv8|sve.*|fullfp16|fp16fml|bf16|dotprod|i8mm|rdm"
)


def _instruction_sets(machine: Machine) -> set[str]:
    import tvm

    target = machine.tvm_target()
    known = tvm.target.codegen.llvm_get_cpu_features(target)
    return {str(name) for name in known if _INSTRUCTION_SETS.fullmatch(name)}


def requirements(machine: Target) -> dict[str, Any]:
    if isinstance(machine, Gpu):
        return {"capability": machine.capability}
    return {"triple": machine.triple, "instructions": sorted(_instruction_sets(machine))}


def _platform(triple: str) -> str:
    return " ".join([triple.partition("-")[0], *re.findall(r"linux|darwin|windows", triple)])


def require_met(needed: dict[str, Any], machine: Target) -> None:
    if isinstance(machine, Gpu):
        if needed["capability"] != machine.capability:
            raise DeviceError(
                f"it is for sm_{needed['capability']}, and this GPU is sm_{machine.capability}"
            )
    elif _platform(needed["triple"]) != _platform(machine.triple):
        raise DeviceError(
            f"it is for {_platform(needed['triple'])}, and this is {_platform(machine.triple)}"
        )
    elif missing := sorted(
        set(needed["instructions"]) - {f[1:] for f in machine.features if f[0] == "+"}
    ):
        raise DeviceError(
            f"this processor lacks {', '.join(missing)}; compile it here, or for an older target="
        )


def pack(binary: Binary | GpuBinary, machine: Target) -> tuple[bytes, dict[str, Any]]:
    """Its code, and what else `unpack` needs, as JSON."""
    if isinstance(binary, GpuBinary):
        assert isinstance(machine, Gpu)
        return nvrtc.machine_code(binary.source(), machine), {"launches": binary.launches}
    assert isinstance(machine, Machine)
    suffix, code = binary.code or binary.exported(
        link=_platform(machine.triple) == _platform(host().triple)
    )
    return code, {"suffix": suffix}


def unpack(code: bytes, details: dict[str, Any]) -> Binary | GpuBinary:
    if "launches" in details:
        return GpuBinary(
            "", 0, "saved", [LaunchShape(*shape) for shape in details["launches"]], code
        )
    from . import build

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"kernel{details['suffix']}")
        path.write_bytes(code)
        return Binary(build.load(str(path)), 0, "saved")
