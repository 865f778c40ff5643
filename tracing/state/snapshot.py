"""What a trace found in Python's state, and the check that a call finds the like.

The like, and not the same: a tensor may have given way to another of its type, and a list, a dict
or a plain object to another with the same shape. So state that is rebound costs no new trace.
"""

from __future__ import annotations

import types
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, count, repeat
from operator import call, is_, is_not
from typing import Any

from ..backing import Backing, View
from ..sameness import are_identical, same
from ..tensor import Tensor
from . import slots
from .graph import Node
from .objects import is_plain_object
from .slots import ABSENT, CONTAINERS, Slot
from .walk import Walk

_MOST_ROUNDS = 80  # of matching; each goes one level deeper


def _can_give_way(node: Node) -> bool:
    if issubclass(type(node.value), Tensor | Backing | View | types.MethodType):
        return not node.is_key
    is_known = issubclass(type(node.value), CONTAINERS) or is_plain_object(node.value)
    return is_known and node.is_followed and not node.is_key


def _is_like(old: Any, new: Any) -> bool:
    """As far as can be told without looking inside."""
    if type(old) is not type(new):
        return False
    if type(old) is Backing:
        return new.trace is None and old.kind == new.kind
    return type(old) is not View or bool(old.to_backing == new.to_backing)


class _Reads:
    """Slots that are read all at once, in C. Their holders and their values are known by number."""

    def __init__(self, edges: Sequence[tuple[int, Slot, int]]) -> None:
        self.holders = [holder for holder, _, _ in edges]
        self.targets = [target for _, _, target in edges]
        self.keys = [slot.key for _, slot, _ in edges]
        self._readers = [slot.kind.read for _, slot, _ in edges]

    def sides(self, objects: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The holders, and what they should hold."""
        at = objects.__getitem__
        return list(map(at, self.holders)), list(map(at, self.targets))

    def read(self, holders: Sequence[Any]) -> Iterator[Any]:
        return map(call, self._readers, holders, self.keys, repeat(ABSENT))


class Binding:
    """The objects that stand where those of the trace stood, by number."""

    __slots__ = ("given", "ids", "measures", "objects", "slots")

    def __init__(self, snapshot: Snapshot, objects: list[Any]) -> None:
        self.objects = objects
        self.given = [objects[k] for k in snapshot.given]
        self.slots, self.measures = snapshot.slots.sides(objects), snapshot.measures.sides(objects)
        self.ids = set(map(id, objects[: len(snapshot.numbers)]))


class Snapshot:
    """The state as a walk found it, but for the slots that are `overwritten` unread.

    `given` are the objects that come with a call. The `pinned` ones are known by their identity.
    """

    def __init__(
        self,
        walk: Walk,
        given: Sequence[Any],
        pinned: Collection[Any],
        overwritten: Collection[tuple[int, Slot]],
    ) -> None:
        roots, fixed = list(map(walk.node, given)), set(map(walk.node, pinned))
        nodes = list(walk.nodes.values())
        self.numbers = {id(node.value): k for k, node in enumerate(nodes)}
        self.keys = [k for k, node in enumerate(nodes) if node.is_key]
        # Numbers in containers that may be the `id` of an object, which then has no like.
        contents = (node.contents or () for node in nodes if "id" in walk.names)
        self.identities = {x for items in contents for x in items if type(x) is int}
        self._movable = {k for k, n in enumerate(nodes) if n not in fixed and _can_give_way(n)}
        objects = [node.value for node in nodes]

        def number_of(node: Node) -> int:
            if not node.is_plain:
                return self.numbers[id(node.value)]
            objects.append(node.value)
            return len(objects) - 1

        edges = [
            (k, slot, number_of(edge.node))
            for k, node in enumerate(nodes)
            for slot, edge in node.edges.items()
            if (edge.is_read or (id(node.value), slot) not in overwritten)
            and not (edge.node.value is ABSENT and Slot(slots.KEYS) in node.edges)
        ]
        self.given = list(map(number_of, roots))
        self.slots = _Reads([edge for edge in edges if not edge[1].kind.is_measure])
        self.measures = _Reads([edge for edge in edges if edge[1].kind.is_measure])
        self.latest = Binding(self, objects)
        self.changed: object = None  # the key of the slot that last failed to match

    def match(self, given: Sequence[Any]) -> Binding | None:
        binding: Binding | None = self.latest
        holders, expected = self.latest.slots
        if (given and not all(map(is_, given, self.latest.given))) or (
            holders and not all(map(is_, self.slots.read(holders), expected))
        ):
            binding = self._rebound(given)
        if binding is None or not self._measures_hold(binding):
            return None
        self.latest = binding
        return binding

    def _measures_hold(self, binding: Binding) -> bool:
        holders, expected = binding.measures
        return not holders or list(self.measures.read(holders)) == expected

    def _rebound(self, given: Sequence[Any]) -> Binding | None:
        """Let each object give way to what its slot holds now, until all slots agree."""
        objects, reads = list(self.latest.objects), self.slots
        targets = [*reads.targets, *self.given]
        for _ in range(_MOST_ROUNDS):
            found = [*reads.read(list(map(objects.__getitem__, reads.holders))), *given]
            differing = list(
                compress(count(), map(is_not, found, map(objects.__getitem__, targets)))
            )
            if not differing:
                binding = Binding(self, objects)
                # What was two objects must not have become one.
                return binding if len(binding.ids) == len(self.numbers) else None
            before = list(objects)
            for k in differing:
                if self._may_replace(targets[k], found[k]):
                    objects[targets[k]] = found[k]
                elif k < len(reads.keys):
                    self.changed = reads.keys[k]
            if are_identical(before, objects):
                break
        return None

    def _may_replace(self, number: int, new: Any) -> bool:
        old = self.latest.objects[number]
        if number >= len(self.numbers):
            return same(old, new) or (type(old) is type(new) and _are_equal_atoms(old, new))
        is_known = id(old) in self.identities or id(new) in self.identities
        return number in self._movable and not is_known and _is_like(old, new)


def _are_equal_atoms(old: Any, new: Any) -> bool:
    return slots.is_atom(new) and repr(old) == repr(new) and bool(old == new)
