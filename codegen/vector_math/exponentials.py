"""`exp`, `log`, and what is made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...dsl.ir.algebra import apply, bitcast, const, select
from ...dsl.ir.dtypes import FLOAT32, FLOAT64
from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from . import fits
from .floats import (
    add,
    at_most,
    bits_of,
    choose,
    div,
    equal,
    exponent_bias,
    fma,
    fraction_bits,
    less,
    mul,
    polynomial,
    power_of_two,
    rounder,
    size_of,
    sub,
    with_sign_of,
    within,
)

# In two parts, so that an exponent times the first is exact.
LN2 = {
    FLOAT32: (0.693359375, math.log(2) - 0.693359375),
    FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}
EXP_RANGE = {FLOAT32: (-104, 89), FLOAT64: (-746, 710)}  # outside it, the result is 0 or infinite
_NEGLIGIBLE = {FLOAT32: 20, FLOAT64: 40}  # exp of minus this is lost beside 1


def reduced(
    x: Expr, bias: int, low: Expr | None = None, fit: Sequence[float] = ()
) -> tuple[Expr, Expr]:
    """`(m, e)` with `exp(x + low) = 2**n * (1 + e)`, where the low bits of `m` hold `n + bias`."""
    shift, (high_ln2, low_ln2) = rounder(x.dtype) + bias, LN2[x.dtype]
    shifted = fma(add(x, low) if low else x, 1 / math.log(2), shift)
    n = sub(shifted, shift)
    r = fma(n, -high_ln2, x)
    r = add(r, fma(n, -low_ln2, low)) if low else fma(n, -low_ln2, r)
    return bits_of(shifted), fma(mul(r, r), polynomial(r, fit or fits.EXP[x.dtype]), r)


def exp(x: Expr, low: Expr | None = None) -> Expr:
    # Scaling in two steps reaches the subnormals and infinity with one rounding.
    dtype = x.dtype
    biased, e = reduced(within(x, *EXP_RANGE[dtype]), 2 * exponent_bias(dtype), low)
    half = apply(Op.LSHR, biased, 1)
    scale = power_of_two(half, dtype)
    return mul(fma(e, scale, scale), power_of_two(sub(biased, half), dtype))


def expm1(x: Expr) -> Expr:
    dtype = x.dtype
    limited = within(x, -_NEGLIGIBLE[dtype], EXP_RANGE[dtype][1])
    biased, e = reduced(limited, exponent_bias(dtype) - 1)
    half_scale = power_of_two(biased, dtype)  # the largest scale is not a float, but its half is
    result = mul(fma(e, half_scale, sub(half_scale, 0.5)), 2)
    return select(less(size_of(x), 2.0 ** -(fraction_bits(dtype) + 2)), x, result)


def logistic(x: Expr, exp: Callable[[Expr], Expr]) -> Expr:
    small = exp(apply(Op.NEG, size_of(x)))
    return div(choose(less(x, 0), small, 1, x.dtype), add(small, 1))


def sigmoid(x: Expr) -> Expr:
    return logistic(x, exp)


def _small_expm1(x: Expr) -> Expr:
    """For |x| below 87, where no step overflows."""
    biased, e = reduced(x, exponent_bias(x.dtype))
    scale = power_of_two(biased, x.dtype)
    return fma(e, scale, sub(scale, 1))


def tanh(x: Expr) -> Expr:
    growth = _small_expm1(mul(at_most(size_of(x), _NEGLIGIBLE[x.dtype] / 2), 2))
    return with_sign_of(div(growth, add(growth, 2)), x)


def erf(x: Expr) -> Expr:
    size = at_most(size_of(x), fits.ERF_LIMIT[x.dtype])
    below_zero = _small_expm1(mul(size, polynomial(size, fits.ERF[x.dtype])))
    return with_sign_of(size_of(below_zero), x)


def normalised(x: Expr) -> tuple[Expr, Expr]:
    """`(n, f)` with `x = 2**n * (1 + f)`, where `1 + f` is between the roots of a half and of two."""
    dtype, digits = x.dtype, fraction_bits(x.dtype)

    def bits(number: float) -> Expr:
        return bits_of(const(number, dtype))

    # Integers are neither shifted with their sign nor converted: AVX2 lacks both for 64 bits.
    moved = add(bits_of(x), sub(bits(1), bits(0.5**0.5)))
    biased = apply(Op.BITOR, apply(Op.LSHR, moved, digits), bits(2.0**digits))
    fraction = add(apply(Op.BITAND, moved, (1 << digits) - 1), bits(0.5**0.5))
    n = sub(bitcast(biased, dtype), 2.0**digits + exponent_bias(dtype))
    return n, sub(bitcast(fraction, dtype), 1)


def normalised_from_any(x: Expr) -> tuple[Expr, Expr]:
    """The same, also for subnormals."""
    dtype, shift = x.dtype, fraction_bits(x.dtype) + 1
    is_subnormal = less(x, 2.0 ** (1 - exponent_bias(dtype)))
    n, f = normalised(select(is_subnormal, mul(x, 2.0**shift), x))
    return sub(n, choose(is_subnormal, shift, 0, dtype)), f


def with_ends_of_log(x: Expr, ordinary: Expr) -> Expr:
    outside = choose(equal(x, 0), -math.inf, math.nan, x.dtype)
    return select(less(0, x), select(less(x, math.inf), ordinary, x), outside)


def log(x: Expr) -> Expr:
    (n, f), (high_ln2, low_ln2) = normalised_from_any(x), LN2[x.dtype]
    if x.dtype is FLOAT32:
        tail = fma(mul(f, f), polynomial(f, fits.LOG), mul(n, low_ln2))
    else:  # log1p(f) is 2 * atanh(s), and 2 * s is f - f * s
        s = div(f, add(f, 2))
        square = mul(s, s)
        odd_terms = mul(square, polynomial(square, fits.ATANH))
        tail = fma(s, sub(add(odd_terms, odd_terms), f), mul(n, low_ln2))
    return with_ends_of_log(x, fma(n, high_ln2, add(f, tail)))


def log1p(x: Expr) -> Expr:
    rounded = add(x, 1)
    lost = div(sub(x, sub(rounded, 1)), rounded)
    result = select(less(size_of(lost), 1), add(log(rounded), lost), log(rounded))
    return select(equal(x, 0), x, result)  # keeps the sign of zero
