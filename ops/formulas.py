"""What the formulas of real functions share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..dsl.scalar import Scalar, as_scalar
from .pointwise import detach, isfinite, where
from .signatures import Operand, Params


def in_floats(f: Callable[Params, Scalar]) -> Callable[Params, Scalar]:
    """Give `f` its operands as elements of one type, float32 or float64, and round its result once."""

    @functools.wraps(f)
    def function(*args: Any, **kwargs: Any) -> Scalar:
        given = [as_scalar(x) for x in (*args, *kwargs.values()) if x is not None]
        common = functools.reduce(operator.mul, given) / 1
        dtype = common.dtype

        def widened(x: Operand) -> Scalar | None:
            return None if x is None else as_scalar(x).to(dtype.working)

        formula: Callable[..., Scalar] = f
        result = formula(*map(widened, args), **{k: widened(x) for k, x in kwargs.items()})
        return Scalar(result.to(dtype.working).expr, dtype, common.strength)

    return function


def magnitude(x: Scalar) -> Scalar:
    """Like `abs`, but with a slope of 1 at zero, for functions that are smooth there."""
    return where(x < 0, -x, x)


def with_sign_of(x: Scalar, y: Scalar) -> Scalar:
    """Extend `y`, a function of `magnitude(x)`, to an odd function."""
    return where(x < 0, -y, y)


def with_gradient_of(value: Operand, smooth: Scalar) -> Scalar:
    """Of two formulas for one function, take the value from one and every derivative from the other."""
    return where(isfinite(smooth), detach(as_scalar(value)) - (detach(smooth) - smooth), value)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """By Horner's rule. The constant term comes first."""
    total = as_scalar(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
