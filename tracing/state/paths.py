"""Reads from a function's bytecode what it can reach, as paths such as `config.layers[0].scale`.

It runs the code on a stack of paths. An instruction that it does not know empties that stack, and
each path there then stands for any use of what it has reached. So a newer Python can make paths
shorter, and guards wider, but never wrong.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Scope(Enum):
    GLOBAL = auto()  # with no name, all of them
    CLOSURE = auto()
    LOCAL = auto()
    IMPORT = auto()
    CONSTANT = auto()
    UNKNOWN = auto()  # the value of some expression


class Variable(NamedTuple):
    scope: Scope
    name: Any = ""


class Action(Enum):
    # The key of these three is a `Reach`, until a walk has looked it up.
    ATTRIBUTE = auto()
    ITEM = auto()
    GET = auto()  # by the method of that name, or by `setdefault`
    # A path ends with one of these.
    USE = auto()
    CALL = auto()
    LENGTH = auto()
    NEXT = auto()
    FIELDS = auto()
    IS = auto()  # only its identity matters; if it is compared, its key is the right side
    PASS = auto()  # its key is the function's `Reach`, and a position or a keyword
    STORE = auto()  # its key is the file and the line
    BIND = auto()  # its key is a local variable


class Step(NamedTuple):
    action: Action
    key: Any = None


Path = tuple[Step, ...]


class Reach(NamedTuple):
    variable: Variable
    path: Path = ()

    def then(self, *steps: Step) -> Reach:
        return Reach(self.variable, self.path + steps)


class Span(NamedTuple):
    """A slice, in a form that can be hashed."""

    start: Any = None
    stop: Any = None
    step: Any = None


USE: Path = (Step(Action.USE),)
CALL: Path = (Step(Action.CALL),)
ANY: Any = type("Any", (), {"__repr__": lambda _: "any"})()  # a key that is only known as it runs
# What formatting or copying an object may read. It is not worth guessing which object is meant.
FIELDS: Path = (Step(Action.FIELDS),)
UNKNOWN = Reach(Variable(Scope.UNKNOWN))

_SCOPES = {
    "GLOBAL": Scope.GLOBAL,
    "NAME": Scope.GLOBAL,
    "DEREF": Scope.CLOSURE,
    "CLASSDEREF": Scope.CLOSURE,
    "FAST": Scope.LOCAL,
}
_SILENT = {"NOP", "PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN", "RESUME"}
_ALIASES = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_METHOD": "LOAD_ATTR"}
_COUNTED = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_STRING"}
_OPERANDS = {"BINARY_OP": 2, "UNARY_NEGATIVE": 1, "UNARY_INVERT": 1}
_ENDINGS = {"len": Action.LENGTH, "next": Action.NEXT, "id": Action.IS}


def attribute(name: Any) -> Step:
    return Step(Action.ATTRIBUTE, name)


_RAW = {
    Reach(Variable(Scope.GLOBAL, "object"), (attribute(method),)): builtin
    for method, builtin in (("__getattribute__", "getattr"), ("__setattr__", "setattr"))
}


def _constant(value: Hashable) -> Reach:
    return Reach(Variable(Scope.CONSTANT, (value,)))


class _Instruction(NamedTuple):
    op: str
    argument: Any
    line: int


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """In the same few spellings for every Python, with a break wherever a jump may land."""
    for each in dis.get_instructions(code):
        op, line = each.opname, (each.positions and each.positions.lineno) or code.co_firstlineno
        if each.is_jump_target:
            yield _Instruction("BREAK", None, line)
        if "_FAST" in op:  # perhaps two in one, such as STORE_FAST_LOAD_FAST
            verbs = [word for word in op.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            for verb, name in zip(verbs, names, strict=True):
                yield _Instruction(f"{verb}_FAST", name, line)
        elif op == "BINARY_OP" and each.argrepr == "[]":
            yield _Instruction("BINARY_SUBSCR", None, line)
        elif op == "KW_NAMES" and sys.version_info < (3, 12):
            yield _Instruction(op, code.co_consts[each.arg or 0], line)
        elif op not in _SILENT:
            yield _Instruction(_ALIASES.get(op, op), each.argval, line)


class _Reader:
    """Goes through one code object. `found` has its paths, each with an end."""

    def __init__(self, code: CodeType) -> None:
        self.found: list[Reach] = []
        self._stack: list[Reach] = []
        self._keywords: tuple[str, ...] = ()
        first = code.co_varnames[:1] if code.co_argcount else ()
        self._self = Reach(Variable(Scope.LOCAL, *first)) if first else UNKNOWN
        for op, argument, line in _instructions(code):
            self._store = Step(Action.STORE, (code.co_filename, line))
            self._run(op, argument)

    def _pop(self, count: int) -> list[Reach]:
        return [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]

    def _end(self, reach: Reach, *steps: Step) -> None:
        if reach.variable.scope is not Scope.CONSTANT:
            self.found.append(reach.then(*(steps or USE)))

    def _use(self, *reaches: Reach) -> None:
        for reach in reaches:
            self._end(reach)

    def _keyed(self, action: Action, key: Reach) -> Step:
        self._use(key)
        return Step(action, key)

    def _run(self, op: str, argument: Any) -> None:
        verb, _, place = op.partition("_")
        if verb in ("LOAD", "STORE", "DELETE") and place in _SCOPES:
            self._access(verb, Reach(Variable(_SCOPES[place], argument)))
        elif verb in ("LOAD", "STORE", "DELETE", "BINARY") and place in ("ATTR", "SUBSCR", "SLICE"):
            if place == "SLICE":
                self._run("BUILD_SLICE", 2)
            step = (
                attribute(argument) if place == "ATTR" else self._keyed(Action.ITEM, *self._pop(1))
            )
            self._access(verb, self._pop(1)[0].then(step))
        elif op == "LOAD_CONST":
            self._stack.append(_constant(argument))
        elif op == "BUILD_SLICE":
            parts = self._pop(argument)
            self._use(*parts)
            values = [p.variable.name[0] for p in parts if p.variable.scope is Scope.CONSTANT]
            self._stack.append(_constant(Span(*values)) if len(values) == argument else UNKNOWN)
        elif op == "KW_NAMES":
            self._keywords = argument
        elif op == "CALL":
            callee, *arguments = self._pop(argument + 1)
            self._stack.append(self._call(callee, arguments))
            self._keywords = ()
        elif op == "LOAD_SUPER_ATTR":
            self._stack.append(self._pop(3)[2].then(attribute(argument)))
        elif op in ("IS_OP", "COMPARE_OP"):
            self._compare(op, self._pop(2))
            self._stack.append(UNKNOWN)
        elif op in _OPERANDS or op in _COUNTED:
            self._use(*self._pop(_OPERANDS.get(op, argument)))
            self._stack.append(UNKNOWN)
        else:
            self._other(op, argument)

    def _other(self, op: str, argument: Any) -> None:
        if op == "IMPORT_NAME":
            level = self._pop(2)[0].variable.name[0]
            self._end(Reach(Variable(Scope.IMPORT, "." * level + argument)))
        elif op == "IMPORT_FROM":
            self._end(UNKNOWN.then(attribute(argument)))
        elif op.startswith("FORMAT_") or op == "MATCH_CLASS":
            for reach in self._stack[-3 if op == "MATCH_CLASS" else -2 :]:
                self._end(reach, *FIELDS)
        self._use(*self._pop(len(self._stack)))

    def _access(self, verb: str, target: Reach) -> None:
        if verb in ("LOAD", "BINARY"):
            self._stack.append(target)
            return
        self._end(target, self._store)
        for value in self._pop(verb == "STORE"):
            is_local = target.variable.scope is Scope.LOCAL and not target.path
            self._end(value, *[Step(Action.BIND, target.variable)] * is_local)

    def _compare(self, op: str, sides: list[Reach]) -> None:
        is_with_constant = any(side.variable.scope is Scope.CONSTANT for side in sides)
        for side in sides:
            if op == "IS_OP":
                self._end(side, Step(Action.IS, None if is_with_constant else sides[1]))
            else:
                self._end(side, *FIELDS)

    def _call(self, callee: Reach, arguments: list[Reach]) -> Reach:
        first, second = [*arguments, UNKNOWN, UNKNOWN][:2]
        builtin = callee.variable.name if callee.variable.scope is Scope.GLOBAL else None
        builtin = _RAW.get(callee) or (None if callee.path else builtin)
        method = (
            callee.path[-1].key if callee.path and callee.path[-1][0] is Action.ATTRIBUTE else ""
        )
        if builtin:
            self._end(callee, *CALL)
        if builtin in _ENDINGS and arguments:
            self._end(first, Step(_ENDINGS[builtin], UNKNOWN if builtin == "id" else None))
            self._use(*arguments[1:])
            return UNKNOWN
        if builtin in ("getattr", "hasattr", "setattr", "delattr") and len(arguments) > 1:
            found = first.then(self._keyed(Action.ATTRIBUTE, second))
            self._use(*arguments[2:])
            self._end(found, *[self._store] * (builtin in ("setattr", "delattr")))
            return UNKNOWN
        if builtin in ("type", "vars") and len(arguments) == 1:
            return first.then(attribute("__class__" if builtin == "type" else "__dict__"))
        if builtin == "super":
            return second if arguments else self._self
        if builtin in ("globals", "eval", "exec"):
            everything = Reach(Variable(Scope.GLOBAL))
            self._use(*arguments, *[everything] * (builtin != "globals"))
            return everything if builtin == "globals" else UNKNOWN
        if method in ("get", "setdefault") and arguments and not self._keywords:
            self._use(*arguments[1:])
            key = self._keyed(Action.GET, first if method == "get" else UNKNOWN)
            self._use(first)
            found = Reach(callee.variable, (*callee.path[:-1], key))
            self._end(found, Step(Action.IS))  # it runs even if nothing is made of its result
            return found
        self._end(callee, *CALL)
        places = (*range(len(arguments) - len(self._keywords)), *self._keywords)
        for argument, place in zip(arguments, places, strict=True):
            self._end(argument, Step(Action.PASS, (callee, place)))
        return UNKNOWN


@functools.lru_cache(maxsize=1024)
def _own_paths(code: CodeType, file: str) -> tuple[Reach, ...]:
    """The file is part of the key, as code objects of different files can be equal."""
    return tuple(_with_aliases_followed(_Reader(code).found, code))


def _with_aliases_followed(found: list[Reach], code: CodeType) -> dict[Reach, None]:
    """After `tokenizer = self.tokenizer`, and no other assignment, its paths start from `self`."""
    stores = Counter(r.variable for r in found if r.path[0].action is Action.STORE)
    parameters = code.co_varnames[: _parameter_count(code)]
    aliases: dict[Variable, Reach] = {}

    def expanded(reach: Reach) -> Reach:
        source = aliases.get(reach.variable)
        return source.then(*reach.path) if source else reach

    paths = []
    for reach in found:
        *steps, end = reach.path
        if end.action is not Action.BIND:
            paths.append(reach)
            continue
        source = expanded(Reach(reach.variable, tuple(steps)))
        # One that is read above its assignment, in a loop, has been noted as it stands.
        is_unseen = all(r.variable != end.key or r.path[0].action is Action.STORE for r in paths)
        if (
            stores[end.key] == 1
            and is_unseen
            and end.key.name not in parameters
            and source != UNKNOWN
        ):
            aliases[end.key] = source
            paths.append(source.then(Step(Action.IS)))
        else:
            paths.append(source.then(*USE))
    return dict.fromkeys(
        reach if reach.path[0].action is Action.STORE else expanded(reach) for reach in paths
    )


def _parameter_count(code: CodeType) -> int:
    starred = bool(code.co_flags & 0x04) + bool(code.co_flags & 0x08)
    return code.co_argcount + code.co_kwonlyargcount + starred


def paths_of(code: CodeType, skipped: Collection[CodeType] = ()) -> list[Reach]:
    """What a function's code can get at, with that of the lambdas and functions inside it."""
    paths = list(_own_paths(code, code.co_filename))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner not in skipped:
            paths += (_moved(r, Scope.LOCAL, None, Scope.UNKNOWN) for r in paths_of(inner, skipped))
    if not code.co_cellvars:
        return paths
    return [_moved(reach, Scope.CLOSURE, code.co_cellvars, Scope.LOCAL) for reach in paths]


def _moved(x: Any, old: Scope, names: Collection[str] | None, new: Scope) -> Any:
    """With these variables, or with no `names` all those of the scope, moved to another scope."""
    if isinstance(x, Variable):
        return x._replace(scope=new) if x.scope is old and (not names or x.name in names) else x
    if not isinstance(x, tuple):
        return x
    items = [_moved(item, old, names, new) for item in x]
    return type(x)(*items) if hasattr(x, "_fields") else tuple(items)


def line_of(code: CodeType, name: str) -> int | None:
    lines = (each.line for each in _instructions(code) if each.argument == name)
    inner = (line_of(c, name) for c in code.co_consts if isinstance(c, CodeType))
    return next(filter(None, (*lines, *inner)), None)
