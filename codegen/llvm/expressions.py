"""Legal expressions as TVM's TIR, with explicit vectors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.dtypes import BOOL, INT32, INT64, DType
from ...dsl.ir.expr import Expr, walk
from ...dsl.ir.operations import Op
from ...schedules.loops import lane_of

Tir = Any  # TVM ships no type information

_DEEPEST_TREE = 32  # TVM's passes recurse
BINARY = {
    Op.ADD: tirx.Add,
    Op.SUB: tirx.Sub,
    Op.MUL: tirx.Mul,
    Op.DIV: tirx.Div,
    Op.TRUNCDIV: tirx.Div,
    Op.TRUNCMOD: tirx.Mod,
    Op.MIN: tirx.Min,
    Op.MAX: tirx.Max,
    Op.LT: tirx.LT,
    Op.LE: tirx.LE,
    Op.EQ: tirx.EQ,
    Op.AND: tirx.And,
    Op.OR: tirx.Or,
    Op.BITAND: tirx.BitwiseAnd,
    Op.BITOR: tirx.BitwiseOr,
    Op.BITXOR: tirx.BitwiseXor,
    Op.SHL: tirx.LShift,
    Op.SHR: tirx.RShift,
}
_INTRINSICS = {
    Op.FMA: "llvm.fmuladd",
    Op.ABS: "llvm.fabs",
    Op.SQRT: "llvm.sqrt",
    Op.FLOOR: "llvm.floor",
    Op.CEIL: "llvm.ceil",
    Op.TRUNC: "llvm.trunc",
    Op.ROUND: "llvm.nearbyint",
}


def type_name(dtype: DType, lanes: int = 1) -> str:
    """TVM's own handling of bfloat16 drops roundings, so it only ever sees the bits."""
    name = "int16" if dtype is DType.bfloat16 else str(dtype)
    return vector_of(name, lanes)


def vector_of(name: str, lanes: int) -> str:
    return name if lanes == 1 else f"{name}x{lanes}"


def lanes_of(x: Tir) -> int:
    return int(x.ty.dtype.lanes)


def index(number: int) -> Tir:
    return tirx.IntImm("int64", number)


def constant(number: float, dtype: DType) -> Tir:
    if dtype is DType.bfloat16:
        return tirx.IntImm("int16", int(np.asarray(number, dtype.numpy).view(np.int16)))
    return (
        tirx.FloatImm(str(dtype), number)
        if dtype.is_floating_point
        else tirx.IntImm(str(dtype), int(number))
    )


def widened(x: Tir, lanes: int) -> Tir:
    return x if lanes_of(x) == lanes else tirx.Broadcast(x, lanes)


def alike(*operands: Tir) -> list[Tir]:
    lanes = max(map(lanes_of, operands))
    return [widened(x, lanes) for x in operands]


def converted(x: Tir, name: str) -> Tir:
    return tirx.Cast(vector_of(name, lanes_of(x)), x)


def shuffle(vectors: Sequence[Tir], picks: Sequence[int]) -> Tir:
    repeats = ceil_div(
        len(picks), sum(map(lanes_of, vectors))
    )  # TVM wants no more picks than lanes
    return tirx.Shuffle(list(vectors) * repeats, [tirx.IntImm("int32", pick) for pick in picks])


def intrinsic(name: str, result: str, *args: Tir) -> Tir:
    return tirx.call_llvm_pure_intrin(result, name, *args)


def pointer_type(dtype: str) -> Tir:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")


def _wrapping(op: Callable[[Tir, Tir], Tir], a: Tir, b: Tir, dtype: DType) -> Tir:
    """TVM tells LLVM that integers never overflow. Ours wrap, so work in a type where none can."""
    wide = f"int{16 * max(dtype.itemsize, 2)}"
    return converted(op(converted(a, wide), converted(b, wide)), str(dtype))


class Expressions:
    """Lowers the expressions of one statement.

    `leaf` gives the TIR for a variable, a load or a read, and `share` keeps a value for reuse.
    """

    def __init__(
        self,
        roots: Sequence[Expr],
        leaf: Callable[[Expr, Expressions], Tir],
        share: Callable[[Tir], Tir],
    ) -> None:
        self._leaf, self.share = leaf, share
        self._done: dict[Expr, tuple[Tir, int]] = {}
        self._uses = Counter(arg for node in walk(*roots) for arg in node.args)
        self._uses.update(roots)

    def __call__(self, root: Expr) -> Tir:
        for node in walk(
            root, stop=lambda e: e in self._done or e.op in (Op.LOAD, Op.LINEAR, Op.NONNEGATIVE)
        ):
            if node in self._done:
                continue
            value = self._lower(node)
            depth = 1 + max(
                (self._done[arg][1] for arg in node.args if arg in self._done), default=0
            )
            if node.args and (self._uses[node] > 1 or depth > _DEEPEST_TREE):
                value, depth = self.share(value), 0
            self._done[node] = value, depth
        return self._done[root][0]

    def _lower(self, node: Expr) -> Tir:
        op, dtype = node.op, node.dtype
        match op:
            case Op.CONST:
                return constant(node.value, dtype)
            case Op.VAR if lane_of(node):
                return tirx.Ramp(index(0), index(1), node.extent)
            case Op.VAR | Op.LOAD | Op.READ:
                return self._leaf(node, self)
            case Op.LINEAR:
                return self._linear(node)
            case Op.NONNEGATIVE | Op.ZERO:
                narrow = self._narrow(node.args[0])
                value = self(node.args[0]) if narrow is None else narrow
                zero = tirx.IntImm(str(value.ty.dtype).partition("x")[0], 0)
                return (tirx.EQ if op is Op.ZERO else tirx.GE)(*alike(value, zero))
            case Op.FLOORDIV | Op.MOD:
                return self._division(node)
            case Op.BRANCH:
                condition, *sides = map(self, node.args)
                sides = alike(*sides)
                return tirx.call_intrin(sides[0].ty, "prim.if_then_else", condition, *sides)
        args = alike(*map(self, node.args))
        name = type_name(dtype, lanes_of(args[0]))
        match op:
            case Op.SELECT:
                return tirx.Select(*args)
            case Op.NOT:
                return tirx.Not(args[0])
            case Op.CAST:
                return tirx.Cast(name, args[0])
            case Op.BITCAST:
                return args[0] if str(args[0].ty.dtype) == name else tirx.reinterpret(name, args[0])
            case Op.SATURATE:
                return intrinsic("llvm.fptosi.sat", name, args[0])
            case Op.SHUFFLE:
                return shuffle([widened(arg, len(node.value)) for arg in args], node.value)
            case Op.ANY:
                return (
                    args[0]
                    if lanes_of(args[0]) == 1
                    else intrinsic("llvm.vector.reduce.or", "bool", args[0])
                )
            case Op.LIBM:
                return self._libm(node.value, dtype, args)
            case Op.NEG if dtype.is_floating_point:
                return tirx.Sub(*alike(constant(-0.0, dtype), args[0]))
            case Op.NEG:
                return _wrapping(tirx.Sub, *alike(constant(0, dtype), args[0]), dtype)  # type: ignore[call-arg]
            case Op.LSHR:
                unsigned = f"uint{8 * dtype.itemsize}"
                return tirx.Cast(name, tirx.RShift(*(converted(arg, unsigned) for arg in args)))
            case Op.ADD | Op.SUB | Op.MUL if (
                dtype.is_integer and (node.lo, node.hi) == dtype.limits
            ):
                return _wrapping(BINARY[op], args[0], args[1], dtype)
            case Op.MUL if dtype.is_floating_point:
                # LLVM would fuse it into an add in some kernels and not in others. The gradient of
                # a max computes its terms again, and must get the very same bits.
                return intrinsic("llvm.arithmetic.fence", name, tirx.Mul(*args))
            case Op.EQ if node.args[0].dtype is BOOL:
                return tirx.EQ(*(converted(arg, "int32") for arg in args))
            case _ if op in _INTRINSICS:
                return intrinsic(_INTRINSICS[op], name, *args)
        result = args[0]
        for arg in args[1:]:
            result = BINARY[op](result, arg)
        return result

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

    def _linear(self, e: Expr) -> Tir:
        if (narrow := self._narrow(e)) is not None:
            return converted(narrow, "int64")
        coefficients, offset = e.value

        def apply(op: Callable[[Tir, Tir], Tir], a: Tir, b: Tir) -> Tir:
            a, b = alike(a, b)
            return op(a, b) if affine.is_safe(e) else _wrapping(op, a, b, INT64)

        # Scalars first, so that they are summed before they are broadcast.
        terms = sorted(
            zip(map(self, e.args), coefficients, strict=True), key=lambda t: lanes_of(t[0])
        )
        products = [term if c == 1 else apply(tirx.Mul, term, index(c)) for term, c in terms]
        total = index(offset) if offset else products.pop(0)
        for product in products:
            total = apply(tirx.Add, total, product)
        return total

    def _division(self, e: Expr) -> Tir:
        """An index over a positive constant: shifted to be positive, it divides as an unsigned."""
        x, divisor = e.args[0], e.args[1].value
        shift = max(-(x.lo // divisor), 0)
        name = "uint32" if x.hi + shift * divisor < 1 << 32 and divisor < 1 << 32 else "uint64"
        dividend = self(x) if not shift else tirx.Add(*alike(self(x), index(shift * divisor)))
        operands = alike(converted(dividend, name), tirx.IntImm(name, divisor))
        if e.op is Op.MOD:
            return converted(tirx.Mod(*operands), "int64")
        quotient = converted(tirx.Div(*operands), "int64")
        return tirx.Sub(*alike(quotient, index(shift))) if shift else quotient

    def _libm(self, name: str, dtype: DType, args: Sequence[Tir]) -> Tir:
        name += "f" if dtype.itemsize == 4 else ""
        lanes = lanes_of(args[0])
        if lanes == 1:
            return tirx.call_pure_extern(str(dtype), name, *args)
        shared = [self.share(arg) for arg in args]
        calls = [
            tirx.call_pure_extern(str(dtype), name, *(shuffle([arg], [k]) for arg in shared))
            for k in range(lanes)
        ]
        return shuffle(calls, range(lanes))
