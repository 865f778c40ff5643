"""`pow`, as `exp(y * log(x))`. The product may be large, so the logarithm needs extra digits."""

from __future__ import annotations

import math

from ...dsl.ir.algebra import apply, bitcast, both, cast, either, negation, select
from ...dsl.ir.dtypes import FLOAT32, FLOAT64
from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from . import fits
from .exponentials import EXP_RANGE, LN2, exp, normalised, normalised_from_any, reduced
from .floats import (
    add,
    bits_of,
    choose,
    div,
    equal,
    exponent_bias,
    fma,
    has_sign,
    less,
    mul,
    polynomial,
    power_of_two,
    size_of,
    sub,
    within,
)

_TWO_THIRDS = (0.6666666567325592, 9.934107462565104e-09)
_HUGE_EXPONENT = 2.0**70  # takes every base but 1 to 0 or infinity


def pow(x: Expr, y: Expr) -> Expr:
    """With the special values of C's."""
    dtype, size = x.dtype, size_of(x)
    limited = within(y, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    result = (_in_float64 if dtype is FLOAT32 else _in_pairs)(size, limited)
    # Of 0, infinity or NaN. The second term passes on a NaN in `y`.
    end = add(select(less(y, 0), div(1, size), size), mul(size_of(limited), 0))
    is_ordinary = both(less(0, size), less(size, math.inf))
    result = select(is_ordinary, result, end)

    def is_whole(e: Expr) -> Expr:
        return equal(apply(Op.TRUNC, e), e)

    is_odd = both(is_whole(y), negation(is_whole(mul(y, 0.5))))
    result = select(both(is_odd, has_sign(x)), apply(Op.NEG, result), result)
    is_complex = both(less(x, 0), is_ordinary, negation(is_whole(y)))
    result = choose(is_complex, math.nan, result, dtype)
    return choose(either(equal(x, 1), equal(y, 0)), 1, result, dtype)


def _in_float64(x: Expr, y: Expr) -> Expr:
    n, f = normalised(cast(x, FLOAT64))
    s = div(add(f, f), add(f, 2))  # twice the argument of atanh
    square = mul(s, s)
    fit = [c / 4 ** (k + 1) for k, c in enumerate(fits.ATANH_TO_37_BITS)]
    logarithm = fma(n, math.log(2), fma(mul(s, square), polynomial(square, fit), s))
    product = within(mul(cast(y, FLOAT64), logarithm), *EXP_RANGE[FLOAT32])
    biased, e = reduced(product, exponent_bias(FLOAT64), fit=fits.EXP_TO_34_BITS)
    scale = power_of_two(biased, FLOAT64)
    return cast(fma(e, scale, scale), FLOAT32)


def _head(x: Expr) -> Expr:
    """Its first 26 bits. The product of two heads is exact."""
    return bitcast(apply(Op.BITAND, bits_of(x), -1 << 27), FLOAT64)


def _log_in_pairs(x: Expr) -> tuple[Expr, Expr]:
    """A head, and the rest: `2 / 3 * s * (3 + s**2 + ...)`, a way of summing that is due to fdlibm."""
    n, f = normalised_from_any(x)
    inverse, divisor = div(1, add(f, 2)), _head(add(f, 2))
    s = mul(f, inverse)
    s_head = _head(s)
    left_over = sub(sub(f, mul(s_head, divisor)), mul(s_head, sub(f, sub(divisor, 2))))
    s_rest = mul(left_over, inverse)

    square, head_square = mul(s, s), mul(s_head, s_head)
    tail = fma(
        mul(square, square), polynomial(square, fits.ATANH_TAIL), mul(s_rest, add(s, s_head))
    )
    series = _head(add(add(head_square, 3), tail))
    series_rest = sub(tail, sub(sub(series, 3), head_square))

    exact, small = mul(s_head, series), fma(s_rest, series, mul(series_rest, s))
    product = _head(add(exact, small))
    product_rest = sub(small, sub(product, exact))

    whole, exact = mul(n, LN2[FLOAT64][0]), mul(product, _TWO_THIRDS[0])
    small = fma(product, _TWO_THIRDS[1], fma(product_rest, 2 / 3, mul(n, LN2[FLOAT64][1])))
    head = _head(add(add(exact, small), whole))
    return head, sub(small, sub(sub(head, whole), exact))


def _in_pairs(x: Expr, y: Expr) -> Expr:
    (head, rest), y_head = _log_in_pairs(x), _head(y)
    # The low part is this large only where the result is 0 or infinite anyway.
    low = within(fma(sub(y, y_head), head, mul(y, rest)), -0.1, 0.1)
    return exp(mul(y_head, head), low)
