"""Objects, and what each of their slots held when it was first looked at."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...base.origin import Origin
from ..backing import Backing, View
from ..tensor import Tensor
from . import slots
from .slots import Change, Slot, is_atom


@dataclass(eq=False)
class Node:
    value: Any
    edges: dict[Slot, Edge] = field(default_factory=dict)
    is_plain: bool = False  # an atom, or a measure: there is nothing inside it to follow
    is_followed: bool = False
    is_named: bool = False  # by a path, and not merely as an item of a container
    is_key: bool = False  # of a dict or a set, and so known by its identity
    contents: list[Any] | None = None  # of a container that may be written as a whole
    length: int | None = None  # of a list that is appended to


@dataclass(eq=False)
class Edge:
    """A slot, and what it held."""

    node: Node
    is_read: bool = False
    store: Origin | None = None  # where some code may write it
    # What was concluded from its present value, and needs a second thought if it is written.
    doubts: list[Callable[[], object]] = field(default_factory=list)


def _fields_of(value: Any) -> tuple[str, ...]:
    """Of our own objects: those that any use depends on."""
    if issubclass(type(value), Tensor):
        return ("backing", "view_", "requires_grad")[: 2 + value.can_freeze]
    if type(value) is Backing:
        return ("is_unreached",) * value.is_unreached
    return ("parent", "is_root") * (type(value) is View)


class StateGraph:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.found: list[Node] = []  # the same, in order

    def node(self, value: Any) -> Node:
        if is_atom(value):
            return Node(value, is_plain=True)
        if (node := self.nodes.get(id(value))) is None:
            node = self.nodes[id(value)] = Node(value)
            self.found.append(node)
            for name in _fields_of(value):
                self.read(node, Slot(slots.FIELD, name))
        return node

    def edge(self, holder: Node, slot: Slot) -> Edge:
        if (edge := holder.edges.get(slot)) is None:
            value = slot.read(holder.value)
            node = Node(value, is_plain=True) if slot.kind.is_measure else self.node(value)
            edge = holder.edges[slot] = Edge(node)
        return edge

    def read(self, holder: Node, slot: Slot) -> Edge:
        edge = self.edge(holder, slot)
        edge.is_read = True
        return edge

    def depends_on(self, change: Change) -> bool:
        """Whether what the change replaces is read."""
        if (node := self.nodes.get(id(change.holder))) is None:
            return False
        if node.contents is not None:
            return True
        if edge := node.edges.get(change.slot):
            return edge.is_read
        return change.slot.kind in (slots.APPENDED, slots.CONTENTS) and bool(node.edges)

    def changes(self) -> Iterator[tuple[Change, Origin | None]]:
        """Each write since its slot was noted, and the line that may have made it."""
        for node in list(self.found):
            holder = node.value
            written = {s: e for s, e in node.edges.items() if e.store or s.kind is slots.ELEMENTS}
            if node.contents is not None:
                found = slots.changes_in(holder, node.contents)
                yield from ((change, None) for change in found if change.slot not in written)
            elif node.length is not None and len(holder) > node.length:
                yield Change(holder, Slot(slots.APPENDED), node.length, holder[node.length :]), None
            for slot, edge in written.items():
                old, new = edge.node.value, slot.read(holder)
                if new != old if slot.kind.is_measure else new is not old:
                    yield Change(holder, slot, old, new), edge.store
