"""Element types, and PyTorch's rules for mixing them."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, StrEnum
from functools import cached_property, reduce
from typing import Any

import ml_dtypes
import numpy as np

from ...base.errors import DTypeError


class DType(StrEnum):
    """An element type. It equals its name, so either can be given wherever one is asked for.

    >>> eg.zeros(2, dtype="int32").dtype == eg.int32 == "int32"
    True
    """

    bool = "bool"
    uint8 = "uint8"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"

    def __repr__(self) -> str:
        return self.value

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self is DType.bfloat16 else self.value)

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_floating_point(self) -> builtin_bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> builtin_bool:
        return "int" in self.value

    @cached_property
    def working(self) -> DType:
        """The type that arithmetic runs in: half types only exist in memory."""
        return DType.float32 if self.is_floating_point and self.itemsize == 2 else self

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or bool."""
        if not self.is_integer:
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)


builtin_bool = bool
BOOL, INT32, INT64 = DType.bool, DType.int32, DType.int64
FLOAT32, FLOAT64 = DType.float32, DType.float64
_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
_BY_PYTHON = {bool: BOOL, int: INT64, float: FLOAT32}


def as_dtype(spec: object) -> DType:
    """A dtype from its name, or from a Python, NumPy or PyTorch type."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, np.dtype) and spec in _BY_NUMPY:
        return _BY_NUMPY[spec]
    if isinstance(spec, type) and spec in _BY_PYTHON:
        return _BY_PYTHON[spec]
    name = spec.__name__ if isinstance(spec, type) else str(spec).removeprefix("torch.")
    if name not in DType.__members__:
        raise DTypeError(f"{name} is not a supported dtype; use one of {', '.join(DType)}")
    return DType(name)


class Strength(IntEnum):
    """How much say an operand has in the type of a result."""

    NUMBER = 0  # a Python number, or an index
    ZERO_DIM = 1
    TENSOR = 2


def _category(dtype: DType) -> int:
    return 2 if dtype.is_floating_point else int(dtype.is_integer)


def promote(a: DType, b: DType) -> DType:
    """The common type of two operands of equal strength."""
    if a is b:
        return a
    if _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.itemsize == b.itemsize:
        return FLOAT32 if a.is_floating_point else DType.int16
    return max(a, b, key=lambda dtype: dtype.itemsize)


def result_type(operands: Iterable[tuple[DType, Strength]]) -> tuple[DType, Strength]:
    """The common type of operands: weaker ones count only if they are of a higher category."""
    operands = list(operands)
    category = max(_category(dtype) for dtype, _ in operands)
    deciding = [(d, s) for d, s in operands if _category(d) == category]
    strength = max(s for _, s in deciding)
    dtype = reduce(promote, (d for d, s in deciding if s == strength))
    strongest = max(s for _, s in operands)
    if strength is Strength.NUMBER and strongest > strength and dtype.is_floating_point:
        dtype = FLOAT32
    return dtype, strongest
