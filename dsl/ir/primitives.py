"""The scalar operations of the language: what each computes, and roughly what it costs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .dtypes import BOOL, DType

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


MEANING: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "floordiv": lambda a, b: np.floor_divide(a, _divisor(b)),
    "mod": lambda a, b: np.mod(a, _divisor(b)),
    "max": np.maximum,
    "min": np.minimum,
    "pow": _power,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "atan2": np.arctan2,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "nonnegative": lambda x: x >= 0,
    "zero": lambda x: x == 0,
    "and": lambda *terms: reduce(np.logical_and, terms),
    "or": lambda *terms: reduce(np.logical_or, terms),
    "not": np.logical_not,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lshr": _logical_shift_right,
    "select": np.where,
    "detach": lambda x: x,
}

PREDICATES = frozenset({"lt", "le", "eq", "nonnegative", "zero", "and", "or", "not"})

# In vector instructions; what is not listed costs one.
COST = {
    **dict.fromkeys(("const", "var", "read", "load", "detach"), 0),
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(("rsqrt", "exp", "log"), 14),
    **dict.fromkeys(("expm1", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"), 24),
    **dict.fromkeys(("pow", "atan2"), 100),
}


def cast(x: Array, dtype: DType) -> Array:
    """Convert between types. A float saturates on its way to int64, and NaN becomes 0."""
    if dtype.is_integer and x.dtype.kind not in "iub":
        x = np.clip(np.nan_to_num(x.astype(np.float64)), -(2.0**63), 2.0**63 - 1024)
        x = np.asarray(x).astype(np.int64)
    return np.asarray(x != 0) if dtype is BOOL else x.astype(dtype.numpy)


def evaluate(op: str, args: list[Array], dtype: DType) -> Array:
    """Apply the primitive `op` to arrays."""
    with np.errstate(all="ignore"):
        if op == "cast":
            return cast(args[0], dtype)
        if op == "bitcast":
            return args[0].view(dtype.numpy)
        return np.asarray(MEANING[op](*args)).astype(dtype.numpy, copy=False)
