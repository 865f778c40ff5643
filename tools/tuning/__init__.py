"""`tune`: searches for a faster plan, and faster schedules of its kernels, within a time budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ...base.errors import ArgumentError
from ...base.settings import uses_tuning_logs
from ...codegen.backends import backend_for
from ...codegen.cache import Request, as_built
from ...dsl.ir.primitives import Array
from ...runtime.launch_list import requests_for
from ...schedules import records
from ...schedules.records import DEFAULT, OURS, STOCK, Record, Variant
from ..rehearsal import Candidate, Rehearsal, Timings
from ..reports import timed_progress
from .bench import Bench
from .kernel_search import KernelSearch
from .process import Worker
from .proposer import Proposer
from .region_search import RegionSearch
from .report import TunedKernel, Tuning

_SHORTEST_VISIT = 0.5  # seconds; a kernel whose share comes to less leaves it to the others
_GRACE_SECONDS = 1.5  # for a batch that was begun in time
_FINAL_SHARE = 0.05  # of the budget, for the last comparison
_FINAL_TURNS = 3
_REGIONS_SHARES = 0.35, 0.75  # of the search: at most, and at most if that seems to pay
_STARTING_SHARE = 0.5  # of the budget, at most, to wait for the workers


def tune(
    f: Callable[..., Any], *args: Any, seconds: float = 20, space: str = OURS, **kwargs: Any
) -> Tuning:
    """Spend `seconds` on making `f(*args, **kwargs)` faster. No state changes.

    Later calls, in any process, use what was found, and a later `tune` goes on from it.
    `space="stock"` searches TVM's own schedules instead of ours. Give it tens of seconds; with as
    few as here, it only measures.

    >>> report = eg.tune(lambda x: x * 2, eg.ones(3), seconds=0.1)
    >>> report.after <= report.before, [kernel.name for kernel in report.kernels]
    (True, ['mul'])
    """
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
    if space not in (OURS, STOCK):
        raise ArgumentError(f"space must be {OURS!r} or {STOCK!r}, not {space!r}")
    if not uses_tuning_logs():
        raise ArgumentError(
            "EINGRAD_TUNING is off, so nothing would use the results; unset it to tune"
        )
    start = time.monotonic()
    with timed_progress("tuning", seconds) as show, _workers() as (bench, proposer):
        rehearsal = Rehearsal(f, args, kwargs)
        if space == STOCK and not backend_for(rehearsal.device.machine).has_stock_space:
            raise ArgumentError("TVM's stock space is only searched on the CPU")
        session = _Session(rehearsal, (bench, proposer), start, seconds, show)
        session.search(space)
    return session.conclude()


@contextmanager
def _workers() -> Iterator[tuple[Worker, Worker]]:
    workers = Worker(Bench), Worker(Proposer)
    try:
        for worker in workers:
            worker.start()
        yield workers
    finally:
        for worker in workers:
            worker.stop()


class _Session:
    def __init__(
        self,
        rehearsal: Rehearsal,
        workers: tuple[Worker, Worker],
        start: float,
        seconds: float,
        show: Callable[[str], None],
    ) -> None:
        self._rehearsal, self._start, self._seconds, self._show = rehearsal, start, seconds, show
        self._machine, self._workers = rehearsal.device.machine, workers
        self._variants = self._first_variants = records.winners(self._machine)
        self._first = rehearsal.build(self._variants)
        for worker in workers:
            worker.wait(start + _STARTING_SHARE * seconds)
        self._begin_with(self._first, timings := rehearsal.timings(self._first))
        self._history = [(0.0, timings.total)]
        self._rewrites: list[str] = []
        self._rewrite_trials = 0

    def _begin_with(self, built: Candidate, timings: Timings) -> None:
        """The program whose kernels are to be searched."""
        self._original, self._timings = built, timings
        self._requests = self._requests_of(built, self._variants)
        self._rows = self._table(timings)

    def _requests_of(self, built: Candidate, variants: Mapping[str, Variant]) -> dict[str, Request]:
        requests = requests_for(built.plan, self._machine, variants)
        return {
            request.kernel.key: replace(as_built(request), shifted=None) for request in requests
        }

    def _table(self, timings: Timings) -> list[TunedKernel]:
        rows = []
        for key, request in self._requests.items():
            kernel, seconds = request.kernel, timings.by_kernel[key]
            shape = max(kernel.outputs, key=lambda value: value.size).shape
            flops = kernel.flops * timings.launches[key]
            rows.append(
                TunedKernel(
                    kernel.name,
                    key,
                    shape,
                    request.variant,
                    flops,
                    seconds / timings.total,
                    seconds,
                    seconds,
                    had_record=request.variant != DEFAULT,
                )
            )
        return sorted(rows, key=lambda row: -row.share)

    def search(self, space: str) -> None:
        reserve = max(_FINAL_SHARE * self._seconds, 3 * (_FINAL_TURNS + 1) * self._timings.total)
        end = self._start + self._seconds - reserve
        if space == OURS and end - time.monotonic() > _SHORTEST_VISIT:
            self._search_regions(end - time.monotonic())
        free = [row for row in self._rows if not self._requests[row.key].is_pinned]
        rows = _worth_a_visit(free, end - time.monotonic())
        inputs = (
            self._rehearsal.kernel_inputs(self._original, {row.key for row in rows}) if rows else {}
        )
        searches = [self._search_of(row, inputs[row.key], space, end) for row in rows]
        # What small spaces leave of their time goes to the others, in a further round.
        while searches and time.monotonic() < end:
            searches = self._visit_each(searches, space, end)

    def _visit_each(
        self, searches: list[KernelSearch], space: str, end: float
    ) -> list[KernelSearch]:
        """For its share of the time. Returns those that could use more."""
        unfinished = []
        for position, search in enumerate(searches):
            if (now := time.monotonic()) >= end:
                break
            self._show(search.row.name)
            shares = sum(other.row.share for other in searches[position:])
            if search.run(space, now + (end - now) * search.row.share / shares):
                unfinished.append(search)
        return unfinished

    def _search_of(
        self, row: TunedKernel, inputs: Mapping[int, Array], space: str, end: float
    ) -> KernelSearch:
        request = self._requests[row.key]
        # TVM's schedules may use an output as scratch, so they cannot work in place.
        aliases = request.aliases if space == OURS else ()
        return KernelSearch(
            *self._workers,
            replace(request, kernel=request.kernel.detached(), aliases=aliases),
            self._rehearsal.device.name,
            inputs,
            row,
            end + _GRACE_SECONDS,
            partial(self._note_win, row),
        )

    def _search_regions(self, seconds: float) -> None:
        def note_win(change: str, saved: float) -> None:
            self._rewrites.append(change)
            self._note_saving(saved)

        self._show("the plan")
        search = RegionSearch(self._rehearsal, self._variants, self._first, self._timings, note_win)
        search.run(*(time.monotonic() + share * seconds for share in _REGIONS_SHARES))
        self._variants, self._rewrite_trials = search.variants, search.trials
        self._begin_with(search.built, search.timings)

    def _note_saving(self, saved: float) -> None:
        self._history.append((time.monotonic() - self._start, self._history[-1][1] - saved))

    def _note_win(self, row: TunedKernel, ratio: float) -> None:
        saved = row.after * (1 - ratio)
        row.after -= saved
        self._note_saving(saved)

    def conclude(self) -> Tuning:
        """Time the old and the new program in turns.

        A winner that is no faster in there, or that does not build there, is withdrawn. All are, if the
        whole is no faster.
        """
        changed = [row for row in self._rows if row.variant != self._requests[row.key].variant]
        variants = self._variants | {row.key: row.variant for row in changed}
        tuned = self._rehearsal.build(variants)
        built = self._requests_of(tuned, variants)
        first, old, new = self._compared(tuned, _FINAL_TURNS if changed or self._rewrites else 1)
        before, after = first.total, old.total
        pays = min(old.total if self._rewrites else math.inf, new.total) < before
        for row in self._rows:
            row.before = row.after = old.by_kernel[row.key]
            is_built = built[row.key].variant == row.variant
            if row in changed and pays and is_built and new.by_kernel[row.key] < row.before:
                row.after = new.by_kernel[row.key]
                after -= row.before - row.after
            elif row in changed:
                row.variant = self._requests[row.key].variant
                self._withdraw(row.key, row.variant, row.before / old.launches[row.key])
        if after >= before or not pays:
            after, self._rewrites = before, []
            self._withdraw_plan(before)
        seconds = time.monotonic() - self._start
        return Tuning(
            before, after, self._rows, seconds, self._history, self._rewrites, self._rewrite_trials
        )

    def _compared(self, tuned: Candidate, turns: int) -> tuple[Timings, Timings, Timings]:
        """Of the program as it came, with its new plan, and with its new schedules too."""
        programs = [self._first] * bool(self._rewrites) + [self._original, tuned]
        left = min(self._start + self._seconds - time.monotonic(), 2 * _FINAL_SHARE * self._seconds)
        timings = self._rehearsal.timings_in_turns(programs, max(left, 0.3), turns)
        return timings[0], timings[-2], timings[-1]

    def _withdraw_plan(self, seconds: float) -> None:
        for key, _ in self._variants.items() - self._first_variants.items():
            self._withdraw(key, self._first_variants.get(key, DEFAULT), seconds)

    def _withdraw(self, key: str, earlier: Variant, seconds: float) -> None:
        records.append(records.own_log(), [Record.of(key, self._machine, earlier, seconds)])


def _worth_a_visit(rows: list[TunedKernel], seconds: float) -> list[TunedKernel]:
    """The largest kernels: as many as each get a useful stretch of time."""
    count = len(rows)
    while count > 1 and seconds * rows[count - 1].share < _SHORTEST_VISIT * sum(
        row.share for row in rows[:count]
    ):
        count -= 1
    return rows[:count] if seconds > 0 else []
