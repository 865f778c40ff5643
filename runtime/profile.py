"""`profile`: where a program's time goes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from ..dsl.kernel import Kernel
from ..dsl.origin import Origin
from ..dsl.values import Scan
from ..graph.ordering import Job
from ..graph.plan import Plan, make_plan
from ..schedules.machine import host
from .executable import Executable
from .function import as_function
from .reports import Report, duration, table
from .storage import Cell

_LEAST_RUNS = 3
_LEAST_SECONDS = 0.3


class Rehearsal:
    """A call, set up to be run again and again on copies of the state that it would change."""

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.traced, arguments = as_function(f).traced(args, kwargs)
        self.plan = make_plan(self.traced.computation)
        self._inputs = self.traced.rehearsal_cells(arguments)
        originals = self.traced.input_cells(arguments)
        self._state = {k: originals[k].array for k in self.traced.written}
        self._outputs = [
            Cell.empty(value.shape, value.dtype) for value in self.traced.computation.outputs
        ]

    def run(
        self, executable: Executable, around: Callable[[Callable[[], None]], None] | None = None
    ) -> float:
        """Returns the seconds that it took."""
        addresses = [cell.address for cell in (*self._inputs, *self._outputs)]
        start = time.perf_counter()
        failed = executable.run(addresses, around=around)
        seconds = time.perf_counter() - start
        self.traced.raise_for(failed)
        return seconds

    def reset(self) -> None:
        """Put the state back, for a program whose next call would fault or do other work."""
        for k, array in self._state.items():
            self._inputs[k].array[...] = array  # type: ignore[index]

    def job_seconds(
        self, executable: Executable, seconds: float = _LEAST_SECONDS, runs: int = _LEAST_RUNS
    ) -> list[float]:
        """The median time of each job."""
        samples: list[list[float]] = []

        def timed(launch: Callable[[], None]) -> None:
            start = time.perf_counter()
            launch()
            samples[-1].append(time.perf_counter() - start)

        deadline = time.perf_counter() + seconds
        while len(samples) < runs or time.perf_counter() < deadline:
            samples.append([])
            self.reset()
            self.run(executable, timed)
        return [float(median) for median in np.median(samples, axis=0)]


def kernel_calls(job: Job, plan: Plan) -> Iterator[tuple[Job, Plan, int]]:
    """The kernel jobs that a job comes to, each with its plan and how many times it runs."""
    if not isinstance(job.task, Scan):
        yield job, plan, 1
        return
    body = plan.bodies[job.task]
    for inner in body.jobs:
        for kernel_job, owner, count in kernel_calls(inner, body):
            yield kernel_job, owner, count * job.task.length


@dataclass
class KernelTime:
    """The launches of one kernel from one line. A scan counts as one kernel."""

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
    """`kernels` has the slowest first. `seconds` is their total for one call."""

    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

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
        caption = f"{duration(self.seconds)} in {launches} launches, on {host().threads} threads"
        return table(
            ("kernel", "output", "calls", "time", "share", "rate", "source"), rows, caption
        )


def profile(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of `f(*args)`, where it runs in the program. No state changes."""
    rehearsal = Rehearsal(f, args, kwargs)
    plan, executable = rehearsal.plan, rehearsal.traced.executable
    rehearsal.run(executable)
    rows: dict[object, KernelTime] = {}
    for job, seconds in zip(plan.jobs, rehearsal.job_seconds(executable), strict=True):
        task = job.task
        is_kernel = isinstance(task, Kernel)
        name = task.name if isinstance(task, Kernel) else f"scan in {task.origin.label}"
        key = (task.key if is_kernel else task, task.origin)  # type: ignore[union-attr]
        row = rows.setdefault(
            key, KernelTime(name, task.origin, max(job.writes, key=lambda v: v.size).shape)
        )
        row.calls, row.seconds = row.calls + 1, row.seconds + seconds
        for inner, _, count in kernel_calls(job, plan):
            assert isinstance(inner.task, Kernel)
            row.flops += count * inner.task.flops
            row.bytes += count * sum(value.nbytes for value in inner.task.arguments)
    result = Profile(sorted(rows.values(), key=lambda row: -row.seconds))
    total = result.seconds
    for row in result.kernels:
        row.share = row.seconds / total
    return result
