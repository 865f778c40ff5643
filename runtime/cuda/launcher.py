"""Runs a compiled plan on a GPU, as one CUDA graph.

Kernels find their memory through a table on the device, so the graph stays the same whatever the
addresses of a call are. A call uploads the table, if it has changed, and launches the graph.

The library's products do fix their addresses in a graph. Most operands stay put, as weights and the arena
do. A product with one that has moved is launched by itself from then on, between two graphs.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from ...codegen.cache import on_all_cores
from ...codegen.cuda.binary import CudaBinary
from ...dsl.ir.dtypes import INT64, DType
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Shape
from ..executable import POINTER, CompiledPlan, HostLauncher, Launch, Observer
from ..launch_list import LaunchList, ScanLaunches
from .context import Context, capture
from .kernels import GpuCall, GpuKernel, Graph

_OFFSET_BITS = 44  # of a stand-in address; the rest says which of a call's arrays it is in

_captured: set[GpuKernel] = set()  # another library's graph may launch these at any time


def _kernel_jobs(launch_list: LaunchList) -> Iterator[tuple[int, bool]]:
    """For each kernel, by its number: how many entries it has, and if it may run beside the one before."""
    beside = set(launch_list.beside)
    for position, (_, count, task) in enumerate(launch_list.jobs):
        if isinstance(task, ScanLaunches):
            yield from _kernel_jobs(task.body)
        else:
            yield count, position in beside


class _Gpu(Protocol):
    """What a launcher needs of its device."""

    lock: Any
    context: Context

    def allocate(self, shape: Shape, dtype: DType) -> tuple[Any, int]: ...
    def arena(self, size: int) -> int: ...
    def write(self, address: int, array: Array) -> None: ...
    def loaded(self, binary: CudaBinary) -> GpuKernel: ...


@dataclass(frozen=True, eq=False)
class _Job:
    number: int  # of its kernel, or -1 for a copy
    binary: CudaBinary
    entries: slice
    is_beside: bool = False
    tables: int = 1


class GraphLauncher:
    def __init__(self, compiled: CompiledPlan, device: _Gpu) -> None:
        """Walks the launch list once on the host, with stand-in addresses, which unrolls every scan."""
        launch_list, binaries, copiers = compiled.launch_list, compiled.binaries, compiled.copiers
        self._device, self.arena_bytes = device, launch_list.arena_bytes
        self._jobs: list[_Job] = []
        entries: list[int] = []

        def add(number: int, binary: CudaBinary, own: Sequence[int], is_beside: bool) -> None:
            span = slice(len(entries), len(entries) + len(own))
            self._jobs.append(_Job(number, binary, span, is_beside))
            entries.extend(own)

        def record(number: int, count: int, is_beside: bool, table: int) -> None:
            add(
                number, binaries[number], (ctypes.c_int64 * count).from_address(table)[:], is_beside
            )

        def record_copy(to: int, source: int, nbytes: int) -> None:
            add(-1, copiers[nbytes], (source, to, 0), False)

        recorders = [partial(record, k, *job) for k, job in enumerate(_kernel_jobs(launch_list))]
        *addresses, arena = (slot << _OFFSET_BITS for slot in range(launch_list.arrays))
        HostLauncher(launch_list, recorders, record_copy, device.arena).run(addresses, arena)

        self._slots, self._offsets = np.divmod(np.array(entries, np.int64), 1 << _OFFSET_BITS)
        distinct = list(dict.fromkeys(job.binary for job in self._jobs))
        self._kernels = dict(zip(distinct, on_all_cores(device.loaded, distinct), strict=True))
        self._batches = _batched(self._jobs)
        self._bases: list[int] = []  # of the call whose table is on the device
        self._entries = self._offsets
        self._loose: set[_Job] = set()  # the products that stay out of graphs
        self._fixed = self._fixed_entries = self._slots[
            :0
        ]  # which the graphs have fixed, and to what
        self._pieces: list[Callable[[], None]] = []

    @cached_property
    def _table(self) -> tuple[Any, int]:
        return self._device.allocate(self._slots.shape, INT64)

    def _call(self, job: _Job, table: int, entries: Array) -> GpuCall:
        start = table + job.entries.start * POINTER
        return GpuCall(self._kernels[job.binary], start, entries[job.entries].tolist(), job.tables)

    def _launch_alone(self, job: _Job, _: int = 0) -> None:
        self._call(job, self._table[1], self._entries).launch()

    def _filled(self, table: int, bases: Sequence[int]) -> Array:
        entries: Array = np.array(bases, np.int64)[self._slots] + self._offsets
        self._device.write(table, entries)
        return entries

    def _fixed_by(self, job: _Job) -> list[int]:
        product, own = job.binary.product, range(job.entries.start, job.entries.stop)
        return [own[position] for position in product.positions] if product else []

    def _record_graphs(self) -> None:
        """Make the graphs, unless those that there are have the right addresses."""
        is_same = self._entries[self._fixed] == self._fixed_entries
        if self._pieces and is_same.all():
            return
        arena = len(self._bases) - 1
        moved = set(self._fixed[~is_same & (self._slots[self._fixed] != arena)].tolist())
        self._loose.update(job for job in self._batches if moved.intersection(self._fixed_by(job)))
        pieces: list[Callable[[], None]] = []
        for is_loose, group in itertools.groupby(self._batches, self._loose.__contains__):
            jobs = list(group)
            if is_loose or len(jobs) == 1:
                self._loose.update(jobs)
                pieces += [partial(self._launch_alone, job) for job in jobs]
            else:
                calls = [self._call(job, self._table[1], self._entries) for job in jobs]
                pieces.append(Graph(self._device.context, calls).launch)
        fixed = [k for job in self._batches if job not in self._loose for k in self._fixed_by(job)]
        self._pieces, self._fixed = pieces, np.array(fixed, np.int64)
        self._fixed_entries = self._entries[self._fixed]

    def run(
        self, addresses: Sequence[int], arena: int | None = None, observer: Observer | None = None
    ) -> None:
        """Queue the work. Its checks, if it has any, are part of the plan."""
        device = self._device
        with device.lock:
            if recording := capture.get():
                self._add_to_graph(addresses, recording.stream)
                return
            bases = [*addresses, device.arena(self.arena_bytes) if arena is None else arena]
            if bases != self._bases:
                self._entries, self._bases = self._filled(self._table[1], bases), bases
            if observer is None:
                self._record_graphs()
                for piece in self._pieces:
                    piece()
                return
            for job in self._jobs:
                start = job.entries.start * POINTER
                if job.number < 0:
                    self._launch_alone(job)
                else:
                    launch = Launch(partial(self._launch_alone, job), start, job.number)
                    observer(launch, self._table[1] + start)

    def _add_to_graph(self, addresses: Sequence[int], stream: int) -> None:
        """Another library's graph gets a table and an arena of its own."""
        sizes = self._slots.nbytes, self.arena_bytes
        owned = [self._device.allocate((size,), DType.uint8) for size in sizes]
        (_, table), (_, arena) = owned
        entries = self._filled(table, [*addresses, arena])
        _captured.update(self._kernels.values())
        for job in self._batches:
            self._call(job, table, entries).launch(stream)


def _batched(jobs: Sequence[_Job]) -> list[_Job]:
    """With one launch for neighbours that run the same code of ours, and may do so side by side."""
    batches: list[_Job] = []
    for job in jobs:
        if job.is_beside and job.binary is batches[-1].binary and not job.binary.product:
            batches[-1] = replace(batches[-1], tables=batches[-1].tables + 1)
        else:
            batches.append(job)
    return batches
