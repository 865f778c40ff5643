"""Goes along with one trace: it notes Python's state before, and finds the writes afterwards."""

from __future__ import annotations

import inspect
import threading
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...base.contexts import set_to
from ...base.errors import TraceError
from ...base.origin import Origin, here
from ..backing import Backing
from ..state.authors import author_of_module
from ..state.effects import new_tensors
from ..state.objects import cached_by, is_users_cache
from ..state.paths import USE, Action, Step, attribute
from ..state.slots import APPENDED, FIELD, Change, Slot, changes_in, contents_of, is_atom
from ..state.snapshot import Snapshot
from ..state.sources import Sources
from ..state.walk import Walk
from ..tensor import Tensor
from ..watched import Watched, listener
from .stand_ins import StandIns


@contextmanager
def unheard() -> Iterator[None]:
    """Our own looks at the state are no part of the trace."""
    with set_to(listener, None):
        yield


class Recorder:
    """Listens to one trace, and walks the Python state that it can reach.

    `given` has the arguments that the function gets as they are, and not as stand-ins.
    """

    def __init__(self, sources: Sequence[Any], stand_ins: StandIns, given: Sequence[Any]) -> None:
        self.expectations: list[tuple[Callable[[], object], object]] = []
        self.is_one_off = False  # whether the trace sets something up, and must not be used again
        self._stand_ins, self._given = stand_ins, given
        self._walk, self._sources = Walk(), Sources(sources[0])
        self._looks: list[Callable[[Walk], object]] = []
        self._heard: set[Any] = set()
        self._made: dict[int, object] = {}
        self._read_later: dict[Callable[[], object], Origin] = {}
        self._lost: Any = None  # a cached function whose result had to go, and may have been state
        self._changes: list[tuple[Change, Origin | None]] = []
        self._containers = [
            (x, contents_of(x)) for x in stand_ins.replaced.values() if isinstance(x, list | dict)
        ]
        keys = [key for x, _ in self._containers if isinstance(x, dict) for key in x]
        self._look(lambda walk: _follow_call(walk, sources, stand_ins, given, keys))

    def _look(self, look: Callable[[Walk], object]) -> None:
        self._looks.append(look)
        with unheard():
            look(self._walk)
            self._sources.look_at(self._walk)

    def _is_news(self, *key: Any) -> bool:
        is_news = key not in self._heard
        self._heard.add(key)
        return is_news

    def made(self, x: object) -> None:
        self._made[id(x)] = x

    def read(self, x: Watched, name: str, module: object) -> None:
        if name == "__class__" or not self._is_news(id(x), name, module):
            return
        kind = type(x)
        if id(x) in self._made:
            self._look(lambda walk: walk.follow(kind, (attribute(name), *USE)))
        else:
            author = author_of_module(module)
            self._look(lambda walk: walk.look_at(x, name, author))

    def read_field(self, x: object, name: str) -> None:
        if self._is_news(id(x), name):
            self._look(lambda walk: walk.read(walk.node(x), Slot(FIELD, name)))

    def will_write(self, x: object, name: str) -> None:
        if id(x) not in self._made and self._is_news(id(x), name):
            origin = here()
            path = attribute(name), Step(Action.STORE, (origin.file, origin.line))
            self._look(lambda walk: walk.follow(x, path))

    def expect(self, read: Callable[[], object], value: object) -> None:
        self.expectations.append((read, value))

    def reads_later(self, read: Callable[[], object]) -> None:
        if read not in self._read_later:
            self._read_later[read] = here()

    def undo(self) -> list[tuple[Change, Origin | None]]:
        """Put back what the trace wrote, and return that. New state that it made untraced stays."""
        self._sources.stop()
        replaced = self._stand_ins.replaced.values()
        old = {*self._walk.nodes, *map(id, replaced), *map(id, self._stand_ins.backings)}
        # Where no code that was walked writes to a container, another thread must have.
        is_own = threading.active_count() == 1 or self._walk.may_write_containers
        with unheard():
            for change, origin in list(self._walk.changes()):
                is_real = [
                    not x.is_traced and id(x.backing) not in old
                    for x in new_tensors(change.new, old)
                ]
                if not (origin or is_real or is_own or change.slot.kind is APPENDED):
                    continue
                if is_real and all(is_real):
                    self.is_one_off = True
                else:
                    change.undo()
                    self._changes.append((change, origin))
            self._empty_caches(old)
        self._changes += (
            (change, None) for x, before in self._containers for change in changes_in(x, before)
        )
        return self._changes

    def _empty_caches(self, old: Collection[int]) -> None:
        """A cached tensor of the trace is of no use outside it, and can be made again."""
        for node in self._walk.found:
            for result in cached_by(node.value) if is_users_cache(node.value) else ():
                if any(x.is_traced for x in new_tensors(result, old)):
                    node.value.cache_clear()
                    self._lost = self._lost or (
                        None if isinstance(result, Tensor | tuple) else node.value
                    )

    def identities(self) -> set[int]:
        """Of the objects that were reached, and the numbers in containers that may be such."""
        numbers = (x for node in self._walk.found for x in node.contents or () if type(x) is int)
        return {*self._walk.nodes, *numbers}

    def old_objects(self) -> dict[int, Any]:
        return {key: node.value for key, node in self._walk.nodes.items()}

    def walk_again(self) -> Walk:
        """Over the state as it was before, now that it is known which functions only run later."""
        codes = (getattr(read, "__code__", None) for read in self._read_later)
        walk = Walk(frozenset(filter(None, codes)))
        for look in self._looks:
            look(walk)
        if self._lost:
            raise TraceError(
                f"{self._lost.__name__} caches an object with tensors that were made inside jit; "
                "call it once outside first"
            )
        if error := self._sources.taken(walk):
            # What only fills an empty slot is taken once by the plain call too.
            filled = (c for c, _ in self._changes if is_atom(c.old) and not is_atom(c.new))
            if not (self.is_one_off or any(map(walk.depends_on, filled))):
                raise error
            self.is_one_off = True
        for read, origin in self._read_later.items() if self._changes else ():
            self._require_unchanged(read, origin)
        return walk

    def _require_unchanged(self, read: Callable[[], object], origin: Origin) -> None:
        walk = Walk()
        walk.follow(read)
        for change, store in self._changes:
            if walk.depends_on(change):
                raise TraceError(
                    "this function sets a number that is read as each call starts, such as a "
                    "learning rate, so the call would use the old one; set it outside the function",
                    store or origin,
                )

    def snapshot(self, walk: Walk, backings: Sequence[Backing]) -> Snapshot:
        """Of the `backings`, those that the walk has not found are known by their identity too."""
        readers = [*self._read_later, *(read for read, _ in self.expectations)]
        held = [x for read in readers for x in _held_by(read) if id(x) in walk.nodes]
        unfound = [x for x in backings if id(x) not in walk.nodes]
        overwritten = {(id(change.holder), change.slot) for change, _ in self._changes}
        return Snapshot(walk, self._given, [*held, *unfound], overwritten)


def _follow_call(
    walk: Walk, sources: Sequence[Any], stand_ins: StandIns, given: Sequence[Any], keys: list[Any]
) -> None:
    """An object that a parameter names is followed as that is; any other argument escapes."""
    f, named = sources[0], {}
    if isinstance(f, types.FunctionType | types.MethodType):
        code = f.__code__
        positional = code.co_varnames[inspect.ismethod(f) : code.co_argcount]
        names = (*positional, *code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
        values = dict(zip(positional, stand_ins.args, strict=False)) | stand_ins.kwargs
        ids = set(map(id, given))
        named = {
            name: x
            for name, x in values.items()
            if name in names and (id(x) in ids or type(x) in (int, str))
        }
    walk.follow_call(f, named)
    counts = Counter(map(id, given))
    counts.subtract(map(id, named.values()))
    for x in (*sources[1:], *(x for x in given if counts[id(x)])):
        walk.follow(x)
    walk.follow_keys(keys)
    for kind in set(map(type, stand_ins.replaced.values())):  # a named tuple may have methods
        walk.follow(kind)


def _held_by(read: Callable[[], object]) -> Iterator[Any]:
    """What a function that is called later has hold of, and would not see replaced."""
    cells = getattr(read, "__closure__", None) or ()
    for x in (getattr(read, "__self__", None), *(cell.cell_contents for cell in cells)):
        yield x
        yield from x if type(x) is list else ()
