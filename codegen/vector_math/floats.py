"""Pieces that work on the bits of either kind of float."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...dsl.ir.algebra import apply, bitcast, const, select
from ...dsl.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from ...dsl.ir.expr import Expr, make
from ...dsl.ir.operations import Op

add, sub, mul, div, fma, less, equal, size_of = (
    partial(apply, op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.LT, Op.EQ, Op.ABS)
)


def fraction_bits(dtype: DType) -> int:
    return int(np.finfo(dtype.numpy).nmant)


def exponent_bias(dtype: DType) -> int:
    return int(np.finfo(dtype.numpy).maxexp) - 1


def rounder(dtype: DType) -> float:
    """Adding it leaves the nearest integer in the low bits."""
    return 1.5 * 2.0 ** fraction_bits(dtype)


def bits_of(x: Expr) -> Expr:
    return bitcast(x, INT32 if x.dtype is FLOAT32 else INT64)


def choose(condition: Expr, a: Expr | float, b: Expr | float, dtype: DType) -> Expr:
    return select(condition, *(x if isinstance(x, Expr) else const(x, dtype) for x in (a, b)))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def at_most(x: Expr, limit: float) -> Expr:
    """NaN passes through."""
    return choose(less(limit, x), limit, x, x.dtype)


def within(x: Expr, least: float, most: float) -> Expr:
    x = at_most(x, most)
    return choose(less(x, least), least, x, x.dtype)


def has_sign(x: Expr) -> Expr:
    """True also of minus zero."""
    return less(with_sign_of(const(1, x.dtype), x), 0)


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    sign = apply(Op.BITAND, bits_of(x), bits_of(const(-0.0, x.dtype)))
    return bitcast(apply(Op.BITOR, bits_of(magnitude), sign), x.dtype)


def power_of_two(biased: Expr, dtype: DType) -> Expr:
    return bitcast(apply(Op.SHL, biased, fraction_bits(dtype)), dtype)


def unless_rare(is_rare: Expr, name: str, args: tuple[Expr, ...], usual: Expr) -> Expr:
    """Leave the rare arguments to libm, which a vector without any does not call."""
    exact = select(is_rare, make(Op.LIBM, args, usual.dtype, name), usual)
    return make(Op.BRANCH, (make(Op.ANY, (is_rare,), BOOL), exact, usual), usual.dtype)
