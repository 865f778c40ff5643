"""A function's paths, with the keys and the callees in them looked up where that can be done."""

from __future__ import annotations

import builtins
import inspect
import types
from collections.abc import Collection, Mapping
from typing import Any

from . import slots
from .authors import Author, author_of
from .objects import classes_of, is_ours
from .paths import ANY, FIELDS, USE, Action, Path, Reach, Scope, Span, Step, Variable, paths_of
from .slots import ABSENT, Slot

# Their functions call or go through what they are given, and read no attribute of it by name.
_INCURIOUS = {"builtins", "contextlib", "functools", "_functools", "itertools", "logging", "math"}
_SHOWING = (repr, str, format)


class Code:
    """A function, with the values of those of its parameters that are known.

    Names that are `unsteady` may be written as it runs, so what they hold now says nothing.
    """

    def __init__(
        self,
        f: types.FunctionType,
        parameters: Mapping[str, Any],
        skipped: Collection[types.CodeType],
        unsteady: Collection[object],
    ) -> None:
        self.f, self.author = f, author_of(f)
        self.paths = paths_of(f.__code__, skipped)
        self.relied_on: set[object] = set()  # the names whose values were looked up
        self._cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        assigned = {variable for variable, path in self.paths if path[0].action is Action.STORE}
        self.parameters = {
            name: x for name, x in parameters.items() if Variable(Scope.LOCAL, name) not in assigned
        }
        self._unsteady = unsteady

    def place_of(self, variable: Variable) -> tuple[Any, Slot] | None:
        """The holder and the slot of a variable that outlives the call."""
        if variable.scope is Scope.CLOSURE and variable.name in self._cells:
            return self._cells[variable.name], Slot(slots.CELL)
        if variable.scope is Scope.GLOBAL and self.author is Author.USER:
            return self.f.__globals__, Slot(slots.ITEM, variable.name)
        return None

    def _look_up(self, reach: Reach) -> Any:
        """Its value now, as far as that takes no code to be run. A method comes bound."""
        scope, name = reach.variable
        if scope is Scope.CONSTANT:
            value = name[0]
        elif name in self._unsteady:
            return ABSENT
        elif place := self.place_of(reach.variable):
            value = place[1].read(place[0])
            value = vars(builtins).get(name, ABSENT) if value is ABSENT else value
        else:
            value = self.parameters.get(name, ABSENT) if scope is Scope.LOCAL else ABSENT
        for action, key in reach.path:
            if value is ABSENT or action is not Action.ATTRIBUTE or key in self._unsteady:
                return ABSENT
            value = _attribute_of(value, key) if isinstance(key, str) else ABSENT
        if scope in (Scope.GLOBAL, Scope.CLOSURE):
            self.relied_on.add(name)
        self.relied_on.update(key for _, key in reach.path)
        return value

    def resolved(self, path: Path) -> Path:
        *steps, end = path
        for position, (action, key) in enumerate(steps):
            if isinstance(key, Reach):
                value = self._look_up(key)
                is_key = value is not ABSENT and (slots.is_atom(value) or type(value) is Span)
                steps[position] = Step(action, value if is_key and _is_hashable(value) else ANY)
        if end.action is Action.PASS:
            return *steps, *self._use_of_argument(*end.key)
        if end.action is Action.IS and end.key:
            right = self._look_up(end.key)
            end = Step(Action.IS, right is ABSENT or hasattr(type(right), "__dlpack__"))
        return *steps, end

    def _use_of_argument(self, callee: Reach, place: int | str) -> Path:
        """As the callee's parameter, if that is a function of the user's."""
        f, skipped = self._look_up(callee), 0
        if type(f) is types.MethodType:
            f, skipped = f.__func__, 1
        if is_ours(f) and callable(f):
            f = getattr(f, "__wrapped__", f) if getattr(f, "_gradient", None) is None else f
        if type(f) is types.FunctionType and author_of(f) is Author.USER:
            code = f.__code__
            positional = code.co_varnames[skipped : code.co_argcount]
            named = code.co_varnames[skipped : code.co_argcount + code.co_kwonlyargcount]
            name = dict(enumerate(positional)).get(place, place)  # type: ignore[arg-type]
            return (Step(Action.PASS, (f, name)),) if name in named else USE
        if f is isinstance or f is callable:
            return (Step(Action.IS),)
        return FIELDS if _may_read_any_attribute(f) else USE


def _is_hashable(key: object) -> bool:
    return not isinstance(key, slice)


def _attribute_of(x: Any, name: str) -> Any:
    found = inspect.getattr_static(x, name, ABSENT)
    is_own = not any(vars(owner).get(name) is found for owner in classes_of(x))
    if is_own or isinstance(x, type):
        return ABSENT if isinstance(found, classmethod | staticmethod) else found
    # Under `super()` it may be any of the definitions.
    if sum(name in vars(owner) for owner in classes_of(x) if author_of(owner) is Author.USER) > 1:
        return ABSENT
    if type(found) in (types.FunctionType, types.MethodDescriptorType):
        return types.MethodType(found, x)
    return ABSENT if hasattr(type(found), "__get__") else found


def _may_read_any_attribute(f: Any) -> bool:
    """As `dataclasses.asdict`, `copy.copy`, `str.format` and an `attrgetter` do."""
    if any(f is showing for showing in _SHOWING) or f is str.format:
        return True
    if f is ABSENT or not callable(f):
        return False
    named = f if isinstance(f, type | types.FunctionType | types.BuiltinFunctionType) else type(f)
    module = str(named.__module__).partition(".")[0]
    return module not in (*_INCURIOUS, "None") and author_of(named) is Author.OTHER
