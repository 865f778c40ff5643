"""What LLVM needs of expressions: explicit vectors, and its own intrinsics."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.dtypes import BOOL, INT32, DType
from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from ...schedules.loops import lane_of
from ..expressions import Expressions, Operator, bits_of, compared_with_zero
from ..tir import Tir, alike, converted, element_type, index, lanes_of, vector_of, widened

_DEEPEST_TREE = 32  # TVM's passes recurse
_INTRINSICS = {
    Op.SATURATE: "llvm.fptosi.sat",
    Op.FMA: "llvm.fmuladd",
    Op.ABS: "llvm.fabs",
    Op.SQRT: "llvm.sqrt",
    Op.FLOOR: "llvm.floor",
    Op.CEIL: "llvm.ceil",
    Op.TRUNC: "llvm.trunc",
    Op.ROUND: "llvm.nearbyint",
}

# TVM cannot name LLVM's bfloat type, so a kernel links this in, and LLVM inlines it.
PAIRED_FMA_SOURCE = """
define linkonce_odr <16 x float> @eg_paired_fma(<16 x i32> %a, <16 x i32> %b, <16 x float> %total) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %total, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %sum
}
"""


def type_name(dtype: DType) -> str:
    """TVM's own handling of bfloat16 drops roundings, so it only ever sees the bits."""
    return "int16" if dtype is DType.bfloat16 else str(dtype)


def constant(number: float, dtype: DType) -> Tir:
    if dtype is DType.bfloat16:
        return bits_of(number, dtype)
    if dtype.is_floating_point:
        return tirx.FloatImm(str(dtype), number)
    return tirx.IntImm(str(dtype), int(number))


def shuffle(vectors: Sequence[Tir], picks: Sequence[int]) -> Tir:
    # TVM wants no more picks than lanes.
    repeats = ceil_div(len(picks), sum(map(lanes_of, vectors)))
    return tirx.Shuffle(list(vectors) * repeats, [tirx.IntImm("int32", pick) for pick in picks])


def intrinsic(name: str, result: str, *args: Tir) -> Tir:
    return tirx.call_llvm_pure_intrin(result, name, *args)


def any_lane(mask: Tir) -> Tir:
    return intrinsic("llvm.vector.reduce.or", "bool", mask) if lanes_of(mask) > 1 else mask


def kept_apart(stored: Tir) -> Tir:
    """A value whose store must not be merged with its neighbours'.

    For AVX-512, LLVM 22 crashes as it merges four stores of one pair out of five to seven 64-bit lanes.
    """
    if lanes_of(stored) != 2 or stored.ty.dtype.bits != 64:
        return stored
    floats = tirx.reinterpret("float64x2", stored)  # only floats can be fenced
    return tirx.reinterpret(stored.ty, intrinsic("llvm.arithmetic.fence", "float64x2", floats))


def _paired_fma(a: Tir, b: Tir, total: Tir) -> Tir:
    """The instruction takes 16 lanes, so a shorter vector repeats its own."""
    lanes = lanes_of(total)
    picks = [lane % lanes for lane in range(16)]
    a, b, total = (shuffle([x], picks) if lanes < 16 else x for x in (a, b, total))
    result = tirx.call_pure_extern("float32x16", "eg_paired_fma", a, b, total)
    return shuffle([result], range(lanes)) if lanes < 16 else result


class LlvmExpressions(Expressions):
    lazy = (Op.LOAD, Op.LINEAR, Op.NONNEGATIVE)  # these take their subscripts apart

    def type_of(self, e: Expr) -> str:
        return type_name(e.dtype)

    def is_kept(self, uses: int, depth: int) -> bool:
        return uses > 1 or depth > _DEEPEST_TREE

    def may_overflow(self, node: Expr) -> bool:
        return node.op in (Op.ADD, Op.SUB, Op.MUL) and (node.lo, node.hi) == node.dtype.limits

    def wrapping(self, operator: Operator, a: Tir, b: Tir) -> Tir:
        """TVM tells LLVM that integers never overflow. Ours wrap, so work in a type where none can."""
        wide = f"int{2 * max(a.ty.dtype.bits, 16)}"
        return converted(operator(converted(a, wide), converted(b, wide)), element_type(a))

    def lower(self, node: Expr) -> Tir:
        match node.op:
            case Op.CONST:
                return constant(node.value, node.dtype)
            case Op.VAR if lane_of(node):
                return tirx.Ramp(index(0), index(1), node.extent)
            case Op.LINEAR if (narrow := self._narrow(node)) is not None:
                return narrow
            case Op.NONNEGATIVE | Op.ZERO if (narrow := self._narrow(node.args[0])) is not None:
                return compared_with_zero(node.op, narrow)
            case Op.BRANCH:
                condition, *sides = map(self, node.args)
                sides = alike(*sides)
                return tirx.call_intrin(sides[0].ty, "prim.if_then_else", condition, *sides)
        return super().lower(node)

    def operation(self, node: Expr, args: list[Tir]) -> Tir:
        lanes = lanes_of(args[0])
        name = vector_of(self.type_of(node), lanes)
        match node.op:
            case Op.BITCAST:
                return args[0] if str(args[0].ty.dtype) == name else tirx.reinterpret(name, args[0])
            case Op.SHUFFLE:
                return shuffle([widened(arg, len(node.value)) for arg in args], node.value)
            case Op.ANY:
                return any_lane(args[0])
            case Op.PAIRED_FMA:
                return _paired_fma(*args)
            case Op.LIBM:
                return self._libm(node.value, node.dtype, args)
            case Op.MUL if node.dtype.is_floating_point:
                # LLVM would fuse it into an add in some kernels and not in others. The gradient of
                # a max computes its terms again, and must get the very same bits.
                return intrinsic("llvm.arithmetic.fence", name, tirx.Mul(*args))
            case Op.EQ if node.args[0].dtype is BOOL:
                return tirx.EQ(*(converted(arg, "int32") for arg in args))
            case op if op in _INTRINSICS:
                return intrinsic(_INTRINSICS[op], name, *args)
        return super().operation(node, args)

    def _narrow(self, e: Expr) -> Tir | None:
        """A vector of indices in 32 bits, if it fits: that takes half the instructions."""
        lane = lane_of(e)
        if lane is None or max(-e.lo, e.hi) >= INT32.limits[1] // 2:
            return None
        step = affine.coefficient(e, lane)
        start = affine.combine((1, e), (-step, lane))
        if lane in start.free:
            return None
        return tirx.Ramp(tirx.Cast("int32", self(start)), tirx.IntImm("int32", step), lane.extent)

    def _libm(self, name: str, dtype: DType, args: Sequence[Tir]) -> Tir:
        name += "f" if dtype.itemsize == 4 else ""
        lanes = lanes_of(args[0])
        if lanes == 1:
            return tirx.call_pure_extern(str(dtype), name, *args)
        shared = [self._keep(arg) for arg in args]
        calls = [
            tirx.call_pure_extern(str(dtype), name, *(shuffle([arg], [k]) for arg in shared))
            for k in range(lanes)
        ]
        return shuffle(calls, range(lanes))
