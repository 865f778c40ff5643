"""Sines and arctangents, and the remainder of a division."""

from __future__ import annotations

import math

from ...dsl.ir.algebra import apply, bitcast, both, cast, negation, select
from ...dsl.ir.dtypes import FLOAT32, FLOAT64
from ...dsl.ir.expr import Expr, make
from ...dsl.ir.operations import Op
from . import fits
from .floats import (
    add,
    bits_of,
    choose,
    div,
    equal,
    fma,
    has_sign,
    less,
    mul,
    polynomial,
    rounder,
    size_of,
    sub,
    unless_rare,
    with_sign_of,
)

# In parts, of which all but the last give exact multiples in float64, up to the largest angle.
_PI = {
    FLOAT32: (3.1415926218032837, 3.178650954705639e-08),
    FLOAT64: (
        3.141592651605606,
        1.9841871583270443e-09,
        1.03403659577805e-18,
        5.807711947958721e-28,
    ),
}
_LARGEST_ANGLE = {FLOAT32: 2.0**26, FLOAT64: 2.0**23}
_LARGEST_EXACT_QUOTIENT = 2.0**27  # of two float32s, in float64


def _sine(name: str, x: Expr, phase: float) -> Expr:
    """`sin(x + phase * pi)`. The angle is reduced in float64; a huge one is left to libm."""
    dtype, r = x.dtype, cast(x, FLOAT64)
    shifted = add(fma(r, 1 / math.pi, phase or -0.0), rounder(FLOAT64))
    turns = sub(sub(shifted, rounder(FLOAT64)), phase)
    for part in _PI[dtype]:
        r = fma(turns, -part, r)
    r = cast(r, dtype)
    square = mul(r, r)
    value = bits_of(mul(r, fma(square, polynomial(square, fits.SIN[dtype]), 1)))
    flip = apply(Op.SHL, cast(bits_of(shifted), value.dtype), 8 * dtype.itemsize - 1)
    usual = bitcast(apply(Op.BITXOR, value, flip), dtype)
    return unless_rare(less(_LARGEST_ANGLE[dtype], size_of(x)), name, (x,), usual)


def sin(x: Expr) -> Expr:
    return _sine("sin", x, 0.0)


def cos(x: Expr) -> Expr:
    return _sine("cos", x, 0.5)


def atan2(y: Expr, x: Expr) -> Expr:
    dtype, rise, run = y.dtype, size_of(y), size_of(x)
    is_steep = less(run, rise)
    t = div(select(is_steep, run, rise), select(is_steep, rise, run))
    # Two zeros, or two infinities, have an angle though they have no quotient.
    t = select(equal(rise, run), choose(equal(rise, 0), 0, 1, dtype), t)
    square = mul(t, t)
    angle = fma(mul(t, square), polynomial(square, fits.ATAN[dtype]), t)
    angle = select(is_steep, sub(math.pi / 2, angle), angle)
    return with_sign_of(size_of(select(has_sign(x), sub(math.pi, angle), angle)), y)


def fmod(a: Expr, b: Expr) -> Expr:
    """The exact remainder, with the sign of `a`."""
    if a.dtype is FLOAT64:
        return make(Op.LIBM, (a, b), FLOAT64, "fmod")
    dividend, divisor = (cast(size_of(x), FLOAT64) for x in (a, b))
    quotient = apply(Op.TRUNC, div(dividend, divisor))
    usual = with_sign_of(cast(sub(dividend, mul(quotient, divisor)), FLOAT32), a)
    is_usual = both(less(quotient, _LARGEST_EXACT_QUOTIENT), less(divisor, math.inf))
    return unless_rare(negation(is_usual), "fmod", (a, b), usual)
