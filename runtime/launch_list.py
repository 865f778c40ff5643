"""A plan boiled down to numbers: which kernel runs next, and where its arguments are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.integers import rounded_up
from ..codegen.cache import Request
from ..dsl.ir.values import Part, Scan, Value
from ..graph.planning.memory import aligned
from ..graph.planning.plan import Plan, live_results
from ..schedules.machine import Machine
from ..schedules.records import DEFAULT, Variant
from .pins import with_pins


def requests_for(plan: Plan, machine: Machine, variants: Mapping[str, Variant]) -> list[Request]:
    """What to compile for each of `plan.kernels`. A kernel's number is its place in this list."""
    return with_pins(_requests(plan, machine, variants), plan.computation)


def _requests(plan: Plan, machine: Machine, variants: Mapping[str, Variant]) -> list[Request]:
    requests = []
    for job in plan.jobs:
        if isinstance(task := job.task, Scan):
            requests += _requests(plan.bodies[task], machine, variants)
            continue
        memory = [plan.storage[value] for value in task.arguments]
        first = {storage: k for k, storage in reversed(list(enumerate(memory)))}
        aliases = tuple(
            (k, first[storage]) for k, storage in enumerate(memory) if first[storage] < k
        )
        requests.append(
            Request(task, machine, variants.get(task.key, DEFAULT), aliases, job.shifted)
        )
    return requests


@dataclass(frozen=True)
class LaunchList:
    """A call fills a table: each entry is the address of one of its arrays, plus an offset.

    The arrays are the inputs, the outputs, and last the arena.
    """

    arrays: int
    arena_bytes: int
    entries: list[tuple[int, int]]
    # Each job has its first entry, the number of its entries, and a kernel's number or a scan.
    jobs: list[tuple[int, int, int | ScanLaunches]]
    checked_after: int  # the checks' flags are read after this many jobs
    flags: list[int]  # the entry of each check
    copies: list[tuple[int, int]]  # the entry to copy to, from the next one, and how many bytes
    beside: Sequence[int] = ()  # the jobs that may run at the same time as the one before
    fitted: Sequence[int] = ()  # the arrays whose sizes change, but which need no room to spare

    @classmethod
    def of(cls, plan: Plan, workspaces: Sequence[int]) -> LaunchList:
        """`workspaces` has the bytes that each kernel needs for itself."""
        return _launch_list(plan, iter(enumerate(workspaces)))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> LaunchList:
        """The inverse of `dataclasses.asdict`."""

        def job(task: Any) -> int | ScanLaunches:
            if isinstance(task, int):
                return task
            return ScanLaunches(**task | {"body": cls.from_dict(task["body"])})

        jobs = [(first, count, job(task)) for first, count, task in fields["jobs"]]
        return cls(**{**fields, "jobs": jobs})

    def copied_sizes(self) -> set[int]:
        sizes = {size for _, size in self.copies}
        for _, _, task in self.jobs:
            if isinstance(task, ScanLaunches):
                sizes |= {size for _, _, size in task.last} | task.body.copied_sizes()
        return sizes


@dataclass(frozen=True)
class ScanLaunches:
    """A scan. Its entries are the carries, the sequences, what all steps see, and then its results."""

    body: LaunchList
    length: int
    reverse: bool
    inputs: int
    carry_bytes: list[int]
    slice_bytes: list[int]  # of each sequence, for one step
    stacks: list[tuple[int, int]]  # the entry of a stacked output, and its bytes for one step
    last: list[tuple[int, int, int]]  # a carry whose last value is wanted, its entry, and its bytes

    @property
    def workspace_bytes(self) -> int:
        return self.body.arena_bytes + 2 * sum(self.carry_bytes)


def _launch_list(plan: Plan, kernels: Iterator[tuple[int, int]]) -> LaunchList:
    arena = len(plan.computation.inputs) + len(plan.computation.outputs)
    entries: list[tuple[int, int]] = []

    def enter(*values: Value) -> int:
        stretches = map(plan.storage.__getitem__, values)
        entries.extend(
            (arena, stretch.offset) if stretch.external is None else (stretch.external, 0)
            for stretch in stretches
        )
        return len(entries) - len(values)

    jobs: list[tuple[int, int, int | ScanLaunches]] = []
    workspace = taken = 0
    for job in plan.jobs:
        first = enter(*job.reads, *job.writes)
        for k, shift in enumerate(job.offsets, first):
            entries[k] = entries[k][0], entries[k][1] + shift
        taken = rounded_up(taken, plan.limits.alignment) if job.is_beside else 0
        entries.append((arena, plan.arena_bytes + taken))
        task: int | ScanLaunches
        if isinstance(job.task, Scan):
            task = _scan_launches(
                job.task, job.writes, _launch_list(plan.bodies[job.task], kernels)
            )
            needed = task.workspace_bytes
        else:
            task, needed = next(kernels)
        jobs.append((first, len(entries) - first, task))
        taken += needed
        workspace = max(workspace, taken)
    flags = [enter(check.flag) for check in plan.computation.checks]
    copies = [(enter(old, new), old.nbytes) for old, new in plan.copies]
    arena_bytes = plan.arena_bytes + aligned(workspace)
    beside = [k for k, job in enumerate(plan.jobs) if job.is_beside]
    return LaunchList(
        arena + 1,
        arena_bytes,
        entries,
        jobs,
        plan.checked_after,
        flags,
        copies,
        beside,
        plan.fitted,
    )


def _scan_launches(scan: Scan, parts: Sequence[Value], body: LaunchList) -> ScanLaunches:
    inputs, results = len(scan.inputs), scan.results
    entry = {part.position: inputs + k for k, part in enumerate(parts) if isinstance(part, Part)}
    return ScanLaunches(
        body,
        scan.length,
        scan.reverse,
        inputs,
        [aligned(result.nbytes) for result in results[: scan.carries]],
        [param.nbytes for param in scan.params[scan.carries : scan.carries + scan.sequences]],
        [(entry[k], results[k].nbytes) for k in live_results(scan, parts)[scan.carries :]],
        [(k, entry[k], results[k].nbytes) for k in range(scan.carries) if k in entry],
    )
