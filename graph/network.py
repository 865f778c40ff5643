"""Values as a networkx graph, and passes that rebuild such a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import networkx as nx

from ..dsl.ir.values import Stage, Value, topological

Graph: TypeAlias = "nx.DiGraph[Value]"


def graph_of(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> Graph:
    """What `roots` need, with an edge from each operand to its reader. Nodes iterate in order."""
    graph: Graph = nx.DiGraph()
    for value in topological(roots, stop):
        graph.add_node(value)
        if not (stop and stop(value)):
            graph.add_edges_from((operand, value) for operand in value.operands)
    return graph


def with_sweeps_joined(graph: Graph) -> Graph:
    """The graph in which the first stage of each sweep stands for all of them, as they run together."""
    firsts: dict[Hashable, Value] = {}
    joined: dict[Value, Value] = {
        value: firsts.setdefault(value.sweep.name, value)
        for value in graph
        if isinstance(value, Stage) and value.sweep
    }
    if not joined:
        return graph
    result: Graph = nx.relabel_nodes(graph, joined)
    result.remove_edges_from([(first, first) for first in firsts.values()])
    return result


def rebuilt(roots: Sequence[Value], visit: Callable[[Value, Value], Value]) -> list[Value]:
    """Replace each value by `visit(value, the same on its replaced operands)`."""
    new: dict[Value, Value] = {}
    for value in topological(roots):
        new[value] = visit(value, value.with_operands(new.__getitem__))
    return [new[root] for root in roots]


def replaced(roots: Sequence[Value], new: Mapping[Value, Value]) -> list[Value]:
    """The graph with `new` values in place of old ones. They may read any other old value."""
    done: dict[Value, Value] = {}

    def renewed(root: Value) -> Value:
        for value in topological([root], stop=done.__contains__):
            if value not in done:
                done[value] = new.get(value, value).with_operands(renewed)
        return done[root]

    return list(map(renewed, roots))


def replayed(roots: Sequence[Value], given: Mapping[Value, Value]) -> dict[Value, Value]:
    """Compute the roots once more, from other inputs, and map each value on the way to its new node."""
    new = dict(given)
    for value in topological(roots):
        if value not in new:
            new[value] = value.with_operands(new.__getitem__).renewed()
    return new


def in_source_order(graph: Graph) -> list[Value]:
    """Operands first, and otherwise in the order in which the values were written."""
    return list(nx.lexicographical_topological_sort(graph, key=lambda value: value.order))
