"""Runs a compiled plan: its kernels in order, on the caller's memory and one arena."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from ..dsl.ir.primitives import Array
from .launch_list import LaunchList, ScanLaunches

POINTER = 8

# A loaded kernel. It takes the address of a table of addresses: its arguments', then its workspace's.
KernelFunction = Callable[[int], None]


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def writable_address(array: Array) -> int:
    """Several times faster, for an array that is contiguous, writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


@dataclass(frozen=True)
class CompiledPlan:
    """All that it takes to run a plan, and nothing of its graph. A saved program holds this."""

    launch_list: LaunchList
    binaries: Sequence[Any]  # by kernel number
    copiers: Mapping[int, Any]  # by the bytes that they copy, where copies are kernels


@dataclass(frozen=True)
class Launch:
    """`run` takes the address of the job's own entries in the table, which begin at byte `start`."""

    run: KernelFunction
    start: int
    number: int  # its place among the program's kernels


# Is handed each kernel's launch and the address of its entries, and must run it.
Observer = Callable[[Launch, int], None]


@dataclass(frozen=True)
class Executable:
    """A compiled plan that a device has loaded.

    `run` takes the addresses of the inputs and outputs, that of an arena (or None, for the device's
    own) and an observer. It returns the number of a check that failed.
    """

    compiled: CompiledPlan  # this keeps its binaries in the cache of those that are in use
    run: Callable[[Sequence[int], int | None, Observer | None], int | None]


class HostLauncher:
    """Goes through a launch list in Python, and calls one kernel after another.

    `functions` has each kernel by its number. `copy` takes a target, a source and a size, and
    `arena` gives the address of an arena with so many bytes.
    """

    def __init__(
        self,
        launch_list: LaunchList,
        functions: Sequence[KernelFunction],
        copy: Callable[[int, int, int], None],
        arena: Callable[[int], int],
    ) -> None:
        self.copy, self._arena, self.arena_bytes = copy, arena, launch_list.arena_bytes
        launches = [
            Launch(functions[task], first * POINTER, task)
            if isinstance(task, int)
            else Launch(
                _Loop(task, count, HostLauncher(task.body, functions, copy, arena)),
                first * POINTER,
                -1,
            )
            for first, count, task in launch_list.jobs
        ]
        self._before_checks = launches[: launch_list.checked_after]
        self._after_checks = launches[launch_list.checked_after :]
        self._flags, self._copies = launch_list.flags, launch_list.copies
        self._slots, self._offsets = np.array(launch_list.entries, np.int64).reshape(-1, 2).T.copy()

    def run(
        self, addresses: Sequence[int], arena: int | None = None, observer: Observer | None = None
    ) -> int | None:
        """Run on the inputs' and outputs' addresses. Returns the number of a check that failed."""
        arena = self._arena(self.arena_bytes) if arena is None else arena
        table = np.array([*addresses, arena], np.int64)[self._slots]
        table += self._offsets
        start = writable_address(table) if len(table) else 0
        _launch_all(self._before_checks, start, observer)
        for number, entry in enumerate(self._flags):
            if ctypes.c_bool.from_address(int(table[entry])).value:
                return number
        _launch_all(self._after_checks, start, observer)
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

    def __init__(self, scan: ScanLaunches, entries: int, body: HostLauncher) -> None:
        self._scan, self._table, self._body = scan, ctypes.c_int64 * entries, body
        starts = list(accumulate(2 * scan.carry_bytes, initial=body.arena_bytes))
        count = len(scan.carry_bytes)
        self._buffers = starts[:count], starts[count:-1]

    def __call__(self, table: int, observer: Observer | None = None) -> None:
        scan, entries = self._scan, list(self._table.from_address(table))
        workspace, count = entries[-1], len(scan.carry_bytes)
        buffers = [[workspace + offset for offset in side] for side in self._buffers]
        carries = entries[:count]
        sequences = list(zip(entries[count:], scan.slice_bytes, strict=False))
        shared = entries[count + len(sequences) : scan.inputs]
        stacks = [(entries[entry], size) for entry, size in scan.stacks]
        for step in range(scan.length)[:: -1 if scan.reverse else 1]:
            slices, rows = (
                [start + step * size for start, size in group] for group in (sequences, stacks)
            )
            self._body.run(
                [*carries, *slices, *shared, *buffers[step % 2], *rows], workspace, observer
            )
            carries = buffers[step % 2]
        for position, entry, size in scan.last:
            self._body.copy(entries[entry], carries[position], size)
