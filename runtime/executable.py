"""Runs a layout: its kernels in order, on the caller's memory and one arena."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ..dsl.ir.dtypes import DType
from .devices import CPU, address_of
from .launch_list import LaunchList, ScanLaunches

POINTER = 8


class _Arena(threading.local):
    """All programs on a thread share one arena, as nothing in it outlives a call."""

    size = -1

    def address(self, size: int) -> int:
        if size > self.size:
            self.memory, self.size = None, -1  # free the old one first
            self.memory, self.start = CPU.allocate((size,), DType.uint8)
            self.size = size
        return self.start


_arena = _Arena()


def arena_growth(size: int) -> int:
    """The bytes that this thread would have to add, to have an arena of that size."""
    return max(size - _arena.size, 0)


@dataclass(frozen=True)
class Launch:
    """`run` takes the address of the job's own entries in the table, which begin at byte `start`."""

    run: Callable[[int], None]
    start: int
    number: int  # its place among the program's kernels


# Is handed each kernel's launch and the address of its entries, and must run it.
Observer = Callable[[Launch, int], None]


class HostLauncher:
    """`functions` has each kernel by its number. `copy` takes a target, a source and a size."""

    def __init__(
        self,
        launch_list: LaunchList,
        functions: Sequence[Callable[[int], None]],
        copy: Callable[[int, int, int], None] = CPU.copy,
    ) -> None:
        self.copy, self.arena_bytes = copy, launch_list.arena_bytes
        launches = [
            Launch(functions[task], first * POINTER, task)
            if isinstance(task, int)
            else Launch(
                _Loop(task, count, HostLauncher(task.body, functions, copy)), first * POINTER, -1
            )
            for first, count, task in launch_list.jobs
        ]
        self._before_checks, self._after_checks = (
            launches[: launch_list.checked_after],
            launches[launch_list.checked_after :],
        )
        self._flags, self._copies = launch_list.flags, launch_list.copies
        self._slots, self._offsets = np.array(launch_list.entries, np.int64).reshape(-1, 2).T.copy()

    def run(
        self, addresses: Sequence[int], arena: int | None = None, observer: Observer | None = None
    ) -> int | None:
        """Run on the inputs' and outputs' addresses. Returns the number of a check that failed."""
        bases = np.array([*addresses, _arena.address(self.arena_bytes) if arena is None else arena])
        table = bases[self._slots] + self._offsets
        _launch_all(self._before_checks, address_of(table), observer)
        for number, entry in enumerate(self._flags):
            if ctypes.c_bool.from_address(int(table[entry])).value:
                return number
        _launch_all(self._after_checks, address_of(table), observer)
        for entry, size in self._copies:
            self.copy(int(table[entry]), int(table[entry + 1]), size)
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

    def __init__(self, launch_list: ScanLaunches, entries: int, body: HostLauncher) -> None:
        self._launch_list, self._table, self._body = launch_list, ctypes.c_int64 * entries, body
        starts = list(accumulate(2 * launch_list.carry_bytes, initial=body.arena_bytes))
        count = len(launch_list.carry_bytes)
        self._buffers = starts[:count], starts[count:-1]

    def __call__(self, table: int, observer: Observer | None = None) -> None:
        launch_list, entries = self._launch_list, list(self._table.from_address(table))
        workspace, count = entries[-1], len(launch_list.carry_bytes)
        buffers = [[workspace + offset for offset in side] for side in self._buffers]
        carries = entries[:count]
        sequences = list(zip(entries[count:], launch_list.slice_bytes, strict=False))
        shared = entries[count + len(sequences) : launch_list.inputs]
        stacks = [(entries[entry], size) for entry, size in launch_list.stacks]
        for step in range(launch_list.length)[:: -1 if launch_list.reverse else 1]:
            slices, rows = (
                [start + step * size for start, size in group] for group in (sequences, stacks)
            )
            self._body.run(
                [*carries, *slices, *shared, *buffers[step % 2], *rows], workspace, observer
            )
            carries = buffers[step % 2]
        for position, entry, size in launch_list.last:
            self._body.copy(entries[entry], carries[position], size)
