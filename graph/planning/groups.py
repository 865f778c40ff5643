"""Merges the nodes of an acyclic graph into groups, and refuses any merge that would make a cycle."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import networkx as nx

Node = TypeVar("Node", bound=Hashable)

# Nodes that are further apart than this share no cache, and searching on would take quadratic time.
_MOST_VISITS = 200


class Groups(Generic[Node]):
    """Each group goes by one of its members. The groups are kept in a topological order."""

    def __init__(self, order: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> None:
        self._rank = {node: rank for rank, node in enumerate(order)}
        self._position = dict(self._rank)
        self.group_of = {node: node for node in self._rank}
        self.members = {node: [node] for node in self._rank}
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self.graph.add_nodes_from(self._rank)
        self.graph.add_edges_from(edges)

    def in_order(self) -> list[Node]:
        return sorted(self.members, key=self._position.__getitem__)

    def in_order_of(self, a: Node, b: Node) -> tuple[Node, Node]:
        return (a, b) if self._position[a] <= self._position[b] else (b, a)

    def joined(self, first: Node, second: Node) -> list[Node]:
        """The members of two groups, operands first."""
        return sorted(self.members[first] + self.members[second], key=self._rank.__getitem__)

    def merge(self, producer: Node, consumer: Node) -> bool:
        """Merge `consumer` into `producer`, unless a third group lies between them."""
        position, low, high = self._position, self._position[producer], self._position[consumer]
        after = self._reach(producer, self.graph.successors, lambda g: position[g] < high)
        before = self._reach(consumer, self.graph.predecessors, lambda g: position[g] > low)
        if after is None or before is None or not set(after).isdisjoint(before):
            return False
        # Only the groups between the two need new places (Pearce and Kelly).
        places = sorted(position[g] for g in (producer, consumer, *before, *after))
        del places[len(before) + 1]
        position.update(zip((*before, producer, *after), places, strict=True))

        self.members[producer] = self.joined(producer, consumer)
        self.group_of.update(dict.fromkeys(self.members.pop(consumer), producer))
        graph = self.graph
        graph.add_edges_from([(g, producer) for g in graph.predecessors(consumer) if g != producer])
        graph.add_edges_from([(producer, g) for g in graph.successors(consumer)])
        graph.remove_node(consumer)
        return True

    def _reach(
        self,
        start: Node,
        neighbours: Callable[[Node], Iterable[Node]],
        within: Callable[[Node], bool],
    ) -> list[Node] | None:
        found: set[Node] = set()
        stack = [start]
        while stack:
            new = [g for g in neighbours(stack.pop()) if g not in found and within(g)]
            found.update(new)
            stack += new
            if len(found) > _MOST_VISITS:
                return None
        return sorted(found, key=self._position.__getitem__)
