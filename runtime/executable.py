"""Runs a plan: its kernels in order, on the caller's memory and one arena."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..codegen.binary import Binary
from ..codegen.cache import Request, binaries
from ..dsl.dtypes import DType
from ..dsl.kernel import Kernel
from ..dsl.values import Part, Scan, Value
from ..graph.memory import Home, aligned
from ..graph.ordering import Job
from ..graph.plan import Computation, Plan, live_results, make_plan
from ..schedules.machine import Machine
from ..schedules.records import DEFAULT, Variant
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


def plan_for(computation: Computation, variants: Mapping[str, Variant]) -> Plan:
    """TVM's stock schedules may use an output as scratch, so those kernels cannot work in place."""
    return make_plan(computation, {key for key, variant in variants.items() if variant.trace})


def kernel_jobs(plan: Plan) -> Iterator[tuple[Job, Plan, Kernel]]:
    """Each job that is a kernel, in order, with the plan that it is in."""
    for job in plan.jobs:
        if isinstance(job.task, Scan):
            yield from kernel_jobs(plan.bodies[job.task])
        else:
            yield job, plan, job.task


def requests_for(
    plan: Plan, machine: Machine, variants: Mapping[str, Variant]
) -> dict[Job, Request]:
    requests = {}
    for job, owner, kernel in kernel_jobs(plan):
        first: dict[Home, int] = {}
        shared = ((k, first.setdefault(owner.homes[v], k)) for k, v in enumerate(kernel.arguments))
        aliases = tuple((k, other) for k, other in shared if k != other)
        requests[job] = Request(kernel, machine, variants.get(kernel.key, DEFAULT), aliases)
    return requests


@dataclass(frozen=True)
class Launch:
    """`run` takes the address of the job's own entries in the table, which begin at byte `start`."""

    run: Callable[[int], None]
    start: int
    number: int  # its place among the program's kernels


# Is handed each kernel's launch and the address of its entries, and must run it.
Observer = Callable[[Launch, int], None]


class Executable:
    """It holds no graph, only addresses: entry `k` of the table is `bases[slots[k]] + offsets[k]`."""

    def __init__(self, plan: Plan, compiled: Mapping[Job, tuple[int, Binary]]) -> None:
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
            if isinstance(job.task, Scan):
                loop = _Loop(job.task, job.writes, Executable(plan.bodies[job.task], compiled))
                launch, needed = Launch(loop, start * _POINTER, -1), loop.workspace_bytes
            else:
                number, binary = compiled[job]
                self._binaries.append(binary)
                launch, needed = (
                    Launch(binary.function, start * _POINTER, number),
                    binary.workspace_bytes,
                )
            self.launches.append(launch)
            workspace = max(workspace, needed)
        self.arena_bytes = plan.arena_bytes + aligned(workspace)
        self._checked_after = plan.checked_after
        self._flags = [enter(check.flag) for check in plan.computation.checks]
        self._copies = [(enter(old, new), old.nbytes) for old, new in plan.copies]
        self._slots, self._offsets = np.array(entries, np.int64).reshape(-1, 2).T.copy()

    @classmethod
    def of(cls, plan: Plan, machine: Machine, variants: Mapping[str, Variant]) -> Executable:
        requests = requests_for(plan, machine, variants)
        return cls(
            plan, dict(zip(requests, enumerate(binaries(list(requests.values()))), strict=True))
        )

    def run(
        self, addresses: Sequence[int], arena: int | None = None, observer: Observer | None = None
    ) -> int | None:
        """Run on the inputs' and outputs' addresses. Returns the number of a check that failed."""
        bases = np.array([*addresses, _arena.address(self.arena_bytes) if arena is None else arena])
        table = bases[self._slots] + self._offsets
        _launch_all(self.launches[: self._checked_after], address_of(table), observer)
        for number, entry in enumerate(self._flags):
            if ctypes.c_bool.from_address(int(table[entry])).value:
                return number
        _launch_all(self.launches[self._checked_after :], address_of(table), observer)
        for entry, size in self._copies:
            ctypes.memmove(int(table[entry]), int(table[entry + 1]), size)
        return None


def _launch_all(launches: Sequence[Launch], table: int, observer: Observer | None) -> None:
    for launch in launches:
        if observer is None:
            launch.run(table + launch.start)
        elif isinstance(launch.run, _Loop):
            launch.run(table + launch.start, observer)
        else:
            observer(launch, table + launch.start)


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

    def __call__(self, table: int, observer: Observer | None = None) -> None:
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
            self._body.run(
                [*carries, *slices, *shared, *buffers[step % 2], *rows], workspace, observer
            )
            carries = buffers[step % 2]
        for position, entry, size in self._last:
            ctypes.memmove(entries[entry], carries[position], size)
