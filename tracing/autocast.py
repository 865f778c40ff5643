"""`autocast`: mixed precision, in which each operator says what precision it takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from ..base.contexts import set_to
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import FLOAT32, FLOAT64, DType, as_dtype
from ..runtime.registry import names_device
from .tensor import Tensor
from .trees import converted

Precision = Literal["half", "float32"]

half_type: ContextVar[DType | None] = ContextVar("half_type", default=None)


@contextmanager
def autocast(
    device_type: object = None, dtype: object = None, enabled: bool = True
) -> Iterator[None]:
    """Inside, run products in a half type, and norms and losses in float32. Weights stay as they are.

    `autocast("float16")` and PyTorch's `autocast("cuda", dtype=...)` both work, on either device.
    The default type is bfloat16.

    >>> with eg.autocast():
    ...     print((eg.ones(2, 2) @ eg.ones(2, 2)).dtype)
    bfloat16
    """
    if device_type is not None and not names_device(device_type):
        dtype = device_type
    half = DType.bfloat16 if dtype is None else as_dtype(dtype)
    if half.working is not FLOAT32:
        raise ArgumentError(f"autocast takes float16 or bfloat16, not {half}")
    with set_to(half_type, half if enabled and half is not FLOAT32 else None):
        yield


@contextmanager
def in_precision(precision: Precision | None, arguments: Any) -> Iterator[Any]:
    """Yield the arguments in the precision that an operator takes. Whatever it calls is then left alone."""
    if not (precision and (half := half_type.get())):
        yield arguments
        return

    def in_type(leaf: Any) -> Any:
        is_eligible = (
            isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype is not FLOAT64
        )
        return leaf.to(half if precision == "half" else FLOAT32) if is_eligible else leaf

    with autocast(enabled=False), converted(in_type, arguments) as arguments:
        yield arguments
