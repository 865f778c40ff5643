"""Runs a compiled plan on a GPU, as one CUDA graph.

Kernels find their memory through a table on the device, so the graph stays the same whatever the
addresses of a call are. A call uploads the table, if it has changed, and launches the graph.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from ...codegen.cache import on_all_cores
from ...codegen.cuda.binary import CudaBinary
from ...dsl.ir.dtypes import INT64, DType
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Shape
from ..executable import POINTER, CompiledPlan, HostLauncher, KernelFunction, Launch, Observer
from ..launch_list import LaunchList, ScanLaunches

_OFFSET_BITS = 44  # of a stand-in address; the rest says which of a call's arrays it is in


def _entry_counts(launch_list: LaunchList) -> Iterator[int]:
    """For each kernel, by its number."""
    for _, count, task in launch_list.jobs:
        yield from _entry_counts(task.body) if isinstance(task, ScanLaunches) else (count,)


class _Gpu(Protocol):
    """What a launcher needs of its device."""

    lock: Any

    def allocate(self, shape: Shape, dtype: DType) -> tuple[Any, int]: ...
    def arena(self, size: int) -> int: ...
    def write(self, address: int, array: Array) -> None: ...
    def kernel(self, binary: CudaBinary) -> KernelFunction: ...
    def graph(self, launches: Sequence[tuple[Any, int]]) -> Callable[[], None]: ...


class GraphLauncher:
    def __init__(self, compiled: CompiledPlan, device: _Gpu) -> None:
        """Walks the launch list once on the host, with stand-in addresses, which unrolls every scan."""
        launch_list, binaries, copiers = compiled.launch_list, compiled.binaries, compiled.copiers
        self._device, self.arena_bytes = device, launch_list.arena_bytes
        # Each has a kernel's number, its code and its first entry.
        calls: list[tuple[int, CudaBinary, int]] = []
        entries: list[int] = []

        def record(number: int, count: int, table: int) -> None:
            calls.append((number, binaries[number], len(entries)))
            entries.extend((ctypes.c_int64 * count).from_address(table))

        def record_copy(to: int, source: int, nbytes: int) -> None:
            calls.append((-1, copiers[nbytes], len(entries)))
            entries.extend((source, to, 0))

        recorders = [partial(record, *kernel) for kernel in enumerate(_entry_counts(launch_list))]
        *addresses, arena = (slot << _OFFSET_BITS for slot in range(launch_list.arrays))
        HostLauncher(launch_list, recorders, record_copy, device.arena).run(addresses, arena)

        self._slots, self._offsets = np.divmod(np.array(entries, np.int64), 1 << _OFFSET_BITS)
        distinct = list(dict.fromkeys(binary for _, binary, _ in calls))
        kernels = dict(zip(distinct, on_all_cores(device.kernel, distinct), strict=True))
        self._calls = [
            (number, kernels[binary], first * POINTER) for number, binary, first in calls
        ]
        self._table_memory, self._table = device.allocate((len(entries),), INT64)
        self._uploaded: list[int] = []

    @cached_property
    def _launch_graph(self) -> Callable[[], None]:
        return self._device.graph([(kernel, self._table + at) for _, kernel, at in self._calls])

    def run(
        self, addresses: Sequence[int], arena: int | None = None, observer: Observer | None = None
    ) -> None:
        """Queue the work. Its checks, if it has any, are part of the plan."""
        device = self._device
        with device.lock:
            bases = [*addresses, device.arena(self.arena_bytes) if arena is None else arena]
            if bases != self._uploaded:
                device.write(self._table, np.array(bases, np.int64)[self._slots] + self._offsets)
                self._uploaded = bases
            if observer is None and len(self._calls) > 1:
                self._launch_graph()
                return
            for number, kernel, start in self._calls:
                if observer is None or number < 0:
                    kernel(self._table + start)
                else:
                    observer(Launch(kernel, start, number), self._table + start)
