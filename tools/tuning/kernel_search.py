"""Spends some time on one kernel: propose, build, time, check, and keep whatever wins."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...codegen.cache import Request
from ...dsl.ir.primitives import Array
from ...schedules import records
from ...schedules.machine import host
from ...schedules.records import DEFAULT, Record, Variant
from .process import Worker, WorkerError
from .report import TunedKernel

_LEAST_GAIN = 0.99  # a smaller one cannot be told from noise
_FIRST_ROUNDS, _CONFIRMING_ROUNDS = 3, 11
_PATIENCE_SECONDS, _PATIENCE_CALLS = 1.0, 400  # for a candidate; longer than both counts as a hang
_BUILD_SECONDS = 20
_MOST_SEEDS = 4


@dataclass
class KernelSearch:
    """`deadline` is the last moment for anything. `on_win` gets the new time over the old."""

    bench: Worker
    proposer: Worker
    request: Request
    device: str
    given: Mapping[int, Array]
    row: TunedKernel
    deadline: float
    on_win: Callable[[float], None]
    _best_seconds: float = 0.0
    _unreported: list[Record] = field(default_factory=list)

    def run(self, space: str, until: float) -> bool:
        """Start no batch after `until`, and tell whether more time would be of use.

        A worker that fails ends this kernel's search, and no more.
        """
        try:
            return self._search(space, until)
        except WorkerError as error:
            if time.monotonic() < self.deadline:
                self.row.error = str(error)
            return False

    def _search(self, space: str, until: float) -> bool:
        request = self.request
        batch = min(max(2 * host().threads, 4), 16)
        options = self.proposer.call("open", request, space, batch, deadline=self.deadline)
        if options is None:
            return False
        self._open_bench()
        self._unreported = records.trials(request.kernel.key, request.machine)
        self._unreported.append(self._record(request.variant, self._best_seconds))
        known = {record.variant for record in self._unreported}
        variants = [] if request.variant == DEFAULT or self.row.trials else [DEFAULT]
        like = records.seeds(request.kernel.form, options, self._best_seconds)
        seeds = [variant for variant in like if variant not in known][:_MOST_SEEDS]
        self.row.seeds += len(seeds)
        self._try(seeds)
        while time.monotonic() < until:
            measured, self._unreported = self._unreported, []
            variants += self.proposer.call("propose", measured, deadline=self.deadline)
            if not variants:
                return False
            self._try(variants)
            variants = []
        return True

    def _open_bench(self) -> None:
        seconds = self.bench.call(
            "open", self.request, self.device, self.given, deadline=self.deadline
        )
        self._best_seconds = self._best_seconds or seconds

    def _record(self, variant: Variant, seconds: float | None) -> Record:
        kernel = self.request.kernel
        return Record.of(kernel.key, self.request.machine, variant, seconds, kernel.form)

    def _try(self, variants: list[Variant]) -> None:
        built: list[Variant] | None = None
        for position, variant in enumerate(variants):
            if not self.bench.is_running:
                self._open_bench()
                built = None
            try:
                if built is None:
                    built = self._ask("build", variants[position:], seconds=_BUILD_SECONDS)
                if variant not in built:
                    raise WorkerError("it does not build")
                seconds: float | None = self._measure(variant)
            except WorkerError as error:
                if time.monotonic() >= self.deadline:
                    raise
                seconds = None
                self.row.failures.append(str(error))
            self.row.trials += 1
            self._unreported.append(self._record(variant, seconds))
            records.append(records.trial_log(self.request.kernel.key), self._unreported[-1:])

    def _ask(self, method: str, *args: object, seconds: float = 0.0) -> Any:
        patience = seconds or _PATIENCE_SECONDS + _PATIENCE_CALLS * self._best_seconds
        return self.bench.call(
            method, *args, deadline=min(time.monotonic() + patience, self.deadline)
        )

    def _measure(self, variant: Variant) -> float:
        """Its time. A winner is saved at once, so Ctrl-C loses nothing."""
        ratio = self._ask("ratio", variant, _FIRST_ROUNDS)
        if ratio < _LEAST_GAIN:
            ratio = self._ask("ratio", variant, _CONFIRMING_ROUNDS)
        seconds: float = ratio * self._best_seconds
        if ratio < _LEAST_GAIN:
            if not self._ask("is_right", variant, seconds=_BUILD_SECONDS):
                raise WorkerError("its results differ from the default's")
            records.append(records.own_log(), [self._record(variant, seconds)])
            self.request, self._best_seconds = replace(self.request, variant=variant), seconds
            self.row.variant = variant
            self.on_win(ratio)
            self._ask("adopt", variant)
        return seconds
