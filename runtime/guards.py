"""What a trace assumed about Python state. It is reused for as long as that still holds."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any

_ABSENT = object()
_versions = itertools.count()


def same(a: object, b: object) -> bool:
    """Whether rebinding a name from `a` to `b` changes nothing."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if getattr(a, "is_traced", False) and getattr(b, "is_traced", False):
        return True  # left behind by earlier traces, and of no use to any
    return isinstance(a, int | float | str) and repr(a) == repr(b)


def is_built_in(f: object) -> bool:
    return str(getattr(f, "__globals__", {}).get("__name__")).startswith("eingrad.")


def positional_names(f: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(f), "__code__", None)
    return code.co_varnames[inspect.ismethod(f) : code.co_argcount] if code else ()


class Guards:
    def __init__(self) -> None:
        self._functions: dict[Any, None] = {}
        self._objects: dict[int, _Snapshot] = {}
        self._variables: list[tuple[Callable[[], object], object]] = []

    def watch_function(self, f: Any) -> None:
        """Depend on the closure variables and the globals that `f` names."""
        while isinstance(f, functools.partial):
            f = f.func
        f = getattr(f, "__func__", f)
        if inspect.isfunction(f) and not is_built_in(f):
            self._functions[f] = None

    def watch_object(self, watched: Watched) -> None:
        if id(watched) not in self._objects:
            self._objects[id(watched)] = _Snapshot(watched)

    def expect(self, read: Callable[[], object], value: object) -> None:
        self._variables.append((read, value))

    def seal(self) -> None:
        """Variables are recorded as the trace left them, so that one which counts traces is harmless."""
        getters = [getter for f in self._functions for getter in _variable_getters(f)]
        self._variables += [(getter, getter()) for getter in getters]
        self._functions.clear()

    def hold(self) -> bool:
        for getter, expected in self._variables:
            found = getter()
            if found is not expected and not same(found, expected):
                return False
        return all(snapshot.holds() for snapshot in self._objects.values())


def _variable_getters(f: Any) -> Iterator[Callable[[], object]]:
    for name in _names(f.__code__):
        if name in f.__globals__:
            yield functools.partial(f.__globals__.get, name, _ABSENT)
    for cell in f.__closure__ or ():
        yield functools.partial(_contents, cell)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    """The globals that the code, or a lambda inside it, loads."""
    own = (i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    nested = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return functools.reduce(operator.or_, nested, frozenset(own))


active_guards: ContextVar[Guards | None] = ContextVar("guards", default=None)


def assume(read: Callable[[], Any]) -> Any:
    """`read()`. In a trace, its value selects the trace from now on."""
    value = read()
    if (guards := active_guards.get()) is not None:
        guards.expect(read, value)
    return value


class Watched:
    """An object whose attributes select the trace: set one, and `jit` functions that used it follow."""

    __slots__ = ("__dict__", "__weakref__", "_version")

    def __getattribute__(self, name: str) -> Any:
        if (guards := active_guards.get()) is not None:
            guards.watch_object(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _changing(self)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        _changing(self)
        object.__delattr__(self, name)


def _changing(watched: Watched) -> None:
    if (guards := active_guards.get()) is not None:
        guards.watch_object(watched)
    object.__setattr__(watched, "_version", next(_versions))


class _Snapshot:
    """An object's attributes when the trace first touched it."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._live = object.__getattribute__(watched, "__dict__")
        self._attributes = dict(self._live)
        self._version = self._current_version()

    def _current_version(self) -> object:
        try:
            return object.__getattribute__(self._watched, "_version")
        except AttributeError:
            return None

    def holds(self) -> bool:
        version, live, expected = self._current_version(), self._live, self._attributes
        if version != self._version:
            if live.keys() != expected.keys() or not all(
                same(live[k], v) for k, v in expected.items()
            ):
                return False
            self._version = version
        return True
