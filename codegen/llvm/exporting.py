"""A scheduled kernel as a PrimFunc that comes through `tvm.compile` unchanged."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import tirx

from ...base.integers import ceil_div
from ...schedules.families import Schedule
from ...schedules.loops import Statement
from ...schedules.machine import Cpu
from ..shielding import shielded
from ..tir import Tir, sequence
from .statements import prim_func

# What TVM can put on the stack, with its bytes. Only a tensor map starts on a cache line.
_WORDS, _LINES = ("shape", 8), ("tensormap", 128)


def _on_stack(allocation: Tir) -> Tir:
    """TVM's passes would move an `AllocBuffer` to the heap, where it could not become a register."""
    buffer = allocation.buffer
    dtype, (count,) = tvm.DataType(str(buffer.dtype)), buffer.shape
    size = int(count) * dtype.lanes * ceil_div(dtype.bits, 8)
    unit, unit_bytes = _LINES if int(count) > 1 else _WORDS
    memory = tirx.tvm_stack_alloca(unit, ceil_div(size, unit_bytes))
    data = tirx.call_intrin(buffer.data.ty, "tirx.reinterpret", memory)
    return tirx.DeclBuffer(buffer, data=data)


def exported(loops: Schedule[Statement], machine: Cpu) -> Tir:
    """It returns a status, as TVM's code for a parallel loop does if that cannot start."""
    function = prim_func(loops, machine).without_attr("global_symbol")
    body = tvm_ffi.structural_map(shielded(function.body), (tirx.AllocBuffer, _on_stack))
    body = sequence([body, tirx.Return(tirx.IntImm("int32", 0))])
    return tirx.PrimFunc(function.params, body, tvm.ir.PrimType("int32"), attrs=function.attrs)
