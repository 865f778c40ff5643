"""The elementary functions that are not primitives."""

from __future__ import annotations

import math

from ..dsl.ir.dtypes import FLOAT64, INT32, INT64
from ..dsl.scalar import Scalar
from .formulas import in_floats, magnitude, polynomial, with_gradient_of, with_sign_of
from .pointwise import (
    atan2,
    cos,
    elementwise,
    exp,
    expm1,
    isinf,
    log,
    log1p,
    maximum,
    minimum,
    round,
    sin,
    sqrt,
    where,
)
from .signatures import Operand

_LOG_2 = math.log(2)
_DWARFS_ONE = 1e8  # from here on, 1 is lost beside the square
_DWARFS_INVERSE = 20  # from here on, exp(-x) is lost beside exp(x)


def _other_leg(x: Scalar) -> Scalar:
    """`sqrt(1 - x * x)`. The factors keep the digits near 1, but would make the slope there NaN."""
    return sqrt(with_gradient_of((1 - x) * (1 + x), 1 - x * x))


@elementwise
@in_floats
def tan(input: Operand) -> Scalar:
    """Take the tangent of each element, in radians."""
    return sin(input) / cos(input)


@elementwise
@in_floats
def asin(input: Operand) -> Scalar:
    """Take the inverse sine of each element."""
    return atan2(input, _other_leg(input))


@elementwise
@in_floats
def acos(input: Operand) -> Scalar:
    """Take the inverse cosine of each element."""
    return atan2(_other_leg(input), input)


@elementwise
@in_floats
def atan(input: Operand) -> Scalar:
    """Take the inverse tangent of each element."""
    return atan2(input, 1)


def _half_exp(x: Scalar) -> Scalar:
    """`exp(x) / 2`, which is finite a little further than `exp(x)` is."""
    root = exp(x / 2)
    return root / 2 * root


@elementwise
@in_floats
def sinh(input: Operand) -> Scalar:
    """Take the hyperbolic sine of each element."""
    x = magnitude(input)
    rise = expm1(x)
    near = (rise + rise / (rise + 1)) / 2
    return with_sign_of(input, where(x < _DWARFS_INVERSE, near, _half_exp(x)))


@elementwise
@in_floats
def cosh(input: Operand) -> Scalar:
    """Take the hyperbolic cosine of each element."""
    x = magnitude(input)
    rise = expm1(x)
    return where(x < _DWARFS_INVERSE, 1 + rise * rise / (2 * rise + 2), _half_exp(x))


@elementwise
@in_floats
def asinh(input: Operand) -> Scalar:
    """Take the inverse hyperbolic sine of each element."""
    x = magnitude(input)
    is_far = x > _DWARFS_ONE
    y = log1p(where(is_far, x - 1, x + x * x / (1 + sqrt(1 + x * x))))
    return with_sign_of(input, where(is_far, y + _LOG_2, y))


@elementwise
@in_floats
def acosh(input: Operand) -> Scalar:
    """Take the inverse hyperbolic cosine of each element."""
    x = abs(input)
    is_far = x > _DWARFS_ONE
    y = log1p(where(is_far, x - 1, x - 1 + sqrt(x - 1) * sqrt(x + 1)))
    # Below -1 there is no value, but PyTorch's slope goes on.
    return where(input < 0, math.nan - y, where(is_far, y + _LOG_2, y))


@elementwise
@in_floats
def atanh(input: Operand) -> Scalar:
    """Take the inverse hyperbolic tangent of each element."""
    return (log1p(input) - log1p(-input)) / 2


@elementwise
@in_floats
def exp2(input: Operand) -> Scalar:
    """Raise 2 to the power of each element."""
    return 2.0**input


def _nearest_power_of_two(x: Scalar) -> tuple[Scalar, Scalar]:
    """Its exponent, and its inverse, by which `x` scales exactly. Neither has a gradient."""
    integer, fraction_bits, bias = (INT64, 52, 1023) if x.dtype is FLOAT64 else (INT32, 23, 127)
    biased = (abs(x) * math.sqrt(2)).view(integer) >> fraction_bits
    exponent = minimum(maximum(biased, 1), 2 * bias - 1) - bias
    return exponent.to(x.dtype), ((bias - exponent) << fraction_bits).view(x.dtype)


@elementwise
@in_floats
def log2(input: Operand) -> Scalar:
    """Take the logarithm to base 2 of each element."""
    exponent, inverse = _nearest_power_of_two(input)
    return exponent + log(input * inverse) / _LOG_2


@elementwise
@in_floats
def log10(input: Operand) -> Scalar:
    """Take the logarithm to base 10 of each element."""
    y = log(input.to(FLOAT64)) / math.log(10)
    if input.dtype is not FLOAT64:
        return y
    # With no digits to spare, a power of ten may miss its whole number by a rounding.
    return where(abs(y - round(y)) < abs(y) * 2.0**-51, with_gradient_of(round(y), y), y)


@elementwise
@in_floats
def logaddexp2(input: Operand, other: Operand) -> Scalar:
    """Compute `log2(2**input + 2**other)`, without overflow."""
    high, low = where(input < other, other, input), where(input < other, input, other)
    total = high + log1p(exp((low - high) * _LOG_2)) / _LOG_2
    return where(isinf(input) & (input == other), input, total)


@elementwise
@in_floats
def hypot(input: Operand, other: Operand) -> Scalar:
    """Compute `sqrt(input**2 + other**2)`, without overflow."""
    _, inverse = _nearest_power_of_two(maximum(abs(input), abs(other)))
    squares = (input * inverse) ** 2 + (other * inverse) ** 2
    length = where(squares == 0, 0, sqrt(squares) / inverse)
    return where(isinf(input), abs(input), where(isinf(other), abs(other), length))


@elementwise
@in_floats
def sinc(input: Operand) -> Scalar:
    """Compute `sin(pi * input) / (pi * input)`, which is 1 at zero."""
    angle = math.pi * input
    # Near zero, the quotient's slope would be the difference of two large terms.
    series = polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)])
    return where(abs(angle) < 0.5, series, sin(angle) / angle)


@elementwise
@in_floats
def deg2rad(input: Operand) -> Scalar:
    """Convert degrees to radians."""
    return input * (math.pi / 180)


@elementwise
@in_floats
def rad2deg(input: Operand) -> Scalar:
    """Convert radians to degrees."""
    return input * (180 / math.pi)


@elementwise
@in_floats
def logit(input: Operand, eps: Operand = None) -> Scalar:
    """Invert `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    p = input if eps is None else where(input < eps, eps, where(input > 1 - eps, 1 - eps, input))
    return where(abs(p - 0.5) < 0.25, log1p((2 * p - 1) / (1 - p)), log(p) - log1p(-p))


def _times_logarithm(x: Scalar, logarithm: Scalar, has_none: Scalar) -> Scalar:
    return where((x == 0) & has_none, 0, x * logarithm)


@elementwise
@in_floats
def xlogy(input: Operand, other: Operand) -> Scalar:
    """Compute `input * log(other)`, or 0 where `input` is 0 and `other` is not NaN."""
    return _times_logarithm(input, log(other), (other <= 0) | isinf(other))


@elementwise
@in_floats
def xlog1py(input: Operand, other: Operand) -> Scalar:
    """Compute `input * log1p(other)`, or 0 where `input` is 0 and `other` is not NaN."""
    return _times_logarithm(input, log1p(other), (other <= -1) | isinf(other))


@elementwise
@in_floats
def entr(input: Operand) -> Scalar:
    """Compute `-input * log(input)`, which is 0 at zero and -inf below it."""
    # At both ends the product has no slope, so functions with the same limits stand in for it.
    y = where(
        input == 0,
        sqrt(with_gradient_of(0.0, input)),
        where(isinf(input), -input * input, -input * log(input)),
    )
    return where(input < 0, -math.inf, y)
