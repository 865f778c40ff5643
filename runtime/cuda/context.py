"""One GPU's context: the calls that are made in it, and the stream that they go to."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...base.errors import DeviceError
from . import library
from .driver import STREAM, call


@dataclass(frozen=True)
class Capture:
    """Another library is recording a stream as a graph. `allocate` gives memory that the graph owns."""

    stream: int
    allocate: Callable[[int], tuple[Any, int]]


capture: ContextVar[Capture | None] = ContextVar("capture", default=None)


def current_stream() -> int:
    return recording.stream if (recording := capture.get()) else STREAM


class Context:
    """The primary one, which other libraries use too."""

    def __init__(self, handle: Any) -> None:
        self._context = call("cuDevicePrimaryCtxRetain", handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's GPU for a block, and then give other libraries their context back."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def call(self, name: str, *args: Any) -> Any:
        with self.current():
            return call(name, *args)

    def release_with(self, owner: object, *calls: tuple[Any, ...]) -> None:
        """Make these calls of the driver when `owner` is collected."""

        def release() -> None:
            with contextlib.suppress(DeviceError):  # after a fork, or a failure that was reported
                for arguments in calls:
                    self.call(*arguments)

        weakref.finalize(owner, release).atexit = False

    @cached_property
    def library_handle(self) -> Any:
        with self.current():
            return library.new_handle()
