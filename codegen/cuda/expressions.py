"""Legal scalar expressions as TIR for CUDA: one binding for each node."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from ...dsl.ir import affine
from ...dsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from ...dsl.ir.expr import TRUE, Expr, walk
from ...dsl.ir.operations import Op
from ...schedules.loops import Buffer
from ..llvm.expressions import BINARY, Tir

C_TYPES = {
    "uint8": "uchar",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "int64_t",
    "float32": "float",
    "float64": "double",
}
_MATH = {Op.ABS: "fabs", Op.ROUND: "rint"} | {
    op: str(op) for op in (Op.FMA, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC)
}


def stored_type(dtype: DType) -> str:
    """A half type is only ever seen as its bits."""
    return "uint8" if dtype is BOOL else "int16" if dtype.working is not dtype else str(dtype)


def _fits_32_bits(lo: int, hi: int) -> bool:
    return INT32.limits[0] < lo and hi < INT32.limits[1]


def type_of(e: Expr) -> str:
    """An index takes 32 bits where those hold it: a GPU has no wider integer unit."""
    if e.dtype is INT64 and _fits_32_bits(e.lo, e.hi):
        return "int32"
    return "bool" if e.dtype is BOOL else stored_type(e.dtype)


def converted(x: Tir, name: str) -> Tir:
    return x if str(x.ty.dtype) == name else tirx.Cast(name, x)


def _constant(e: Expr) -> Tir:
    name = type_of(e)
    if not e.dtype.is_floating_point:
        return tirx.IntImm(name, int(e.value))
    # TVM prints too few digits of a float64, and needs a header for what is not finite.
    if e.dtype is FLOAT32 and math.isfinite(e.value):
        return tirx.FloatImm(name, e.value)
    bits_type = f"int{8 * e.dtype.itemsize}"
    bits = tirx.IntImm(bits_type, int(np.asarray(e.value, e.dtype.numpy).view(bits_type)))
    return bits if name == bits_type else _bitcast(bits, name)


def _bitcast(x: Tir, name: str) -> Tir:
    return tirx.call_pure_extern(name, f"eg_bitcast<{C_TYPES[name]}>", x)


def _wrapping(op: Callable[[Tir, Tir], Tir], a: Tir, b: Tir, name: str) -> Tir:
    """Only unsigned integers may overflow in C."""
    unsigned = "uint64" if name == "int64" else "uint32"
    return tirx.Cast(name, op(tirx.Cast(unsigned, a), tirx.Cast(unsigned, b)))


class Expressions:
    """Lowers the expressions of one statement. `bind` gives a value a name."""

    def __init__(
        self,
        variables: dict[Expr, Tir],
        buffer: Callable[[Buffer], Tir],
        bind: Callable[[Tir], Tir],
    ) -> None:
        self._variables, self._buffer, self._bind = variables, buffer, bind
        self._done: dict[Expr, Tir] = {}

    def __call__(self, root: Expr) -> Tir:
        for node in walk(root, stop=self._done.__contains__):
            if node not in self._done:
                value = converted(
                    self._lower(node, [self._done[arg] for arg in node.args]), type_of(node)
                )
                self._done[node] = self._bind(value) if node.args else value
        return self._done[root]

    def _lower(self, node: Expr, args: list[Tir]) -> Tir:
        op, dtype, name = node.op, node.dtype, type_of(node)
        match op:
            case Op.CONST:
                return _constant(node)
            case Op.VAR:
                return self._variables[node]
            case Op.LOAD:
                value = converted(tirx.BufferLoad(self._buffer(node.value), [args[0]]), name)
                zero = converted(tirx.IntImm("int32", 0), name)
                return value if node.args[1] is TRUE else tirx.Select(args[1], value, zero)
            case Op.LINEAR:
                return _linear(node, args)
            case Op.NONNEGATIVE | Op.ZERO:
                return (tirx.EQ if op is Op.ZERO else tirx.GE)(
                    args[0], tirx.IntImm(type_of(node.args[0]), 0)
                )
            case Op.FLOORDIV | Op.MOD:
                return _division(node, args[0])
            case Op.SELECT:
                return tirx.Select(args[0], *(converted(side, name) for side in args[1:]))
            case Op.NOT:
                return tirx.Not(args[0])
            case Op.CAST if dtype.working is not dtype:
                return tirx.call_pure_extern(name, f"eg_to_{dtype}", *args)
            case Op.CAST if node.args[0].dtype is DType.float16:
                return tirx.call_pure_extern(name, "eg_from_float16", *args)
            case Op.CAST:
                return args[0]
            case Op.BITCAST:
                source = converted(args[0], stored_type(node.args[0].dtype))
                return _bitcast(source, stored_type(dtype))
            case Op.SATURATE:
                return tirx.call_pure_extern("int64", "eg_saturate", *args)
            case Op.CALL:
                return tirx.call_extern(name, node.value, *args)
        if node.args[0].dtype.is_floating_point:
            return _float_operation(node, args)
        if (
            any(str(arg.ty.dtype) == "int64" for arg in args)
            or name == "int64"
            or (dtype is INT64 and op is Op.LSHR)
        ):
            args = [converted(arg, "int64") for arg in args]
        return _integer_operation(node, args)


def _float_operation(node: Expr, args: list[Tir]) -> Tir:
    name, suffix = str(node.dtype), "" if node.dtype is FLOAT64 else "f"
    match node.op:
        case Op.NEG:
            return tirx.Sub(tirx.FloatImm(name, -0.0), args[0])
        case Op.MUL:
            # These are never fused into an add, so an expression has the same bits in every kernel.
            return tirx.call_pure_extern(name, "__fmul_rn" if suffix else "__dmul_rn", *args)
        case Op.LIBM:
            return tirx.call_pure_extern(name, node.value + suffix, *args)
        case op if op in _MATH:
            return tirx.call_pure_extern(name, _MATH[op] + suffix, *args)
    return BINARY[node.op](*args)


def _integer_operation(node: Expr, args: list[Tir]) -> Tir:
    op, name = node.op, str(args[0].ty.dtype)
    match op:
        case Op.NEG:
            return _wrapping(tirx.Sub, tirx.IntImm(name, 0), args[0], name)
        case Op.ADD | Op.SUB | Op.MUL | Op.SHL:
            return _wrapping(BINARY[op], args[0], args[1], name)
        case Op.LSHR:
            unsigned = f"uint{8 * node.dtype.itemsize}"
            return tirx.RShift(*(converted(arg, unsigned) for arg in args))
        case Op.SHR if node.dtype is INT64:
            return tirx.RShift(*(converted(arg, "int64") for arg in args))
        case Op.MIN | Op.MAX:
            return tirx.Select((tirx.LT if op is Op.MIN else tirx.GT)(*args), *args)
    result = args[0]
    for arg in args[1:]:
        result = BINARY[op](result, arg)
    return result


def _linear(e: Expr, terms: list[Tir]) -> Tir:
    coefficients, offset = e.value
    reach = abs(offset) + sum(
        abs(c) * max(-a.lo, a.hi, 1) for c, a in zip(coefficients, e.args, strict=True)
    )
    name = "int32" if _fits_32_bits(-reach, reach) else "int64"

    def apply(op: Callable[[Tir, Tir], Tir], a: Tir, b: Tir) -> Tir:
        return op(a, b) if reach < affine.SAFE_MAGNITUDE else _wrapping(op, a, b, name)

    total = tirx.IntImm(name, offset) if offset else None
    for term, c in zip(terms, coefficients, strict=True):
        product = (
            converted(term, name)
            if c == 1
            else apply(tirx.Mul, converted(term, name), tirx.IntImm(name, c))
        )
        total = product if total is None else apply(tirx.Add, total, product)
    return total


def _division(e: Expr, dividend: Tir) -> Tir:
    """An index over a positive constant: shifted to be positive, it divides as an unsigned."""
    x, divisor = e.args[0], e.args[1].value
    shift = max(-(x.lo // divisor), 0)
    name = "int32" if _fits_32_bits(x.lo, max(x.hi, 0) + (shift + 1) * divisor) else "int64"
    dividend = converted(dividend, name)
    if shift:
        dividend = tirx.Add(dividend, tirx.IntImm(name, shift * divisor))
    operands = tirx.Cast(f"u{name}", dividend), tirx.IntImm(f"u{name}", divisor)
    if e.op is Op.MOD:
        return tirx.Mod(*operands)
    quotient = tirx.Cast(name, tirx.Div(*operands))
    return tirx.Sub(quotient, tirx.IntImm(name, shift)) if shift else quotient
