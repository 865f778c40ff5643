"""What a trace wrote to Python's state, in a form that each call can write again."""

from __future__ import annotations

import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from ...dsl.ir.lengths import SizeNeeded
from ...dsl.ir.values import Input, Value
from ..backing import Backing
from ..floats import RuntimeFloat
from ..sameness import same
from ..sizes import Size
from ..tensor import Tensor, as_tensor, value_of, viewed
from ..trees import copy_of
from ..watched import Watched
from . import slots
from .objects import is_plain_object
from .slots import CONTAINERS, Change, Kind, contents_of, is_atom
from .walk import Walk

_UNCHANGING = (type, Enum, types.FunctionType, types.ModuleType, types.BuiltinFunctionType)


@dataclass
class Call:
    """What one call has, in the place of what the trace had."""

    objects: Sequence[Any]  # of the state
    arguments: Sequence[Any]  # every container and leaf
    floats: Sequence[float]
    outputs: Sequence[Backing]
    made: dict[int, Any] = field(default_factory=dict)


Make = Callable[[Call], Any]


def _fields(x: object) -> dict[str, Any]:
    names = (
        name
        for owner in type(x).__mro__
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )
    return {name: getattr(x, name) for name in names if hasattr(x, name)} | getattr(
        x, "__dict__", {}
    )


def _is_record(x: object) -> bool:
    return is_plain_object(x) or issubclass(type(x), Watched)


def is_made_anew(result: object) -> bool:
    """Whether each call has its own of a result that is no tensor."""
    return not (is_atom(result) or isinstance(result, type | Enum))


def new_tensors(value: Any, old: Collection[int]) -> Iterator[Tensor]:
    """Those in a new value, leaving out whatever has one of the `old` ids."""
    waiting, seen = deque([value]), set()
    while waiting:
        x = waiting.pop()
        if id(x) in old or id(x) in seen or is_atom(x):
            continue
        seen.add(id(x))
        if issubclass(type(x), Tensor):
            yield x
        elif issubclass(type(x), CONTAINERS):
            waiting += contents_of(x)
        elif _is_record(x):
            waiting += _fields(x).values()


class Effects:
    """`places` says, by id, where a call finds each object that was there before the trace.

    Tensors that were stored, or are inside the objects that were `returned`, become further
    `outputs` of the program.
    """

    def __init__(
        self, changes: Sequence[Change], returned: Sequence[Any], places: Mapping[int, Make]
    ) -> None:
        self.outputs: list[Value] = []
        self.is_repeatable = True  # false if it stores something that only Python can make anew
        self._makers = dict(places)
        stored = new_tensors([*(change.new for change in changes), *returned], places)
        self._handles = Counter(x.backing for x in stored)
        self._writes: list[tuple[Kind, Make, Make, Make]] = [
            (change.slot.kind, *map(self._maker, (change.holder, change.slot.key, change.new)))  # type: ignore[misc]
            for change in changes
        ]
        self._returned = list(map(self._maker, returned))
        del self._makers, self._handles

    @property
    def has_writes(self) -> bool:
        return bool(self._writes)

    def __bool__(self) -> bool:
        return bool(self._writes or self._returned)

    def apply(self, call: Call) -> list[Any]:
        """Make the writes, and the objects to return."""
        writes = [(kind, *(make(call) for make in makers)) for kind, *makers in self._writes]
        for kind, holder, key, value in writes:
            assert kind.write
            kind.write(holder, key, value)
        return [make(call) for make in self._returned]

    def _maker(self, x: Any) -> Make:
        key = id(x)
        if key not in self._makers:
            if type(x) is int and (known := self._makers.get(x)):  # the `id` of an argument, say
                return lambda call: id(known(call))
            if is_atom(x):
                return lambda _: x
            # First, so that what holds itself finds itself. A call makes each object once.
            self._makers[key] = lambda call: call.made[key] if key in call.made else once(call)

            def once(call: Call) -> Any:
                return call.made.setdefault(key, make(call))

            make = self._new(x)
        return self._makers[key]

    def _new(self, x: Any) -> Make:
        kind = type(x)
        if kind in (RuntimeFloat, Size):
            evaluate = x.evaluate
            return lambda call: evaluate(call.floats)
        if issubclass(kind, Tensor):
            return self._tensor(x)
        if issubclass(kind, tuple | frozenset):
            items, build = list(map(self._maker, x)), getattr(kind, "_make", kind)
            return lambda call: build([item(call) for item in items])
        if issubclass(kind, CONTAINERS) or _is_record(x):
            return self._filled(x)
        if kind is np.ndarray:
            return lambda _: x.copy()
        self.is_repeatable &= issubclass(kind, _UNCHANGING) and not _holds_values(x)
        return lambda _: x

    def _filled(self, x: Any) -> Make:
        key, is_container = id(x), issubclass(type(x), CONTAINERS)
        items = list(map(self._maker, contents_of(x))) if is_container else []
        own = {} if getattr(x, "__dict__", None) is x else _fields(x)
        fields = {name: self._maker(value) for name, value in own.items()}
        model = copy_of(x) if is_container else None
        kind = type(x)

        def make(call: Call) -> Any:
            made = call.made[key] = copy_of(model) if is_container else _blank(kind)
            if is_container:
                slots.write_contents(made, None, [item(call) for item in items])
            for name, value in fields.items():
                object.__setattr__(made, name, value(call))
            return made

        return make

    def _tensor(self, x: Tensor) -> Make:
        view = x.view_ and x.view_.to_backing
        is_shared = id(x.backing) in self._makers or self._handles[x.backing] > 1
        if view and view.lengths and (is_shared or not x.is_traced):
            raise SizeNeeded(view.lengths[0])  # each call makes the same view of its base
        if is_shared and not (view and view.uses_traced_values):
            if id(x.backing) not in self._makers and x.is_traced:
                self._makers[id(x.backing)] = self._output(Tensor(x.backing))
            if base := self._makers.get(id(x.backing)):
                return lambda call: _handle(base(call), view)
        if not (x.is_traced or (view and view.uses_traced_values)):
            self.is_repeatable = False
            return lambda _: x
        output = self._output(x)
        return lambda call: Tensor(output(call))

    def _output(self, x: Tensor) -> Make:
        position = len(self.outputs)
        self.outputs.append(value_of(x))
        return lambda call: call.outputs[position]


def _holds_values(f: object) -> bool:
    return any(getattr(f, name, None) for name in ("__closure__", "__defaults__"))


def _blank(kind: type) -> Any:
    return types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)


def _handle(base: Any, view: Any) -> Tensor:
    whole = Tensor(base) if type(base) is Backing else as_tensor(base)
    return viewed(whole, view) if view else whole


def rebound_tensors(
    changes: Sequence[Change], walk: Walk, inputs: Mapping[Backing, Input]
) -> dict[Value, Value] | None:
    """The changes as assignments to the old tensors, if those would do just the same."""
    holders = Counter(edge.node for node in walk.found for edge in node.edges.values() if changes)
    pairs = [(change.old, change.new) for change in changes]
    updates: dict[Value, Value] = {}
    while pairs:
        old, new = pairs.pop()
        if same(old, new):
            continue
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            is_alone = all(holders[walk.node(x)] == 1 for x in (old, old.backing)) and not old.view_
            if not (is_alone and (old.shape, old.dtype) == (new.shape, new.dtype)):
                return None
            updates |= {inputs[old.backing]: value_of(new)} if old.backing in inputs else {}
        elif type(old) is type(new) and (issubclass(type(old), CONTAINERS) or _is_record(old)):
            before, after = (
                contents_of(x if isinstance(x, CONTAINERS) else _fields(x)) for x in (old, new)
            )
            if len(before) != len(after):
                return None
            pairs += zip(before, after, strict=True)
        else:
            return None
    return updates
