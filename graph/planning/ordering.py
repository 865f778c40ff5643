"""Puts kernels in the order of the source, but holds state writes back until they are safe."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace

import networkx as nx

from ...dsl.ir.scan_kernel import ScanKernel
from ...dsl.ir.values import Scan
from .plan import Job, Plan


def _source_order(job: Job) -> int:
    task = job.task
    task = task.scan if isinstance(task, ScanKernel) else task
    return (task if isinstance(task, Scan) else max(task.stages, key=lambda s: s.work)).order


def order_jobs(plan: Plan) -> Plan:
    """Sort the jobs, and note after how many of them all the checks are known."""
    jobs, updates, flags = plan.jobs, plan.computation.replaced_inputs, plan.computation.flags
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
        return prefers.in_degree(k) > 0, _source_order(jobs[k]), k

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
    checking = (k + 1 for k, job in enumerate(order) if flags.intersection(job.writes))
    return replace(plan, jobs=order, checked_after=max(checking, default=0))
