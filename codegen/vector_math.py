"""Float32 functions as branch-free polynomials, which vectorise where libm's calls do not.

Each is within a few ulp over the whole range, and right for infinities, NaN and subnormals. The
coefficients are our own minimax fits, for relative error, on the ranges that are given.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..dsl.ir.algebra import apply, bitcast, cast, const, select
from ..dsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from ..dsl.ir.expr import Expr, make
from ..dsl.ir.operations import Op

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # n * high is exact
_SIGN = -(2**31)

# (expm1(r) - r) / r**2, for |r| <= ln(2) / 2
_EXP = (0.499999982, 0.166665435, 0.0416672004, 0.00836653815, 0.00138825181)
# (log1p(f) - f) / f**2, for 1 + f between the roots of a half and of two
_LOG = (
    *(-0.499999883, 0.333333257, -0.250015831, 0.200019746, -0.166090814),
    *(0.141818142, -0.13242985, 0.12904494, -0.0762185594),
)
# (sin(r) - r) / r**3 in r**2, for |r| <= pi / 2
_SIN = (-0.166666592, 0.0083330557, -0.000198087815, 2.60387128e-06)
# log(erfc(x)) / x, up to where erf rounds to 1
_ERF_LIMIT = 4.0
_ERF = (
    *(-1.12837921, -0.636616489, -0.10281446, 0.019321851),
    *(-0.000205899071, -0.00125161877, 0.000380956746, -4.07020954e-05),
)
_PI_HIGH, _PI_LOW = 3.1415926218032837, 3.178650954705639e-08  # n * high is exact in float64
_LARGEST_REDUCED_ANGLE = 2.0**26


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Lowest power first."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = apply(Op.FMA, result, x, coefficient)
    return result


def _at_most(x: Expr, limit: float) -> Expr:
    """NaN passes through."""
    return select(apply(Op.LT, limit, x), const(limit, x.dtype), x)


def _at_least(x: Expr, limit: float) -> Expr:
    return select(apply(Op.LT, x, limit), const(limit, x.dtype), x)


def _with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    sign = apply(Op.BITAND, bitcast(x, INT32), _SIGN)
    return bitcast(apply(Op.BITOR, bitcast(magnitude, INT32), sign), FLOAT32)


def _power_of_two(biased: Expr) -> Expr:
    return bitcast(apply(Op.SHL, biased, 23), FLOAT32)


def _reduced(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """`(m, e)` with `exp(x) = 2**n * (1 + e)`, where the low bits of `m` hold `n + bias`."""
    shifted = apply(Op.FMA, x, 1 / math.log(2), _ROUNDER + bias)
    n = apply(Op.SUB, shifted, _ROUNDER + bias)
    r = apply(Op.FMA, n, -_LN2_LOW, apply(Op.FMA, n, -_LN2_HIGH, x))
    return bitcast(shifted, INT32), apply(Op.FMA, apply(Op.MUL, r, r), _polynomial(r, _EXP), r)


def exp(x: Expr) -> Expr:
    # Scaling in two steps reaches the subnormals and infinity with one rounding.
    biased, e = _reduced(_at_least(_at_most(x, 89), -104), 254)
    half = apply(Op.LSHR, biased, 1)
    scale = _power_of_two(half)
    return apply(Op.MUL, apply(Op.FMA, e, scale, scale), _power_of_two(apply(Op.SUB, biased, half)))


def expm1(x: Expr) -> Expr:
    biased, e = _reduced(_at_least(_at_most(x, 89), -20), 126)
    half_scale = _power_of_two(biased)  # 2**128 is not a float, but its half is
    result = apply(Op.MUL, apply(Op.FMA, e, half_scale, apply(Op.SUB, half_scale, 0.5)), 2)
    return select(apply(Op.LT, apply(Op.ABS, x), 2**-25), x, result)


def logistic(x: Expr, exp: Callable[[Expr], Expr]) -> Expr:
    small = exp(apply(Op.NEG, apply(Op.ABS, x)))
    return apply(
        Op.DIV, select(apply(Op.LT, x, 0), small, const(1, x.dtype)), apply(Op.ADD, small, 1)
    )


def sigmoid(x: Expr) -> Expr:
    return logistic(x, exp)


def _small_expm1(x: Expr) -> Expr:
    """For |x| below 87, where no step overflows."""
    biased, e = _reduced(x, 127)
    scale = _power_of_two(biased)
    return apply(Op.FMA, e, scale, apply(Op.SUB, scale, 1))


def tanh(x: Expr) -> Expr:
    growth = _small_expm1(apply(Op.MUL, _at_most(apply(Op.ABS, x), 10), 2))
    return _with_sign_of(apply(Op.DIV, growth, apply(Op.ADD, growth, 2)), x)


def erf(x: Expr) -> Expr:
    size = _at_most(apply(Op.ABS, x), _ERF_LIMIT)
    below_zero = _small_expm1(apply(Op.MUL, size, _polynomial(size, _ERF)))
    return _with_sign_of(apply(Op.ABS, below_zero), x)


def log(x: Expr) -> Expr:
    is_subnormal = apply(Op.LT, x, 2**-126)
    bits = bitcast(select(is_subnormal, apply(Op.MUL, x, 2**24), x), INT32)
    # x = 2**n * (1 + f), with 1 + f between the roots of a half and of two.
    n = apply(Op.SHR, apply(Op.SUB, bits, bitcast(const(0.5**0.5, FLOAT32), INT32)), 23)
    f = apply(Op.SUB, bitcast(apply(Op.SUB, bits, apply(Op.SHL, n, 23)), FLOAT32), 1)
    exponent = apply(
        Op.SUB, cast(n, FLOAT32), select(is_subnormal, const(24, FLOAT32), const(0, FLOAT32))
    )
    tail = apply(
        Op.FMA, apply(Op.MUL, f, f), _polynomial(f, _LOG), apply(Op.MUL, exponent, _LN2_LOW)
    )
    result = apply(Op.FMA, exponent, _LN2_HIGH, apply(Op.ADD, f, tail))
    outside = select(apply(Op.EQ, x, 0), const(-math.inf, FLOAT32), const(math.nan, FLOAT32))
    return select(apply(Op.LT, 0, x), select(apply(Op.LT, x, math.inf), result, x), outside)


def log1p(x: Expr) -> Expr:
    rounded = apply(Op.ADD, x, 1)
    lost = apply(Op.DIV, apply(Op.SUB, x, apply(Op.SUB, rounded, 1)), rounded)
    is_ordinary = apply(Op.LT, apply(Op.ABS, lost), 1)
    result = select(is_ordinary, apply(Op.ADD, log(rounded), lost), log(rounded))
    return select(apply(Op.EQ, x, 0), x, result)  # keeps the sign of zero


def _sine(name: str, x: Expr, phase: float) -> Expr:
    """`sin(x + phase * pi)`. The angle is reduced in float64; a huge one is left to libm."""
    wide, rounder = cast(x, FLOAT64), 1.5 * 2**52
    shifted = apply(Op.ADD, apply(Op.FMA, wide, 1 / math.pi, phase or -0.0), rounder)
    turns = apply(Op.SUB, apply(Op.SUB, shifted, rounder), phase)
    r = cast(apply(Op.FMA, turns, -_PI_LOW, apply(Op.FMA, turns, -_PI_HIGH, wide)), FLOAT32)
    square = apply(Op.MUL, r, r)
    value = apply(Op.MUL, r, apply(Op.FMA, square, _polynomial(square, _SIN), 1))
    flip = apply(Op.SHL, cast(bitcast(shifted, INT64), INT32), 31)
    value = bitcast(apply(Op.BITXOR, bitcast(value, INT32), flip), FLOAT32)
    is_huge = apply(Op.LT, _LARGEST_REDUCED_ANGLE, apply(Op.ABS, x))
    exact = select(is_huge, make(Op.LIBM, (x,), FLOAT32, name), value)
    return make(Op.BRANCH, (make(Op.ANY, (is_huge,), BOOL), exact, value), FLOAT32)


def sin(x: Expr) -> Expr:
    return _sine("sin", x, 0.0)


def cos(x: Expr) -> Expr:
    return _sine("cos", x, 0.5)


FUNCTIONS: dict[Op, Callable[[Expr], Expr]] = {
    Op(function.__name__): function
    for function in (exp, expm1, sigmoid, tanh, erf, log, log1p, sin, cos)
}
