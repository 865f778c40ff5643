"""The Python state that a PyTorch module's forward can write, of which an export sees none.

`jit`'s walk follows only what the user's bytecode names. This one lists all that a module holds, since
PyTorch's own code writes to it too, and says of each thing whether a copy of the module would own it.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from ..tracing.sameness import same
from ..tracing.state.authors import Author, author_of, package_of
from ..tracing.state.slots import ABSENT, CELL, INDEX
from ..tracing.state.sources import generator_state

_MOST_ITEMS = 1000  # so that a data set in a global costs nothing
_MOST_STEPS_OUTSIDE = 6
_CLOSED = ("torch", "logging", "eingrad", "threading")  # the packages whose objects are not entered


class Slot(NamedTuple):
    path: str
    holder: str  # the path of the object that it is part of
    read: Callable[[], Any]
    value: Any
    is_outside: bool  # of the module: in a global, a closure, a class or a hook

    def holds(self) -> bool:
        return same(self.read(), self.value)


def _is_users(x: object) -> bool:
    """PyTorch is never the user's code, not even where it is run from its source folder."""
    return author_of(x) is Author.USER and package_of(x) != "torch"


@lru_cache(maxsize=1024)
def _names(code: CodeType, kind: str) -> frozenset[str]:
    """The operands of its instructions of one kind, with those of the lambdas inside it."""
    found = (i.argval for i in dis.get_instructions(code) if kind in i.opname)
    nested = (n for c in code.co_consts if isinstance(c, CodeType) for n in _names(c, kind))
    return frozenset({*(name for name in found if isinstance(name, str)), *nested})


def _entries(names: Any, entries: Any, form: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    get = partial(dict.get, entries) if isinstance(entries, dict) else entries.get
    return ((form.format(name), partial(get, name, ABSENT)) for name in names)


def _parts(x: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    """What `x` holds: the end of a path to each, and a function that reads it."""
    if isinstance(x, dict | list | tuple | deque | set):
        yield " (its length)", x.__len__
        if isinstance(x, dict) and len(x) <= _MOST_ITEMS:
            yield from _entries(x, x, "[{!r}]")
        elif not isinstance(x, set) and len(x) <= _MOST_ITEMS:
            yield from ((f"[{k}]", partial(INDEX.read, x, k, ABSENT)) for k in range(len(x)))
    elif isinstance(x, np.ndarray):
        if x.size <= _MOST_ITEMS:
            yield " (its elements)", lambda: hash(x.tobytes())
    elif generator_state(x) is not None:
        yield " (its random state)", lambda: hash(generator_state(x))
    elif isinstance(x, MethodType | staticmethod | classmethod | partial | property):
        held = ("__func__", "__self__", "func", "args", "keywords", "fget")
        yield from (("", partial(getattr, x, n)) for n in held if hasattr(x, n))
    elif isinstance(x, FunctionType):
        yield from _variables(x)
    elif isinstance(x, type):
        for base in (base for base in x.__mro__ if _is_users(base)):
            names = tuple(n for n in vars(base) if n[:2] != "__" or n == "__call__")
            yield from _entries(names, vars(base), ".{}")
    elif isinstance(x, torch.nn.Module) or not (
        isinstance(x, ModuleType | torch.Tensor) or package_of(type(x)) in _CLOSED
    ):
        yield "", lambda: type(x)
        yield from _entries(tuple(getattr(x, "__dict__", ())), getattr(x, "__dict__", {}), ".{}")
        slots = inspect.getmembers(type(x), inspect.ismemberdescriptor) * _is_users(type(x))
        yield from ((f".{n}", partial(getattr, x, n, ABSENT)) for n, _ in slots)


def _variables(f: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "", lambda: getattr(f, "__wrapped__", None)
    if not _is_users(f):
        return
    yield "", lambda: f.__defaults__
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        yield f"/{name}", partial(CELL.read, cell, None, ABSENT)
    names = sorted(_names(f.__code__, ""))
    for name in sorted(_names(f.__code__, "_GLOBAL")):
        yield from _entries([name], f.__globals__, "/{}")
        if isinstance(module := f.__globals__.get(name), ModuleType) and _is_users(module):
            yield from _entries(filter(vars(module).__contains__, names), vars(module), "/{}")


def slots_of(module: Any) -> dict[str, Slot]:
    """By their paths. What the module owns comes first, so that it is never taken to be outside."""
    slots: dict[str, Slot] = {}
    seen = {id(module)}
    inside: deque[tuple[str, Any, int]] = deque([("self", module, 0)])
    outside: deque[tuple[str, Any, int]] = deque()
    while inside or outside:
        start, owner, steps = (inside or outside).popleft()
        for number, (end, read) in enumerate(_parts(owner)):
            path, value = start + (end or f"#{number}"), read()
            slots[path] = Slot(path, start, read, value, steps > 0)
            if id(value) in seen or isinstance(value, int | float | str | None):
                continue
            seen.add(id(value))
            is_code = isinstance(value, FunctionType | type) or start.endswith("_hooks")
            if not steps and not is_code:
                inside.append((path, value, 0))
            elif steps < _MOST_STEPS_OUTSIDE:
                outside.append((path, value, steps + 1))
    return slots


def names_in(slots: dict[str, Slot]) -> set[str]:
    """All that the user's functions among them mention."""
    functions = (slot.value for slot in slots.values() if isinstance(slot.value, FunctionType))
    own = (f for f in functions if _is_users(f))
    return {name for f in own for name in _names(f.__code__, "")}


def changes(before: dict[str, Slot], after: dict[str, Slot]) -> list[Slot]:
    """The slots that are new or hold something else, with what they hold now."""
    old = (slot._replace(value=slot.read()) for slot in before.values() if not slot.holds())
    new = (slot for path, slot in after.items() if path not in before)
    return [*old, *new]


def readable(path: str) -> str:
    """A slot's path as the user would write it."""
    name = re.sub(r"#\d+", "", path.rpartition("/")[2])
    return re.sub(r"\._(modules|buffers|parameters)\['(\w+)'\]", r".\2", name)
