"""Puts kernels in the order of the source, but holds state writes back until they are safe.

Where a launch costs more than a small kernel does, like kernels are brought together to share one.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace

import networkx as nx

from ...dsl.ir.scan_kernel import ScanKernel
from ...dsl.ir.values import Scan
from .plan import Job, Plan

_MOST_IN_BATCH = 1024
_SUMMARY = 1024  # times smaller than what it is made from


def _source_order(job: Job) -> int:
    task = job.task
    task = task.scan if isinstance(task, ScanKernel) else task
    return (task if isinstance(task, Scan) else max(task.stages, key=lambda s: s.work)).order


def _only_sums_up(job: Job) -> bool:
    """Whether it goes once through an array for a few numbers, as for a gradient's norm."""
    task = job.task
    if isinstance(task, Scan | ScanKernel) or not job.reads:
        return False
    largest = max(value.size for value in job.reads)
    is_one_pass = max(stage.work for stage in task.stages) == largest
    return is_one_pass and _SUMMARY * sum(value.size for value in job.writes) <= largest


def _batch_key(job: Job) -> str | None:
    """Scans and products fill a device by themselves, and each may need much workspace."""
    task = job.task
    if isinstance(task, Scan | ScanKernel) or any(step.contraction for step in task.steps):
        return None
    return task.key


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
        # A constant that a pass has made would come last, and all else would overtake its readers.
        timely = (k, *(() if jobs[k].reads else needs.successors(k)))
        # It finds in the cache what has just been written, unless it had better wait to share a launch.
        is_urgent = _only_sums_up(jobs[k]) and not plan.limits.batch_bytes
        order = -1 if is_urgent else min(_source_order(jobs[j]) for j in timely)
        return prefers.in_degree(k) > 0, order, k

    def batch_of(first: int) -> list[int]:
        """With the like jobs that wait for nothing, as far as their results are state or are small."""
        room, batch = plan.limits.batch_bytes, [first]
        for k in alike.get(_batch_key(jobs[first]), ()) if room else ():
            if k != first and k in needs and not (needs.in_degree(k) or prefers.in_degree(k)):
                room -= sum(value.nbytes for value in jobs[k].writes if value not in updates)
                if room < 0 or len(batch) == _MOST_IN_BATCH:
                    break
                batch.append(k)
        return batch

    alike: dict[str | None, list[int]] = defaultdict(list)
    for k, job in (
        enumerate(jobs) if plan.limits.batch_bytes and not plan.limits.is_in_kernel else ()
    ):
        if key := _batch_key(job):
            alike[key].append(k)
    ready = sorted(entry(k) for k in needs if not needs.in_degree(k))
    order = []
    while ready:
        first = heapq.heappop(ready)[2]
        for k in batch_of(first) if first in needs else ():
            order.append(replace(jobs[k], is_beside=k != first))
            freed = {*needs.successors(k), *prefers.successors(k)}
            needs.remove_node(k)
            prefers.remove_node(k)
            for other in freed:
                if not needs.in_degree(other):
                    heapq.heappush(ready, entry(other))
    checking = (k + 1 for k, job in enumerate(order) if flags.intersection(job.writes))
    return replace(plan, jobs=order, checked_after=max(checking, default=0))
