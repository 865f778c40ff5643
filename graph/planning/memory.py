"""Gives every value a place: in the caller's memory, or in one arena that liveness lets values share."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...base.integers import rounded_up
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Scatter, Value
from .ordering import Job

ALIGNMENT = 64


def aligned(size: int) -> int:
    return rounded_up(size, ALIGNMENT)


@dataclass(eq=False)
class Home:
    """A stretch of memory. Values that overwrite each other have the same one."""

    nbytes: int
    external: int | None = None  # which of the caller's arrays; None for the arena
    offset: int = 0
    first_use: int = 0
    last_use: int = 0


def assign_homes(
    jobs: Sequence[Job],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    updates: Mapping[Value, Value],
    kept: Iterable[Value],
    checked_after: int,
    out_of_place: Container[str],
) -> tuple[dict[Value, Home], int]:
    """The home of each value, and the arena's size.

    `updates` maps a new value to the input that it replaces. It is written in place if that can be
    done after the checks and after the last use of the old value. `kept` lasts to the end.
    """
    last_read = {value: position for position, job in enumerate(jobs) for value in job.reads}
    last_read |= dict.fromkeys((*kept, *outputs, *updates), len(jobs))
    homes = {value: Home(value.nbytes, k) for k, value in enumerate(inputs)}
    results = {value: len(inputs) + k for k, value in enumerate(outputs)}

    def reusable(job: Job, value: Value, position: int) -> Value | None:
        """An operand, or a stale input, whose memory `value` can take."""
        if isinstance(value, Scatter):
            return value.base
        if value in results or not isinstance(job.task, Kernel) or job.task.key in out_of_place:
            return None
        if value in updates:
            old = updates[value]
            free = position >= checked_after and last_read.get(old, -1) <= position
            return old if free and job.task.may_overwrite(value, old) else None
        taken = [homes.get(other) for other in job.writes]
        for operand in job.reads:
            dies = last_read[operand] == position and homes[operand].external is None
            if dies and homes[operand] not in taken and job.task.may_overwrite(value, operand):
                return operand
        return None

    for position, job in enumerate(jobs):
        for value in job.writes:
            donor = reusable(job, value, position)
            home = homes[value] = homes[donor] if donor else Home(value.nbytes, first_use=position)
            home.last_use = max(home.last_use, last_read.get(value, position))
            if value in results:
                home.external = results[value]
    return homes, _pack([home for home in dict.fromkeys(homes.values()) if home.external is None])


def _pack(homes: Sequence[Home]) -> int:
    """Give each home the smallest gap that fits it when it is first written."""
    starting, ending = defaultdict(list), defaultdict(list)
    for home in homes:
        starting[home.first_use].append(home)
        ending[home.last_use].append(home)
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    size = 0
    for position in sorted(starting.keys() | ending.keys()):
        for home in sorted(starting[position], key=lambda home: -home.nbytes):
            needed = aligned(home.nbytes)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= needed]
            at_end = gaps[-1] if gaps and gaps[-1][1] == size else (size, size)
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0], default=at_end)
            if gap in gaps:
                gaps.remove(gap)
            if start + needed < end:
                bisect.insort(gaps, (start + needed, end))
            home.offset, size = start, max(size, start + needed)
        for home in ending[position]:
            _release(gaps, home.offset, home.offset + aligned(home.nbytes))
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
