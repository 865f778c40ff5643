"""`profile`: where a program's time goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from ..base.origin import Origin
from ..schedules.records import winners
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

    def __rich__(self) -> Table:
        rows = [
            (
                Text(k.name),
                Text(str(list(k.shape))),
                str(k.calls),
                duration(k.seconds),
                f"{k.share:.1%}",
                k.rate,
                Text(f"{Path(k.origin.file).name}:{k.origin.line}"),
            )
            for k in self.kernels
        ]
        launches = sum(k.calls for k in self.kernels)
        caption = f"{duration(self.seconds)} in {launches} launches, on {self.hardware}"
        return table(
            ("kernel", "output", "calls", "time", "share", "rate", "source"), rows, caption
        )


def profile(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of `f(*args)`, where it runs in the program. No state changes.

    The result prints as a table, and has the same figures as attributes.

    >>> report = eg.profile(lambda x: x * 2, eg.ones(3))
    >>> [(kernel.name, kernel.calls, kernel.share) for kernel in report.kernels]
    [('mul', 1, 1.0)]
    """
    rehearsal = Rehearsal(f, args, kwargs)
    machine = rehearsal.device.machine
    timings = rehearsal.timings(rehearsal.build(winners(machine)), runs=3)
    total = sum(timings.by_launch.values())
    rows: dict[tuple[str, Origin], KernelTime] = {}
    for number, seconds in timings.by_launch.items():
        kernel, calls = timings.kernels[number], timings.counts[number]
        shape = max(kernel.outputs, key=lambda value: value.size).shape
        row = rows.setdefault(
            (kernel.key, kernel.origin), KernelTime(kernel.name, kernel.origin, shape)
        )
        row.calls += calls
        row.seconds += seconds
        row.share += seconds / total
        row.flops += calls * kernel.flops
        row.bytes += calls * sum(value.nbytes for value in kernel.arguments)
    return Profile(sorted(rows.values(), key=lambda row: -row.seconds), total, str(machine))
