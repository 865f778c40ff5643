"""Where a stage or a mistake comes from: the user's line and the operator around it."""

from __future__ import annotations

import linecache
import sys
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from traceback import walk_tb
from types import FrameType

from .contexts import set_to

_PLUMBING = ("eingrad", "contextlib", "functools")


@dataclass(frozen=True)
class Origin:
    """A line of the user's, and the operator that it called. It serves only messages and reports."""

    file: str = ""
    line: int = 0
    operator: str = ""
    backward: bool = False
    has_source: bool = True  # if not, a file of that name here may be any other

    @property
    def label(self) -> str:
        """The operator's name; a prime marks its derivative."""
        return (self.operator or "compute") + ("'" if self.backward else "")

    def quote(self) -> str:
        """The user's line, laid out as in a traceback."""
        if not self.file:
            return ""
        operator = f", in operator {self.operator}" if self.operator else ""
        source = linecache.getline(self.file, self.line).strip() if self.has_source else ""
        return f'\n  File "{self.file}", line {self.line}{operator}' + (
            source and f"\n    {source}"
        )


_operator: ContextVar[tuple[str, bool]] = ContextVar("operator", default=("", False))


def _is_plumbing(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def raised_at(error: BaseException) -> Origin:
    """The innermost line of an error's traceback that is not ours."""
    lines = [
        (f.f_code.co_filename, n) for f, n in walk_tb(error.__traceback__) if not _is_plumbing(f)
    ]
    return Origin(*lines[-1]) if lines else here()


def here() -> Origin:
    """The innermost line on the stack that is not ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_plumbing(frame):
        frame = frame.f_back
    if frame is None:
        return Origin("", 0, *_operator.get())
    return Origin(frame.f_code.co_filename, frame.f_lineno, *_operator.get())


def current_operator() -> str:
    return _operator.get()[0]


def inside_operator(name: str, backward: bool = False) -> AbstractContextManager[None]:
    """Attribute what is traced to `name`. The outermost operator wins: the user called that one."""
    outer, was_backward = _operator.get()
    return set_to(_operator, (outer or name, backward or was_backward))
