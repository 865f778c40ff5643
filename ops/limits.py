"""The ranges of the element types."""

from __future__ import annotations

import ml_dtypes

from ..base.errors import DTypeError
from ..dsl.ir.dtypes import FLOAT32, as_dtype


class finfo:
    """A float type's `bits`, `eps`, `min`, `max`, `tiny`, `smallest_normal` and `resolution`."""

    def __init__(self, type: object = FLOAT32) -> None:
        self.dtype = as_dtype(type)
        if not self.dtype.is_floating_point:
            raise DTypeError(f"finfo needs a float type, not {self.dtype}; use iinfo")
        info = ml_dtypes.finfo(self.dtype.numpy)  # type: ignore[no-untyped-call]
        self.bits, self.eps = int(info.bits), float(info.eps)
        self.min, self.max = float(info.min), float(info.max)
        self.tiny = self.smallest_normal = float(info.smallest_normal)
        self.resolution = 10.0 ** -int(info.precision)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """An integer type's `bits`, `min` and `max`."""

    def __init__(self, type: object) -> None:
        self.dtype = as_dtype(type)
        if not self.dtype.is_integer:
            raise DTypeError(f"iinfo needs an integer type, not {self.dtype}")
        self.bits = 8 * self.dtype.itemsize
        self.min, self.max = self.dtype.limits

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"
