"""Further elementwise arithmetic and tests, made of that in `pointwise`."""

from __future__ import annotations

import math

from ..dsl.ir.dtypes import FLOAT64, INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.notation import TensorLike
from .formulas import in_floats, magnitude, with_gradient_of, with_sign_of
from .limits import finfo
from .pointwise import clamp, div, elementwise, eq, isfinite, isnan, pow, trunc, where
from .signatures import Operand


@elementwise
def clamp_min(input: Operand, min: Operand) -> Scalar:
    """Raise each element to at least `min`."""
    return clamp(as_scalar(input), min)


@elementwise
def clamp_max(input: Operand, max: Operand) -> Scalar:
    """Lower each element to at most `max`."""
    return clamp(as_scalar(input), None, max)


@elementwise
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Scalar:
    """Compute `input + value * tensor1 * tensor2`."""
    product = as_scalar(tensor1) * tensor2
    is_whole = not (input + product).dtype.is_floating_point
    return input + product * (as_scalar(value).to(product.dtype) if is_whole else value)


@elementwise
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Scalar:
    """Compute `input + value * tensor1 / tensor2`."""
    return input + value * as_scalar(tensor1) / tensor2


@elementwise
def true_divide(input: Operand, other: Operand) -> Scalar:
    """Divide `input` by `other`, with no rounding."""
    return div(as_scalar(input), other)


@elementwise
def float_power(input: Operand, exponent: Operand) -> Scalar:
    """Raise `input` to a power, in float64."""
    return pow(as_scalar(input).to(FLOAT64), as_scalar(exponent).to(FLOAT64))


@elementwise
def fmod(input: Operand, other: Operand) -> Scalar:
    """Compute the remainder that has the sign of `input`, as C does."""
    a, b = as_scalar(input), as_scalar(other)
    if (a * b).dtype.is_floating_point:
        # PyTorch's gradient has the rounded quotient, which may be one more than the true one.
        exact = with_sign_of(a, magnitude(a) % magnitude(b))
        return with_gradient_of(exact, a - trunc(a / b) * b)
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@elementwise
def frac(input: Operand) -> Scalar:
    """Take the part of each element that follows the point, with its sign."""
    x = as_scalar(input)
    return x - trunc(x)


@elementwise
def fmax(input: Operand, other: Operand) -> Scalar:
    """Take the larger of each pair of elements, or the one that is not NaN."""
    a, b = as_scalar(input), as_scalar(other)
    return where((a >= b) | isnan(b), a, b)


@elementwise
def fmin(input: Operand, other: Operand) -> Scalar:
    """Take the smaller of each pair of elements, or the one that is not NaN."""
    a, b = as_scalar(input), as_scalar(other)
    return where((a <= b) | isnan(b), a, b)


@elementwise
def signbit(input: Operand) -> Scalar:
    """Test whether each element's sign is minus, as that of -0.0 is."""
    x = as_scalar(input)
    if not x.dtype.is_floating_point:
        return x < 0
    return x.to(x.dtype.working).view(INT64 if x.dtype is FLOAT64 else INT32) < 0


@elementwise
@in_floats
def copysign(input: Operand, other: Operand) -> Scalar:
    """Give each element of `input` the sign of `other`."""
    return where(signbit(other), -abs(input), abs(input))


@elementwise
def heaviside(input: Operand, values: Operand) -> Scalar:
    """Give 1 for a positive element, `values` for zero, and otherwise 0."""
    x = as_scalar(input)
    return where(x == 0, values, (x > 0).to(x.dtype))


@elementwise
def nan_to_num(
    input: Operand, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Scalar:
    """Replace NaN and the infinities, the latter by default with the dtype's extremes."""
    x = as_scalar(input)
    if not x.dtype.is_floating_point:
        return x
    most = finfo(x.dtype).max
    y = where(x == math.inf, most if posinf is None else posinf, x)
    y = where(x == -math.inf, -most if neginf is None else neginf, y)
    return where(isnan(x), 0.0 if nan is None else nan, y)


@elementwise
def isposinf(input: Operand) -> Scalar:
    """Test whether each element is plus infinity."""
    return as_scalar(input) == math.inf


@elementwise
def isneginf(input: Operand) -> Scalar:
    """Test whether each element is minus infinity."""
    return as_scalar(input) == -math.inf


@elementwise
def isclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Scalar:
    """Test whether `abs(input - other) <= atol + rtol * abs(other)`, or the two are equal."""
    a, b = as_scalar(input), as_scalar(other)
    gap = abs(a * 1.0 - b * 1.0)
    is_close = (a == b) | (isfinite(gap) & (gap <= atol + rtol * abs(b * 1.0)))
    return is_close | (isnan(a) & isnan(b)) if equal_nan else is_close


def allclose(
    input: TensorLike,
    other: TensorLike,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """Tell whether `isclose` holds everywhere. Inside `jit`, write `isclose(...).all()`."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: TensorLike, other: TensorLike) -> bool:
    """Tell whether two tensors have the same shape and elements. Inside `jit`, write `eq(...).all()`."""
    return tuple(input.shape) == tuple(other.shape) and bool(eq(input, other).all())
