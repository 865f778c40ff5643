"""`eg.print`, which prints at each call of a compiled program."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..base.errors import TraceError
from ..dsl import capture
from ..dsl.scalar import Scalar
from .state.slots import Kind, Slot
from .tensor import Tensor, tensor_of, value_of
from .trace import current_trace
from .trees import leaves_of, map_leaves


class Line(NamedTuple):
    values: tuple[Any, ...]
    sep: str | None
    end: str | None
    flush: bool


class Loop(NamedTuple):
    """What the steps of a scan print. Its tensors have one more axis, which comes first."""

    items: list[Line | Loop]
    length: int
    reverse: bool


def print(*values: Any, sep: str | None = " ", end: str | None = "\n", flush: bool = False) -> None:
    """Print as Python does. Inside `jit`, do so at each call, once the program has run.

    Tensors, floats and sizes then show what they were in that call, also in lists and dicts.

    >>> @eg.jit
    ... def double(x):
    ...     eg.print("largest:", x.max())
    ...     return x * 2
    >>> results = [double(eg.arange(3) + k) for k in (0, 5)]
    largest: tensor(2, dtype=int64)
    largest: tensor(7, dtype=int64)
    """
    if (trace := current_trace()) is None:
        builtins.print(*values, sep=sep, end=end, flush=flush)
    elif capture.current() or any(isinstance(x, Scalar) for x in leaves_of(values)):
        raise TraceError("eg.print takes whole tensors, and cannot be used in index notation")
    else:
        kept = with_tensors(lambda x: tensor_of(value_of(x)), values)  # they may yet be assigned to
        trace.printed.append(Line(kept, sep, end, flush))


def with_tensors(f: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda x: f(x) if isinstance(x, Tensor) else x, tree)


def emit(items: Sequence[Line | Loop], steps: tuple[int, ...] = ()) -> None:
    for item in items:
        if isinstance(item, Line):
            values = with_tensors(lambda x: x._index(steps), item.values)
            builtins.print(*values, sep=item.sep, end=item.end, flush=item.flush)
        else:
            for step in range(item.length)[:: -1 if item.reverse else 1]:
                emit(item.items, (*steps, step))


PRINTING = Slot(Kind(lambda *_: None, lambda _, __, items: emit(items)))
