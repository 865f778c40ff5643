"""ATen's special functions, and those that take floats apart."""

from __future__ import annotations

import math
from typing import Any

from .. import ops
from ..dsl.ir.dtypes import FLOAT64, INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..ops.formulas import in_floats
from ..ops.pointwise import elementwise, where
from ..ops.signatures import Operand
from ..ops.special import log_ndtr, polygamma
from .table import Table

OPERATORS = Table(
    polygamma=lambda n, x: polygamma(x, n),
    special_erfcx=ops.erfcx,
    special_log_ndtr=log_ndtr,
    special_ndtri=ops.ndtri,
)
UNDERIVED = {"angle", "frexp", "polygamma", "special_log_ndtr"}


@OPERATORS.implements("angle")
@elementwise
@in_floats
def _angle(x: Operand) -> Scalar:
    return where(ops.isnan(x), x, where(x < 0, math.pi, 0.0))


def _shifted(x: Scalar, exponent: Scalar) -> Scalar:
    """`x * 2**exponent`, exactly. The power can be out of range where the product is not."""
    exponent = ops.clamp(exponent.to(INT64), -3000, 3000)
    third, result = exponent // 3, x.to(FLOAT64)
    for part in (third, third, exponent - 2 * third):
        result = result * (part + 1023 << 52).view(FLOAT64)
    return result.to(x.dtype)


@OPERATORS.implements("ldexp")
def _ldexp(x: Any, exponent: Any) -> Any:
    if x.dtype.is_floating_point and exponent.dtype.is_integer:
        return elementwise(_shifted)(x, exponent)
    return x * ops.pow(2.0, exponent)


@elementwise
def _exponent(x: Operand) -> Scalar:
    wide = as_scalar(x).to(FLOAT64)
    lift = where(abs(wide) < 2.0**-1022, 64, 0)  # a subnormal number's bits do not tell
    biased = _shifted(wide, lift).view(INT64) >> 52 & 0x7FF
    return where((wide == 0) | ~ops.isfinite(wide), 0, biased - 1022 - lift).to(INT32)


@OPERATORS.implements("frexp")
def _frexp(x: Any) -> Any:
    exponent = _exponent(x)
    return _ldexp(x, -exponent), exponent
