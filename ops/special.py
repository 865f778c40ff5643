"""The error function's relatives, and the gamma function's."""

from __future__ import annotations

import functools
import math

import numpy as np

from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import FLOAT64, DType
from ..dsl.scalar import Scalar, as_scalar
from .elementary import tan
from .formulas import in_floats, magnitude, polynomial, with_gradient_of, with_sign_of
from .pointwise import (
    detach,
    elementwise,
    erf,
    exp,
    floor,
    isinf,
    log,
    log1p,
    round,
    sin,
    sqrt,
    where,
)
from .signatures import Operand

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_MIDDLE = 3.75  # `(x - _MIDDLE) / (x + _MIDDLE)` maps the positive numbers to a polynomial's range
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from B2
_ASYMPTOTIC = 10  # from here on, Stirling's series with those has all of float64's digits
_HIGHEST_ORDER = 170  # the last whose factorial is a float


def _exact_erfcx(x: float) -> float:
    if x < 1.5:
        return math.exp(x * x) * math.erfc(x)
    fraction = x  # Laplace's continued fraction
    for k in range(200, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / (_ROOT_PI * fraction)


@functools.cache
def _erfcx_fit(degree: int) -> list[float]:
    """The coefficients of `(1 + 2 * x) * erfcx(x)`, which stays between 1 and 1.3."""
    nodes = np.polynomial.chebyshev.chebpts1(8 * degree)
    values = [(1 + 2 * x) * _exact_erfcx(x) for x in _MIDDLE * (1 + nodes) / (1 - nodes)]
    series = np.polynomial.chebyshev.chebfit(nodes, values, degree)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(series)]


def _positive_erfcx(x: Scalar) -> Scalar:
    fit = _erfcx_fit(23 if x.dtype is FLOAT64 else 11)
    return polynomial(1 - 2 * _MIDDLE / (x + _MIDDLE), fit) / 2 / (x + 0.5)


def _exp_of_square(x: Scalar, sign: int) -> Scalar:
    """`exp(sign * x * x)`, which would magnify the square's rounding, so that is split off."""
    x = where(x > 30, 30, x)  # far beyond every type's range
    coarse = detach(round(x * 64) / 64)
    return exp(sign * coarse * coarse) * exp(sign * (x - coarse) * (x + coarse))


@elementwise
@in_floats
def erfcx(input: Operand) -> Scalar:
    """Compute `exp(input**2) * erfc(input)`, without overflow."""
    x = magnitude(input)
    scaled = _positive_erfcx(x)
    return where(input < 0, 2 * where(x > 9, exp(x * x), _exp_of_square(x, 1)) - scaled, scaled)


@elementwise
@in_floats
def erfc(input: Operand) -> Scalar:
    """Compute `1 - erf(input)`, accurately where that is small."""
    tail = _exp_of_square(input, -1) * _positive_erfcx(input)
    return where(input < 0.5, 1 - erf(input), tail)


@elementwise
@in_floats
def ndtr(input: Operand) -> Scalar:
    """Find the chance that a standard normal draw is below each element."""
    return erfc(-input / _ROOT_2) / 2


@elementwise
@in_floats
def log_ndtr(input: Operand) -> Scalar:
    """Take the logarithm of `ndtr`, with no underflow."""
    t = input / _ROOT_2
    return where(input < -1, log(_positive_erfcx(-t) / 2) - t * t, log1p(-erfc(t) / 2))


def _positive_erfinv(x: Scalar, log_rest: Scalar) -> Scalar:
    """Solve `log(erfc(y)) = log_rest`, which is `log(1 - x)`, by Newton's method."""
    is_central = x < 0.5
    series = _ROOT_PI / 2 * x * polynomial(math.pi * x * x, (1, 1 / 12, 7 / 480))
    # Winitzki's approximation. Like the series, it has about three digits.
    logarithm, a = log_rest + log1p(x), 0.147
    middle = 2 / (math.pi * a) + logarithm / 2
    y = detach(where(is_central, series, sqrt(sqrt(middle * middle - logarithm / a) - middle)))
    for _ in range(3 if x.dtype is FLOAT64 else 2):
        scaled = _positive_erfcx(y)
        reached = where(is_central, log1p(-erf(y)), log(scaled) - y * y)
        y = y + (reached - log_rest) * scaled * (_ROOT_PI / 2)
    return where(isinf(log_rest), -log_rest, y)


@elementwise
@in_floats
def erfinv(input: Operand) -> Scalar:
    """Invert the error function."""
    x = magnitude(input)
    return with_sign_of(input, _positive_erfinv(x, log1p(-x)))


def normal_quantile(p: Scalar, dtype: DType) -> Scalar:
    """`ndtri` to the digits of `dtype`. Those of a wider `p` still count near 0 and 1."""
    rest = 2 * where(p < 0.5, p, 1 - p)
    y = _positive_erfinv((1 - rest).to(dtype), log(rest).to(dtype))
    return with_sign_of(p - 0.5, _ROOT_2 * y)


@elementwise
@in_floats
def ndtri(input: Operand) -> Scalar:
    """Invert `ndtr`: find the quantiles of the standard normal distribution."""
    return normal_quantile(input, input.dtype)


def _positive_lgamma(x: Scalar) -> Scalar:
    is_small = x < _ASYMPTOTIC
    z = where(is_small, x + _ASYMPTOTIC, x)
    terms = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI)]
    stirling = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    stirling += polynomial((1 / z) ** 2, terms) / z
    rising = math.prod((x + k for k in range(2, _ASYMPTOTIC)), start=x + 1)
    y = where(is_small, stirling - log(rising) - log(x), stirling)
    return where((x == 1) | (x == 2), with_gradient_of(0.0, y), y)


@elementwise
@in_floats
def lgamma(input: Operand) -> Scalar:
    """Take the logarithm of the gamma function's absolute value."""
    x = input.to(FLOAT64)  # large terms cancel
    y = _positive_lgamma(where(x < 0, 1 - x, x))
    reflected = math.log(math.pi) - log(abs(sin(math.pi * (x - round(x))))) - y
    return where(isinf(x), x * x, where(x < 0, reflected, y))


@elementwise
def mvlgamma(input: Operand, p: int) -> Scalar:
    """Take the logarithm of the multivariate gamma function of dimension `p`."""
    if p < 1:
        raise ArgumentError(f"p must be at least 1, not {p}")
    constant = as_scalar(p * (p - 1) / 4 * math.log(math.pi))
    return sum((lgamma(as_scalar(input) - k / 2) for k in range(p)), constant)


@elementwise
@in_floats
def digamma(input: Operand) -> Scalar:
    """Take the derivative of `lgamma`."""
    given = input.to(FLOAT64)  # large terms cancel
    x = where(given < 0, 1 - given, given)
    is_small = x < _ASYMPTOTIC
    z = where(is_small, x + _ASYMPTOTIC, x)
    terms = [0.0, *(b / (2 * k + 2) for k, b in enumerate(_BERNOULLI))]
    y = log(z) - 0.5 / z - polynomial((1 / z) ** 2, terms)
    y -= where(is_small, sum(1 / (x + k) for k in range(1, _ASYMPTOTIC)) + 1 / x, 0)
    angle = math.pi * (given - round(given))
    # The poles' slopes are PyTorch's, which leaves whole turns in the angle, and so finds finite ones.
    cotangent = with_gradient_of(1 / tan(angle), (1 / tan(math.pi * input)).to(FLOAT64))
    return where(given < 0, y - math.pi * cotangent + where(angle == 0, math.nan, 0), y)


def _positive_zeta(s: int, q: Scalar) -> Scalar:
    """The sum of `(q + k) ** -s` from k = 0: some terms, and Euler and Maclaurin's formula for the rest."""
    z = q + _ASYMPTOTIC
    terms = [b * math.comb(s + 2 * k, s - 1) / (2 * k + 2) for k, b in enumerate(_BERNOULLI)]
    rest = z / (s - 1) + 0.5 + polynomial((1 / z) ** 2, terms) / z
    return sum(((q + k) ** -s for k in range(_ASYMPTOTIC)), rest * z**-s)


def _zeta(s: int, q: Scalar) -> Scalar:
    fraction = q - floor(q)
    # The terms with a negative base are those of one series, less those of another.
    negative = _positive_zeta(s, 1 - fraction) - _positive_zeta(s, 1 - q)
    y = _positive_zeta(s, where(q > 0, q, fraction))
    y += where(q > 0, 0, -negative if s % 2 else negative)
    return where((q <= 0) & (q == floor(q)), math.inf, y)


def _trigamma(given: Scalar) -> Scalar:
    x = given.to(FLOAT64)
    y = where(isinf(x), 0, _positive_zeta(2, where(x < 0.5, 1 - x, x)))
    # As in `digamma`, the angle keeps its whole turns.
    return where(x < 0.5, (math.pi / sin(math.pi * given)).to(FLOAT64) ** 2 - y, y)


@elementwise
def polygamma(input: Operand, n: int) -> Scalar:
    """Take the derivative of order `n` of `digamma`."""
    if not 0 <= n <= _HIGHEST_ORDER:
        raise ArgumentError(f"the order of polygamma must be from 0 to {_HIGHEST_ORDER}, not {n}")
    if n < 2:
        return in_floats(_trigamma)(as_scalar(input)) if n else digamma(as_scalar(input))
    factor = (-1) ** (n + 1) * float(math.factorial(n))
    return in_floats(lambda x: factor * _zeta(n + 1, x.to(FLOAT64)))(input)
