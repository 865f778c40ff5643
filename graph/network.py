"""Values as a networkx graph, and passes that rebuild such a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import networkx as nx

from ..dsl.ir.values import Value, topological

Graph: TypeAlias = "nx.DiGraph[Value]"


def graph_of(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> Graph:
    """What `roots` need, with an edge from each operand to its reader. Nodes iterate in order."""
    graph: Graph = nx.DiGraph()
    for value in topological(roots, stop):
        graph.add_node(value)
        if not (stop and stop(value)):
            graph.add_edges_from((operand, value) for operand in value.operands)
    return graph


def rebuilt(roots: Sequence[Value], visit: Callable[[Value, Value], Value]) -> list[Value]:
    """Replace each value by `visit(value, the same on its replaced operands)`."""
    new: dict[Value, Value] = {}
    for value in topological(roots):
        new[value] = visit(value, value.with_operands(new.__getitem__))
    return [new[root] for root in roots]


def in_source_order(graph: Graph) -> list[Value]:
    """Operands first, and otherwise in the order in which the values were written."""
    return list(nx.lexicographical_topological_sort(graph, key=lambda value: value.order))
