"""Checks a plan as far as it has been filled in, by going through the motions of running it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import groupby

from ..dsl.ir.dtypes import BOOL
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.scan_kernel import ScanKernel
from ..dsl.ir.values import Value
from ..dsl.ir.verifier import Dialect, require, verify_graph, verify_kernel
from .planning.plan import Plan, Storage


def verify_plan(plan: Plan, dialect: Dialect, verified: set[Value]) -> None:
    """`verified` has the values that are known to be well formed, and gains the others."""
    computation = plan.computation
    verify_graph(computation.roots, computation.inputs, dialect, verified)
    for old, new in computation.updates.items():
        require(
            (old.size, old.dtype) == (new.size, new.dtype), "new state does not fit the old", new
        )
    for flag in computation.flags:
        require((flag.size, flag.dtype) == (1, BOOL), "a check must be one bool", flag)
    if plan.jobs:
        _verify_order(plan)
    if plan.storage:
        _verify_storage(plan)


def _verify_order(plan: Plan) -> None:
    known = set(plan.computation.inputs)
    for job in plan.jobs:
        require(known.issuperset(job.reads), "a job runs before what it reads", job.writes)
        known.update(job.writes)
        # The body of a scan was checked as a plan of its own.
        if isinstance(job.task, Kernel) and not isinstance(job.task, ScanKernel):
            verify_kernel(job.task)
    for root in plan.computation.roots:
        require(root in known, "no job computes a result", root)


def _verify_storage(plan: Plan) -> None:
    inputs, storage = plan.computation.inputs, plan.storage
    holding = {storage[value]: value for value in inputs}
    in_arena: list[Storage] = []  # what has not been written over, in order of offset
    _verify_batches(plan)
    for position, job in enumerate(plan.jobs):
        for value in job.reads:
            require(holding.get(storage[value]) is value, "a value is overwritten too soon", value)
        for value in job.writes:
            own = storage[value]
            is_state = own.external is not None and own.external < len(inputs)
            require(
                not is_state or position >= plan.checked_after,
                "state changes before the checks",
                value,
            )
            require(value.nbytes <= own.nbytes, "a value is larger than its storage", value)
            if own.external is None:
                require(
                    own.offset + own.nbytes <= plan.arena_bytes, "a value leaves the arena", value
                )
                for other in _replace_overlapping(in_arena, own):
                    is_needed = other is not own and holding[other] in (*job.reads, *job.writes)
                    require(not is_needed, "a job writes over what it uses", value)
                    del holding[other]
            holding[own] = value
    for root in plan.computation.roots:
        require(holding.get(storage[root]) is root, "a result is overwritten", root)


def _verify_batches(plan: Plan) -> None:
    """No job may write memory that another uses at the same time."""
    for batch in (batch for batch in plan.batches if len(batch) > 1):
        uses = sorted(
            (-1 if own.external is None else own.external, own.offset, own.nbytes, k, is_write)
            for k in batch
            for is_write, values in enumerate((plan.jobs[k].reads, plan.jobs[k].writes))
            for own in map(plan.storage.__getitem__, values)
            if own.nbytes
        )
        for array, group in groupby(uses, key=lambda use: use[0]):
            end, users, is_written = 0, set[int](), False
            for _, offset, nbytes, k, is_write in group:
                if offset >= end:
                    users, is_written = set(), False
                end, users, is_written = (
                    max(end, offset + nbytes),
                    users | {k},
                    is_written or bool(is_write),
                )
                require(
                    len(users) == 1 or not is_written, "jobs that run together share memory", array
                )


def _replace_overlapping(in_arena: list[Storage], new: Storage) -> list[Storage]:
    """Put `new` into the list, and return those that it displaces."""
    if not new.nbytes:
        return []
    first = bisect_right(in_arena, new.offset, key=lambda old: old.offset + old.nbytes)
    stop = bisect_left(in_arena, new.offset + new.nbytes, key=lambda old: old.offset)
    displaced, in_arena[first:stop] = in_arena[first:stop], [new]
    return displaced
