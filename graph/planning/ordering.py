"""Puts kernels in the order of the source, but holds state writes back until they are safe."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Scan, Value


@dataclass(frozen=True, eq=False)
class Job:
    """A kernel or a scan, with the values that it takes and those that others take from it."""

    task: Kernel | Scan
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]

    @property
    def serial(self) -> int:
        task = self.task
        return (
            task.serial if isinstance(task, Scan) else max(task.stages, key=lambda s: s.work).serial
        )


def ordered(
    jobs: Sequence[Job], updates: Mapping[Value, Value], flags: Collection[Value]
) -> list[Job]:
    """`updates` maps a new value to the input that it replaces; `flags` are the run-time checks."""
    writer = {value: k for k, job in enumerate(jobs) for value in job.writes}
    readers = defaultdict(list)
    needs: nx.DiGraph[int] = nx.DiGraph()
    needs.add_nodes_from(range(len(jobs)))
    for k, job in enumerate(jobs):
        for value in job.reads:
            readers[value].append(k)
            if value in writer:
                needs.add_edge(writer[value], k)
    # A job that comes after these can write its state in place. It goes first only if it must.
    prefers: nx.DiGraph[int] = nx.DiGraph()
    prefers.add_nodes_from(needs)
    checkers = {writer[flag] for flag in flags}
    for new, old in updates.items():
        prefers.add_edges_from(
            (k, writer[new]) for k in (*readers[old], *checkers) if k != writer[new]
        )

    def entry(k: int) -> tuple[bool, int, int]:
        return prefers.in_degree(k) > 0, jobs[k].serial, k

    ready = sorted(entry(k) for k in needs if not needs.in_degree(k))
    order = []
    while ready:
        k = heapq.heappop(ready)[2]
        if k not in needs:
            continue
        order.append(jobs[k])
        freed = {*needs.successors(k), *prefers.successors(k)}
        needs.remove_node(k)
        prefers.remove_node(k)
        for other in freed:
            if not needs.in_degree(other):
                heapq.heappush(ready, entry(other))
    return order
