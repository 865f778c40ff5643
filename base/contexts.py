"""Settings that hold for a block of code, in one thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Setting = TypeVar("Setting")


@contextmanager
def set_to(variable: ContextVar[Setting], value: Setting) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
