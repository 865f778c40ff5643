"""What `tune` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from rich.table import Table
from rich.text import Text

from ...base.plots import saved_figure
from ...schedules.records import DEFAULT, Variant
from ..reports import Report, duration, table


@dataclass
class TunedKernel:
    """One row of a `Tuning`. Its times are per call of the program, summed over the kernel's launches."""

    name: str
    key: str
    shape: tuple[int, ...]
    variant: Variant = DEFAULT  # the one that it runs now
    flops: int = 0
    share: float = 0.0
    before: float = 0.0
    after: float = 0.0
    trials: int = 0
    had_record: bool = False  # one applied to it when tuning began
    seeds: int = 0  # how many records for other kernels were tried first
    failures: list[str] = field(default_factory=list)  # why each skipped candidate was skipped
    error: str = ""  # why its search could not go on

    @property
    def start(self) -> str:
        return ", ".join(["record"] * self.had_record + [f"{self.seeds} seeds"] * bool(self.seeds))


@dataclass(repr=False)
class Tuning(Report):
    """Tells what `tune` gained, and prints as a table of its `kernels`.

    `before` and `after` are seconds per call, from running both programs in turns at the end.
    """

    before: float
    after: float
    kernels: list[TunedKernel]
    seconds: float = 0.0
    # Pairs of the time spent on tuning, and the time per call that was estimated then.
    history: list[tuple[float, float]] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)  # the choices of passes that it has changed
    rewrite_trials: int = 0

    def __rich__(self) -> Table:
        rows = [
            (
                Text(k.name),
                Text(str(list(k.shape))),
                f"{k.share:.1%}",
                duration(k.before),
                duration(k.after),
                f"{k.flops / k.after / 1e9:.0f}" if k.flops else "",
                str(k.trials),
                k.start,
            )
            for k in self.kernels
            if k.trials or k.share >= 0.01
        ]
        change = f"{duration(self.before)} -> {duration(self.after)}"
        caption = f"{change} per call, after {self.seconds:.0f} s of tuning"
        if self.rewrite_trials:
            won = ", ".join(self.rewrites) or "none"
            caption += f"\nOf {self.rewrite_trials} other plans, these won: {won}"
        caption += "".join(f"\n{k.name} was left: {k.error}" for k in self.kernels if k.error)
        return table(
            ("kernel", "output", "share", "before", "after", "GFLOP/s", "trials", "from"),
            rows,
            caption,
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the best time against the time spent tuning, as PNG, SVG or PDF."""
        points = [*self.history, (self.seconds, self.history[-1][1])]
        with saved_figure(path, (6, 3.5)) as axes:
            axes.step(
                [t for t, _ in points],
                [1e3 * best for _, best in points],
                where="post",
                label="estimated from each kernel alone",
            )
            axes.plot(
                [0, self.seconds],
                [1e3 * self.before, 1e3 * self.after],
                "o",
                label="measured in the program",
            )
            axes.set(xlabel="tuning time (s)", ylabel="best time per call (ms)")
            axes.legend(frameon=False)
