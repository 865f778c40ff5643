"""Runs a plan: its kernels in order, on the caller's memory and one arena."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..codegen.cache import Binary, Request, binaries
from ..dsl.dtypes import DType
from ..dsl.kernel import Kernel
from ..dsl.values import Part, Scan, Value
from ..graph.memory import aligned
from ..graph.ordering import Job
from ..graph.plan import Plan, live_results
from ..schedules.machine import Machine
from .storage import address_of, allocate

_POINTER = 8


class _Arena(threading.local):
    """All programs on a thread share one arena, as nothing in it outlives a call."""

    size = -1

    def address(self, size: int) -> int:
        if size > self.size:
            self.memory, self.size = None, -1  # free the old one first
            self.memory, self.start = allocate((size,), DType.uint8)
            self.size = size
        return self.start


_arena = _Arena()


def request_for(job: Job, plan: Plan, machine: Machine) -> Request:
    kernel = job.task
    assert isinstance(kernel, Kernel)
    homes = [plan.homes[value] for value in kernel.arguments]
    aliases = tuple(
        (k, homes.index(home)) for k, home in enumerate(homes) if homes.index(home) != k
    )
    return Request(kernel, machine, (), aliases)


def requests_for(plan: Plan, machine: Machine) -> dict[Job, Request]:
    requests: dict[Job, Request] = {}
    for job in plan.jobs:
        if isinstance(job.task, Scan):
            requests |= requests_for(plan.bodies[job.task], machine)
        else:
            requests[job] = request_for(job, plan, machine)
    return requests


@dataclass(frozen=True)
class Launch:
    """`run` takes the address of the job's own entries in the table, which begin at byte `start`."""

    run: Callable[[int], None]
    start: int


class Executable:
    """It holds no graph, only addresses: entry `k` of the table is `bases[slots[k]] + offsets[k]`."""

    def __init__(self, plan: Plan, compiled: dict[Job, Binary]) -> None:
        arena_slot = len(plan.computation.inputs) + len(plan.computation.outputs)
        entries: list[tuple[int, int]] = []

        def enter(*values: Value) -> int:
            start = len(entries)
            for home in map(plan.homes.__getitem__, values):
                entries.append(
                    (arena_slot, home.offset) if home.external is None else (home.external, 0)
                )
            return start

        self.launches: list[Launch] = []
        self._binaries: list[Binary] = []
        workspace = 0
        for job in plan.jobs:
            start = enter(*job.reads, *job.writes)
            entries.append((arena_slot, plan.arena_bytes))
            run: Callable[[int], None]
            if isinstance(job.task, Scan):
                run = loop = _Loop(
                    job.task, job.writes, Executable(plan.bodies[job.task], compiled)
                )
                workspace = max(workspace, loop.workspace_bytes)
            else:
                self._binaries.append(compiled[job])
                run, workspace = (
                    compiled[job].function,
                    max(workspace, compiled[job].workspace_bytes),
                )
            self.launches.append(Launch(run, start * _POINTER))
        self.arena_bytes = plan.arena_bytes + aligned(workspace)
        self._checked_after = plan.checked_after
        self._flags = [enter(check.flag) for check in plan.computation.checks]
        self._copies = [(enter(old, new), old.nbytes) for old, new in plan.copies]
        self._slots, self._offsets = np.array(entries, np.int64).reshape(-1, 2).T.copy()

    @classmethod
    def of(cls, plan: Plan, machine: Machine) -> Executable:
        requests = requests_for(plan, machine)
        return cls(plan, dict(zip(requests, binaries(list(requests.values())), strict=True)))

    def run(
        self,
        addresses: Sequence[int],
        arena: int | None = None,
        around: Callable[[Callable[[], None]], None] | None = None,
    ) -> int | None:
        """Run on the inputs' and outputs' addresses. Returns the number of a check that failed.

        `around` is handed each launch, to make it.
        """
        bases = np.array([*addresses, _arena.address(self.arena_bytes) if arena is None else arena])
        table = bases[self._slots] + self._offsets
        start, launches = address_of(table), self.launches
        for stretch in (launches[: self._checked_after], None, launches[self._checked_after :]):
            if stretch is None:
                for number, entry in enumerate(self._flags):
                    if ctypes.c_bool.from_address(int(table[entry])).value:
                        return number
            elif around is None:
                for launch in stretch:
                    launch.run(start + launch.start)
            else:
                for launch in stretch:
                    around(partial(launch.run, start + launch.start))
        for entry, size in self._copies:
            ctypes.memmove(int(table[entry]), int(table[entry + 1]), size)
        return None


class _Loop:
    """Runs a scan's body once per step. The carries go back and forth between two buffers."""

    def __init__(self, scan: Scan, parts: Sequence[Value], body: Executable) -> None:
        self._body, self._inputs, self._entries = (
            body,
            len(scan.inputs),
            len(scan.inputs) + len(parts) + 1,
        )
        self._steps = range(scan.length)[:: -1 if scan.reverse else 1]
        self._slice_bytes = [
            p.nbytes for p in scan.params[scan.carries : scan.carries + scan.sequences]
        ]
        entry = {p.position: self._inputs + k for k, p in enumerate(parts) if isinstance(p, Part)}
        self._stacks = [
            (entry[k], scan.results[k].nbytes) for k in live_results(scan, parts)[scan.carries :]
        ]
        self._last = [
            (k, entry[k], scan.results[k].nbytes) for k in range(scan.carries) if k in entry
        ]
        sizes = [aligned(result.nbytes) for result in scan.results[: scan.carries]]
        self._buffers = [
            [body.arena_bytes + side * sum(sizes) + sum(sizes[:k]) for k in range(len(sizes))]
            for side in (0, 1)
        ]
        self.workspace_bytes: int = body.arena_bytes + 2 * sum(sizes)

    def __call__(self, table: int) -> None:
        entries = list((ctypes.c_int64 * self._entries).from_address(table))
        workspace, count = entries[-1], len(self._buffers[0])
        buffers = [[workspace + offset for offset in side] for side in self._buffers]
        carries = entries[:count]
        sequences = list(zip(entries[count:], self._slice_bytes, strict=False))
        shared = entries[count + len(sequences) : self._inputs]
        stacks = [(entries[entry], size) for entry, size in self._stacks]
        for step in self._steps:
            slices, rows = (
                [start + step * size for start, size in group] for group in (sequences, stacks)
            )
            self._body.run([*carries, *slices, *shared, *buffers[step % 2], *rows], workspace)
            carries = buffers[step % 2]
        for position, entry, size in self._last:
            ctypes.memmove(entries[entry], carries[position], size)
