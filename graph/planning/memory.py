"""Gives every value a place: in the caller's memory, or in one arena that liveness lets values share."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...base.integers import rounded_up
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Scatter, Value
from .plan import Job, Plan, Storage

ALIGNMENT = 64


def aligned(size: int) -> int:
    return rounded_up(size, ALIGNMENT)


def assign_storage(plan: Plan) -> Plan:
    """New state is written in place if that can be after the checks and the old value's last use."""
    computation, jobs, checked_after = plan.computation, plan.jobs, plan.checked_after
    inputs, outputs, updates = computation.inputs, computation.outputs, computation.replaced_inputs
    last_read = {value: position for position, job in enumerate(jobs) for value in job.reads}
    last_read |= dict.fromkeys(computation.roots, len(jobs))
    storage = {value: Storage(value.nbytes, k) for k, value in enumerate(inputs)}
    batch_of = {position: batch for batch in plan.batches for position in batch}
    batch_of[len(jobs)] = range(len(jobs), len(jobs) + 1)
    readers = Counter((batch_of[k], value) for k, job in enumerate(jobs) for value in job.reads)
    results = {value: len(inputs) + k for k, value in enumerate(outputs)}

    def is_read_beside(value: Value, position: int) -> bool:
        return readers[batch_of[position], value] > (value in jobs[position].reads)

    def reusable(job: Job, value: Value, position: int) -> Value | None:
        """An operand, or a stale input, whose memory `value` can take."""
        if isinstance(value, Scatter):
            return value.base
        if (
            value in results
            or not isinstance(job.task, Kernel)
            or job.task.key in plan.out_of_place
        ):
            return None
        if value in updates:
            old = updates[value]
            free = position >= checked_after and last_read.get(old, -1) <= position
            free &= not is_read_beside(old, position)
            return old if free and job.task.may_overwrite(value, old) else None
        if value in plan.live_shapes:  # it is a result's base, and no larger than that
            return None
        taken = [storage.get(other) for other in job.writes]
        for operand in job.reads:
            dies = last_read[operand] == position and storage[operand].external is None
            dies &= not is_read_beside(operand, position)
            if dies and storage[operand] not in taken and job.task.may_overwrite(value, operand):
                return operand
        return None

    for position, job in enumerate(jobs):
        for value in job.writes:
            donor = reusable(job, value, position)
            stretch = storage[value] = (
                storage[donor] if donor else Storage(value.nbytes, first_use=batch_of[position][0])
            )
            stretch.last_use = max(stretch.last_use, batch_of[last_read.get(value, position)][-1])
            if value in results:
                stretch.external = results[value]
    in_arena = [stretch for stretch in dict.fromkeys(storage.values()) if stretch.external is None]
    return replace(plan, storage=storage, arena_bytes=_pack(in_arena, plan.limits.alignment))


def _pack(stretches: Sequence[Storage], alignment: int) -> int:
    """Give each stretch the smallest gap that fits it when it is first written."""
    starting, ending = defaultdict(list), defaultdict(list)
    for stretch in stretches:
        starting[stretch.first_use].append(stretch)
        ending[stretch.last_use].append(stretch)
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    size = 0
    for position in sorted(starting.keys() | ending.keys()):
        for stretch in sorted(starting[position], key=lambda stretch: -stretch.nbytes):
            needed = rounded_up(stretch.nbytes, alignment)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= needed]
            at_end = gaps[-1] if gaps and gaps[-1][1] == size else (size, size)
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0], default=at_end)
            if gap in gaps:
                gaps.remove(gap)
            if start + needed < end:
                bisect.insort(gaps, (start + needed, end))
            stretch.offset, size = start, max(size, start + needed)
        for stretch in ending[position]:
            _release(gaps, stretch.offset, stretch.offset + rounded_up(stretch.nbytes, alignment))
    return size


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    if start == end:
        return
    place = bisect.bisect(gaps, (start, end))
    if place < len(gaps) and gaps[place][0] == end:
        end = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        place -= 1
        start = gaps.pop(place)[0]
    gaps.insert(place, (start, end))
