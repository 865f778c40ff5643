"""Loads or stores some lanes of a vector, without touching the memory of the others.

For AVX and AVX2, LLVM 22 widens a mask to integers and then preserves only their sign bits, which
are all that the instruction reads. If some register's worth of the mask turns out constant after
that, `combineMaskedLoadConstantMask` takes any lane that is not zero to be on. So this loads all of
its first eight lanes, though they are off:

    %mask = and <16 x i1> %same_in_all_lanes, <0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0>
    call <16 x float> @llvm.masked.load(ptr %p, <16 x i1> %mask, <16 x float> zeroinitializer)

The plain load that it makes has no known size either, on which a later pass aborts. So there the
mask goes through a fence, behind which no lane is constant.
"""

from __future__ import annotations

from functools import cache

import tvm
from tvm import tirx

from ...dsl.ir import affine
from ...dsl.ir.algebra import conjuncts, substitute
from ...dsl.ir.conditions import is_affine
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import TRUE, Expr
from ...schedules.loops import lane
from ...schedules.machine import Cpu
from ..tir import Tir, alike, lanes_of, vector_of, widened
from .expressions import intrinsic, shuffle


@cache
def _misreads_masks(machine: Cpu) -> bool:
    if not machine.triple.startswith("x86"):
        return False
    has, target = tvm.target.codegen.target_has_features, machine.tvm_target()
    return bool(has("avx", target) and not has("avx512f", target))


def pieces_of(
    address: Expr, valid: Expr, vector: Expr, dtype: DType, machine: Cpu
) -> list[tuple[Expr, Expr]]:
    """Each register's address and mask, if some need no mask. That pays for the others' fences."""
    width, by_position = machine.lanes(dtype), all(map(is_affine, conjuncts(valid)))
    if not (_misreads_masks(machine) and by_position) or vector.extent % width:
        return []
    parts = [{vector: affine.plus(lane(width), k)} for k in range(0, vector.extent, width)]
    pieces = [(substitute(address, part), substitute(valid, part)) for part in parts]
    return pieces if any(mask is TRUE for _, mask in pieces) else []


def masked_load(where: Tir, mask: Tir, zero: Tir, machine: Cpu) -> Tir:
    """The elements from the address `where` on, with `zero` in the lanes that are off."""
    lanes, bits = lanes_of(mask), int(zero.ty.dtype.bits)
    if bits >= 32 and _misreads_masks(machine):  # narrower elements are loaded one by one
        mask = _opaque(mask, bits)
    zeros = widened(zero, lanes_of(mask))
    value = tirx.call_llvm_intrin(zeros.ty, "llvm.masked.load", where, mask, zeros)
    return value if lanes_of(value) == lanes else shuffle([value], range(lanes))


def masked_store(where: Tir, mask: Tir, value: Tir, machine: Cpu) -> Tir:
    """The statement that writes the lanes which are on, from the address `where` on."""
    if (bits := int(value.ty.dtype.bits)) >= 32 and _misreads_masks(machine):
        mask = _opaque(mask, bits)
        value = shuffle([value], [k % lanes_of(value) for k in range(lanes_of(mask))])
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", value, where, mask))


def _opaque(mask: Tir, bits: int) -> Tir:
    """Also filled up to a power of two, which LLVM would do with constant lanes."""
    lanes = lanes_of(mask)
    on, off = (tirx.IntImm(f"int{bits}", number) for number in (-1, 0))
    signs = tirx.Select(*alike(mask, on, off))
    width = 1 << (lanes - 1).bit_length()
    if width > lanes:
        signs = shuffle(alike(signs, off), range(width))
    floats = vector_of(f"float{bits}", width)  # only floats can be fenced
    fenced = intrinsic("llvm.arithmetic.fence", floats, tirx.reinterpret(floats, signs))
    return tirx.LT(*alike(tirx.reinterpret(vector_of(f"int{bits}", width), fenced), off))
