"""Rewrites every operation whose meaning in TVM or LLVM differs from ours into ones that agree.

This is the one place where NaN in `max`, integer division, half types and the like are put right,
for every operator at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..base.settings import is_verifying
from ..dsl.ir import affine
from ..dsl.ir.algebra import (
    apply,
    bitcast,
    both,
    cast,
    const,
    either,
    negation,
    rewrite_all,
    select,
)
from ..dsl.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from ..dsl.ir.expr import Expr, make
from ..dsl.ir.operations import Op
from ..dsl.ir.verifier import Dialect, verify_expressions
from .vector_math import FUNCTIONS
from .vector_math.angles import fmod
from .vector_math.exponentials import logistic


def legalize(roots: Sequence[Expr], native: bool = False) -> list[Expr]:
    """With `native`, the target has its own functions of floats, and its own rounding to bfloat16."""
    legal = rewrite_all(roots, partial(_rule, native))
    if is_verifying():
        verify_expressions(legal, Dialect.LEGAL)
    return legal


def _rule(native: bool, node: Expr, args: tuple[Expr, ...]) -> Expr | None:
    op, dtype = node.op, node.dtype
    if op is Op.CAST and native and dtype is DType.bfloat16:
        return make(op, (_converted(args[0], FLOAT32),), dtype)
    if op is Op.CAST:
        return _converted(args[0], dtype)
    if op in (Op.FLOORDIV, Op.MOD) and not (affine.is_division(node) and affine.is_safe(args[0])):
        divide = partial(_float_division, native) if dtype.is_floating_point else _integer_division
        quotient, remainder = divide(*args)
        return quotient if op is Op.FLOORDIV else remainder
    if op is Op.ABS and dtype.is_integer:
        return select(apply(Op.LT, args[0], 0), apply(Op.NEG, args[0]), args[0])
    if op in (Op.SHL, Op.SHR, Op.LSHR) and not 0 <= args[1].lo <= args[1].hi < 8 * dtype.itemsize:
        return _shifted(op, *args)
    if not dtype.is_floating_point:
        return None
    if op is Op.SIGMOID and native:
        return logistic(args[0], lambda x: make(Op.LIBM, (x,), dtype, "exp"))
    if op in FUNCTIONS:
        return make(Op.LIBM, args, dtype, str(op)) if native else FUNCTIONS[op](*args)
    if op is Op.RSQRT:
        return apply(Op.DIV, 1, apply(Op.SQRT, args[0]))
    if op in (Op.MAX, Op.MIN):
        a, b = args
        # This form is one instruction, which keeps `a` if either is NaN; `b` needs a test of its own.
        winner = select(apply(Op.LT, a, b) if op is Op.MAX else apply(Op.LT, b, a), b, a)
        return select(_is_nan(b), b, winner)
    return None


def _is_nan(x: Expr) -> Expr:
    return negation(apply(Op.EQ, x, x))


def _differ(a: Expr, b: Expr) -> Expr:
    return negation(apply(Op.EQ, a, b))


def _converted(x: Expr, dtype: DType) -> Expr:
    if x.op is Op.CONST or x.dtype is dtype:
        return cast(x, dtype)
    if x.dtype is DType.bfloat16:
        bits = apply(Op.SHL, cast(bitcast(x, DType.int16), INT32), 16)
        return _converted(bitcast(bits, FLOAT32), dtype)
    if dtype is DType.bfloat16:
        return _to_bfloat16(_converted(x, FLOAT32))
    if DType.float16 in (x.dtype, dtype) and FLOAT32 not in (x.dtype, dtype):
        return _converted(_converted(x, FLOAT32), dtype)
    if x.dtype.is_floating_point and dtype.is_integer:
        return cast(make(Op.SATURATE, (x,), INT64), dtype)
    return make(Op.CAST, (x,), dtype)


def _to_bfloat16(x: Expr) -> Expr:
    """Round to nearest, ties to even. Rounding the bits of a NaN could carry it over to zero."""
    bits = bitcast(x, INT32)
    odd = apply(Op.BITAND, apply(Op.LSHR, bits, 16), 1)
    rounded = apply(Op.LSHR, apply(Op.ADD, bits, apply(Op.ADD, odd, 0x7FFF)), 16)
    return bitcast(
        cast(select(_is_nan(x), const(0x7FC0, INT32), rounded), DType.int16), DType.bfloat16
    )


def _integer_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's `//` and `%`. The processor traps on a zero divisor, and on the least integer over -1."""
    if a.dtype is INT64 and a.lo >= 0 and b.lo > 0:  # as when a position is split by a length
        dtype = INT32 if max(a.hi, b.hi) <= INT32.limits[1] else INT64
        operands = cast(a, dtype), cast(b, dtype)
        quotient, remainder = (make(op, operands, dtype) for op in (Op.TRUNCDIV, Op.TRUNCMOD))
        return cast(quotient, INT64), cast(remainder, INT64)
    is_minus_one = apply(Op.EQ, b, -1) if a.dtype.limits[0] else const(False, BOOL)
    divisor = select(either(apply(Op.EQ, b, 0), is_minus_one), const(1, b.dtype), b)
    quotient, remainder = (make(op, (a, divisor), a.dtype) for op in (Op.TRUNCDIV, Op.TRUNCMOD))
    quotient, remainder = _floored(quotient, remainder, b)
    return select(is_minus_one, apply(Op.NEG, a), quotient), remainder


def _float_division(native: bool, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's again. The quotient comes from the exact remainder, as `floor(a / b)` may round up."""
    remainder = make(Op.LIBM, (a, b), a.dtype, "fmod") if native else fmod(a, b)
    quotient = apply(Op.ROUND, apply(Op.DIV, apply(Op.SUB, a, remainder), b))
    quotient, remainder = _floored(quotient, remainder, b)
    return select(apply(Op.EQ, b, 0), apply(Op.DIV, a, b), quotient), remainder


def _floored(quotient: Expr, remainder: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Turn a division that rounded towards zero into one that rounds down."""
    has_other_sign = _differ(apply(Op.LT, remainder, 0), apply(Op.LT, divisor, 0))
    overshot = both(_differ(remainder, const(0, divisor.dtype)), has_other_sign)
    quotient = select(overshot, apply(Op.SUB, quotient, 1), quotient)
    return quotient, select(overshot, apply(Op.ADD, remainder, divisor), remainder)


def _shifted(op: Op, a: Expr, count: Expr) -> Expr:
    """A shift by the width or more is undefined in LLVM; we shift everything out."""
    bits = 8 * a.dtype.itemsize
    in_range = both(apply(Op.LE, 0, count), apply(Op.LT, count, bits))
    beyond = apply(Op.SHR, a, bits - 1) if op is Op.SHR and a.dtype.limits[0] else const(0, a.dtype)
    return select(in_range, apply(op, a, apply(Op.BITAND, count, bits - 1)), beyond)
