"""`profile`: where a program's time goes, as measured or as estimated."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from ..base.errors import in_bytes
from ..base.origin import Origin
from ..codegen.backends import machine_for
from ..dsl.ir.kernel import Kernel
from ..graph.computation import Computation
from ..runtime.building import plan_for
from ..schedules.machine import Machine
from ..schedules.records import winners
from ..tracing.function import as_function
from .estimate import estimated
from .rehearsal import Rehearsal
from .reports import Report, duration, table


@dataclass
class KernelTime:
    """The launches of one kernel from one line, in one call of the program."""

    name: str
    origin: Origin
    shape: tuple[int, ...]
    calls: int = 0
    seconds: float = 0.0
    share: float = 0.0
    flops: int = 0  # of contractions only
    bytes: int = 0
    # Only an estimate has these.
    launches: int = 0
    operations: int = 0  # all that it executes, also where it computes a product twice
    occupancy: float | None = None  # in its longest launch; None if that is a library's

    @classmethod
    def of(cls, kernel: Kernel) -> KernelTime:
        return cls(kernel.name, kernel.origin, max(kernel.outputs, key=lambda v: v.size).shape)

    @property
    def rate(self) -> str:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / self.seconds / 1e9:.1f} {unit}"


@dataclass(repr=False)
class Profile(Report):
    """Tells where a call's time goes. `kernels` has the slowest first, and `seconds` is their total."""

    kernels: list[KernelTime]
    seconds: float
    hardware: str
    launches: int
    is_estimate: bool = False  # and no measurement

    def _figures(self, k: KernelTime) -> dict[str, str]:
        if not self.is_estimate:
            return {"time": duration(k.seconds), "share": f"{k.share:.1%}", "rate": k.rate}
        return {
            "launches": str(k.launches),
            "operations": f"{k.operations / 1e9:,.2f} G",
            "bytes": in_bytes(k.bytes),
            "occupancy": "library" if k.occupancy is None else f"{k.occupancy:.0%}",
            "roofline": duration(k.seconds),
            "share": f"{k.share:.1%}",
        }

    def __rich__(self) -> Table:
        rows: list[tuple[Text | str, ...]] = [
            (
                Text(k.name),
                Text(str(list(k.shape))),
                str(k.calls),
                *self._figures(k).values(),
                Text(f"{Path(k.origin.file).name}:{k.origin.line}"),
            )
            for k in self.kernels
        ]
        caption = f"{duration(self.seconds)} in {self.launches} launches, on {self.hardware}"
        if self.is_estimate:
            caption = f"An estimate from nominal peaks, and no measurement: at least {caption}"
        figures = self._figures(self.kernels[0]) if self.kernels else {}
        return table(("kernel", "output", "calls", *figures, "source"), rows, caption)


def profile(f: Callable[..., Any], *args: Any, target: Any = None, **kwargs: Any) -> Profile:
    """Time each kernel of `f(*args)`, where it runs in the program. No state changes.

    The result prints as a table, and has the same figures as attributes.

    >>> report = eg.profile(lambda x: x * 2, eg.ones(3))
    >>> [(kernel.name, kernel.calls, kernel.share) for kernel in report.kernels]
    [('mul', 1, 1.0)]

    `target` can name a GPU that the tensors are not on. Then nothing runs, and the times are estimates.

    >>> report = eg.profile(lambda x: x * 2, eg.ones(1024), target="nvidia/nvidia-h100")
    >>> report.is_estimate, report.kernels[0].operations, report.kernels[0].bytes
    (True, 1024, 8192)
    """
    if target is not None:
        traced, machine = as_function(f).specialize(args, kwargs)[0], machine_for(target)
        if machine != traced.device.machine:
            return _estimated(traced.computation, machine)
    return _measured(Rehearsal(f, args, kwargs))


def _measured(rehearsal: Rehearsal) -> Profile:
    machine, rows = rehearsal.device.machine, dict[tuple[str, Origin], KernelTime]()
    timings = rehearsal.timings(rehearsal.build(winners(machine)), runs=3)
    for number, seconds in timings.by_launch.items():
        kernel, calls = timings.kernels[number], timings.counts[number]
        row = rows.setdefault((kernel.key, kernel.origin), KernelTime.of(kernel))
        row.calls += calls
        row.seconds += seconds
        row.flops += calls * kernel.flops
        row.bytes += calls * sum(value.nbytes for value in kernel.arguments)
    return _report(rows.values(), machine, timings.counts.total())


def _estimated(computation: Computation, machine: Machine) -> Profile:
    variants, rows = winners(machine), dict[tuple[str, Origin], KernelTime]()
    for batch in estimated(plan_for(computation, machine, variants), machine, variants):
        kernel, repeats = batch.kernel, batch.repeats
        row = rows.setdefault((kernel.key, kernel.origin), KernelTime.of(kernel))
        row.calls += repeats * batch.count
        row.flops += repeats * batch.count * kernel.flops
        for launch in sorted(batch.launches, key=lambda launch: launch.seconds):
            row.launches += repeats
            row.seconds += repeats * launch.seconds
            row.operations += repeats * launch.operations
            row.bytes += repeats * launch.bytes
            row.occupancy = launch.occupancy
    launches = sum(row.launches for row in rows.values())
    return replace(_report(rows.values(), machine, launches), is_estimate=True)


def _report(rows: Collection[KernelTime], machine: Machine, launches: int) -> Profile:
    total = sum(row.seconds for row in rows)
    for row in rows:
        row.share = row.seconds and row.seconds / total
    return Profile(sorted(rows, key=lambda row: -row.seconds), total, str(machine), launches)
