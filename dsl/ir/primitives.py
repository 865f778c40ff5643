"""The scalar operations of the language: what each computes, and roughly what it costs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .dtypes import BOOL, DType
from .operations import Op, Reducer

Array = np.ndarray[Any, np.dtype[Any]]


def _divisor(b: Array) -> Array:
    """An integer zero divisor is reported by a check; the division itself must not trap."""
    return np.where(b == 0, 1, b).astype(b.dtype) if b.dtype.kind in "iu" else b


def _logical_shift_right(a: Array, b: Array) -> Array:
    unsigned = np.dtype(f"uint{8 * a.dtype.itemsize}")
    return np.asarray(a.astype(unsigned) >> b.astype(unsigned))


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _power(a: Array, b: Array) -> Array:
    return np.asarray(np.power(a, b))


MEANING: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FMA: lambda a, b, c: a.astype(np.float64) * b + c,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.FLOORDIV: lambda a, b: np.floor_divide(a, _divisor(b)),
    Op.MOD: lambda a, b: np.mod(a, _divisor(b)),
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.POW: _power,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.SQRT: np.sqrt,
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.TANH: np.tanh,
    Op.SIGMOID: _sigmoid,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.ATAN2: np.arctan2,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.TRUNC: np.trunc,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NONNEGATIVE: lambda x: x >= 0,
    Op.ZERO: lambda x: x == 0,
    Op.AND: lambda *terms: reduce(np.logical_and, terms),
    Op.OR: lambda *terms: reduce(np.logical_or, terms),
    Op.NOT: np.logical_not,
    Op.BITAND: np.bitwise_and,
    Op.BITOR: np.bitwise_or,
    Op.BITXOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LSHR: _logical_shift_right,
    Op.SELECT: np.where,
    Op.DETACH: lambda x: x,
}

COMBINES = {Reducer.SUM: Op.ADD, Reducer.PROD: Op.MUL, Reducer.MAX: Op.MAX, Reducer.MIN: Op.MIN}

PREDICATES = frozenset({Op.LT, Op.LE, Op.EQ, Op.NONNEGATIVE, Op.ZERO, Op.AND, Op.OR, Op.NOT})

# In vector instructions; what is not listed costs one.
COST = {
    **dict.fromkeys((Op.CONST, Op.VAR, Op.READ, Op.LOAD, Op.DETACH), 0),
    **dict.fromkeys((Op.DIV, Op.SQRT), 6),
    **dict.fromkeys((Op.RSQRT, Op.EXP, Op.LOG), 14),
    **dict.fromkeys((Op.EXPM1, Op.LOG1P, Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS), 24),
    **dict.fromkeys((Op.POW, Op.ATAN2), 100),
}


def cast(x: Array, dtype: DType) -> Array:
    """Convert between types. A float saturates on its way to int64, and NaN becomes 0."""
    if dtype.is_integer and x.dtype.kind not in "iub":
        x = np.clip(np.nan_to_num(x.astype(np.float64)), -(2.0**63), 2.0**63 - 1024)
        x = np.asarray(x).astype(np.int64)
    return np.asarray(x != 0) if dtype is BOOL else x.astype(dtype.numpy)


def evaluate(op: Op, args: list[Array], dtype: DType) -> Array:
    """Apply the primitive `op` to arrays."""
    with np.errstate(all="ignore"):
        if op is Op.CAST:
            return cast(args[0], dtype)
        if op is Op.BITCAST:
            return args[0].view(dtype.numpy)
        return np.asarray(MEANING[op](*args)).astype(dtype.numpy, copy=False)
