"""Refuses a trace that takes a value which the next call would not get again.

Such are Python's, NumPy's and PyTorch's random numbers, an iterator's items, the time, and a file.
"""

from __future__ import annotations

import ctypes
import io
import operator
import pickle
import queue
import random
import sys
import threading
import types
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from ...base.errors import TraceError
from ...base.origin import Origin
from .authors import Author, author_of, author_of_module
from .paths import Action
from .walk import Walk

_CLOCKS = {"time", "perf_counter", "monotonic", "process_time"}
# Functions in C, by their qualified names.
_OUTSIDE = {
    **dict.fromkeys(
        (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "datetime.now", "datetime.today"),
        "the time",
    ),
    **dict.fromkeys(("urandom", "getrandom"), "random numbers from the system"),
    **dict.fromkeys(
        ("open", "stat", "input", "TextIOWrapper.readline", "TextIOWrapper.read"), "a file"
    ),
}
# Watching every call is slow, so that is only done for code that has one of these names.
_HINTS = {
    *(name.rpartition(".")[2] for name in _OUTSIDE),
    *("default_rng", "RandomState", "SystemRandom", "SeedSequence", "Generator"),
    *("secrets", "uuid4"),
    *("load", "loadtxt", "fromfile", "read_text", "read_bytes", "exists", "is_file", "isfile"),
}
_BYSTANDERS = (
    "logging",
    "warnings",
    "importlib",
    "_frozen",
    "linecache",
    "traceback",
    "tqdm",
    "rich",
)
_DRAWS = ("rand", "sample", "normal", "multinomial", "bernoulli")
_CURE = "a compiled call would reuse what the trace got; pass it as an argument"


def generator_state(x: Any) -> Hashable:
    """Return the state of one of Python's or NumPy's generators of random numbers, or else None."""
    kind = type(x)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return random.Random.getstate(x)
    is_numpys = issubclass(
        kind, np.random.RandomState | np.random.Generator | np.random.BitGenerator
    )
    return pickle.dumps(x) if is_numpys else None


def _state_of(x: Any) -> Any:
    """Return the state of any generator of random numbers, or as much as shows of an iterator's."""
    kind, torch = type(x), sys.modules.get("torch")
    if kind is getattr(torch, "Generator", None):
        # As plain memory, since `.numpy()` is refused while torch.compile works on fake tensors.
        state = x.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    if kind is types.GeneratorType:
        return x.gi_frame and x.gi_frame.f_lasti
    if kind is queue.SimpleQueue:
        return x.qsize()
    return operator.length_hint(x) if _is_opaque_iterator(x) else generator_state(x)


def _shared_generators(walk: Walk) -> Iterator[object]:
    """The libraries' own. Beside other threads, only one that the code names is the trace's affair."""
    is_alone = threading.active_count() == 1
    if is_alone:
        yield from (random.random.__self__, np.random.get_bit_generator())  # type: ignore[attr-defined]
    torch = sys.modules.get("torch")
    if hasattr(torch, "default_generator") and (
        is_alone
        or any(part in name for name in walk.names for part in _DRAWS)
        or id(torch) in walk.nodes
    ):
        yield torch.default_generator  # type: ignore[union-attr]


class Sources:
    def __init__(self, f: object) -> None:
        code = getattr(f, "__code__", None)
        self._origin = Origin(code.co_filename, code.co_firstlineno) if code else None
        self._generators: dict[int, tuple[object, object]] = {}
        self._seen = 0
        self._is_profiling = False
        self._taken: TraceError | None = None

    def look_at(self, walk: Walk) -> None:
        """Call this whenever the walk has grown."""
        new = [node.value for node in walk.found[self._seen :]]
        self._seen = len(walk.found)
        for x in (*new, *_shared_generators(walk)):
            if id(x) not in self._generators and (state := _state_of(x)) is not None:
                self._generators[id(x)] = x, state
        is_hinted = not _HINTS.isdisjoint(walk.names) or any(
            type(x) is type(len) and x.__qualname__ in _OUTSIDE for x in new
        )
        if is_hinted and sys.getprofile() is None:
            self._is_profiling = True
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, f: Any) -> None:
        what = event == "c_call" and _OUTSIDE.get(getattr(f, "__qualname__", ""))
        if what and not self._taken and (caller := _users_frame(frame)):
            self._taken = TraceError(
                f"this function uses {what}, and {_CURE}, or do that outside the function",
                Origin(caller.f_code.co_filename, caller.f_lineno),
            )

    def stop(self) -> None:
        if self._is_profiling:
            sys.setprofile(None)
            self._is_profiling = False

    def taken(self, walk: Walk) -> TraceError | None:
        """The error for the first such value, if there was one."""
        iterators = [node for node in walk.found if _is_opaque_iterator(node.value)]
        moved = [x for x, state in self._generators.values() if _state_of(x) != state]
        moved += (n.value for n in iterators if n.is_named or Action.NEXT in walk.endings)
        for x in moved:
            if _is_opaque_iterator(x) or type(x) is queue.SimpleQueue:
                return TraceError(
                    f"this function uses the items of a {type(x).__name__} that was made outside it, "
                    f"and {_CURE}",
                    walk.line_of("next") or self._origin,
                )
            return TraceError(
                f"this function draws random numbers from {type(x).__module__.partition('.')[0]}, "
                f"and {_CURE}, or draw with eg.rand, eg.randn or eg.randint",
                walk.line_of("random", "rand", "rng", "gen") or self._origin,
            )
        return self._taken


def _is_opaque_iterator(x: object) -> bool:
    """The user's own iterators are followed like any other object."""
    kind = type(x)
    is_stream = issubclass(kind, io.IOBase) or hasattr(kind, "write")
    return hasattr(kind, "__next__") and not is_stream and author_of(kind) is Author.OTHER


def _users_frame(frame: FrameType | None) -> FrameType | None:
    """The frame on whose behalf this one works, if that is the user's."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_BYSTANDERS):
            return None
        if (author := author_of_module(module)) is not Author.OTHER:
            return frame if author is Author.USER else None
        frame = frame.f_back
    return None
