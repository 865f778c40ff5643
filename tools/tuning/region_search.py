"""Tries other choices in the passes, one at a time: what is fused, inlined, reordered or laid out how.

Each gives other kernels, and other choices after it. So the whole program is planned again, and timed.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ...codegen.cache import binaries
from ...graph.choices import Offer
from ...graph.planning.plan import Plan
from ...runtime.launch_list import requests_for
from ...schedules import records
from ...schedules.machine import thread_count
from ...schedules.records import Record, Variant
from ..rehearsal import Candidate, Rehearsal, Timings
from .agreement import programs_agree
from .cost import cost_of

_LEAST_GAIN = 0.97  # of the kernels that change
_LEAST_SHARE = 0.002  # of the whole time, for a gain or for a region
_TURNS = ((1, 0.01), (3, 0.03), (5, 0.1))  # series of at least so many, and so many seconds
_HOPELESS = 1.2
_PLANNING_SHARE = 0.25
# Of the whole time. Changes that are foreseen to gain less pay no better than schedules do.
_PROMISING = 0.95
_MOST_AT_ONCE = 4  # Python's share of a build leaves no use for more cores

Change = tuple[str, Variant]  # a region's key, and its decision

_FUSING = Variant((("fused", 1),))


@dataclass
class _Trial:
    change: Change
    plan: Plan
    rival: Candidate  # the best program when it was planned
    foreseen: float  # as a share of that one's time

    @property
    def rank(self) -> tuple[bool, float]:
        """Fusion waits, as it ties kernels to their layouts, and makes each later trial a larger build."""
        return self.change[1] == _FUSING, self.foreseen


@dataclass
class RegionSearch:
    """`variants` has all the records in force, and `built` is the program under them."""

    rehearsal: Rehearsal
    variants: dict[str, Variant]
    built: Candidate
    timings: Timings
    on_win: Callable[[str, float], None]  # gets what has changed, and the seconds that it saves
    trials: int = 0
    _seen: set[object] = field(default_factory=set)  # changes, and lists of kernels

    def run(self, until: float, latest: float) -> None:
        """It goes on until `latest` if some change promises much, or if it can so try all it has planned."""
        waiting: list[_Trial] = []
        has_won, count = False, min(thread_count(), _MOST_AT_ONCE)
        taken: list[float] = []  # by each batch
        while True:
            if has_won or not waiting:
                waiting += self._planned(latest if has_won else until)
                waiting.sort(key=lambda trial: trial.rank)
            start = time.monotonic()
            can_finish = start + statistics.mean(taken or [0]) * len(waiting) / count < latest
            is_promising = any(trial.foreseen < _PROMISING for trial in waiting)
            end = latest if can_finish or is_promising else until
            if not waiting or start + max(taken, default=0) > end:
                return
            batch, waiting, before = waiting[:count], waiting[count:], self.built
            self._try_together(batch)
            has_won = self.built is not before
            taken.append(time.monotonic() - start)

    def _plan(self, change: Change) -> Plan:
        return self.rehearsal.plan(self.variants | dict([change]))

    def _changes(self) -> Iterator[Change]:
        """Those that no search has tried, for the regions that take the most time first."""
        offers: dict[str, Offer] = {}
        self.rehearsal.plan(self.variants, offers)
        seconds: Counter[int] = Counter()
        for number, kernel in enumerate(self.timings.kernels):
            orders = {value.order for value in (*kernel.inputs, *kernel.stages)}
            seconds.update(dict.fromkeys(orders, self.timings.by_launch.get(number, 0.0)))
        # What was inlined is in no kernel, and counts as an average one.
        usual = self.timings.total / max(len(self.timings.kernels), 1)
        weights = {
            key: sum(seconds.get(k, usual) for k in own.orders) for key, own in offers.items()
        }
        for key in sorted(offers, key=weights.__getitem__, reverse=True):
            if weights[key] < _LEAST_SHARE * self.timings.total:
                return
            name, options, chosen, _ = offers[key]
            tried = {
                record.variant for record in records.trials(key, self.rehearsal.device.machine)
            }
            for variant in (Variant(((name, k),)) for k in options if k != chosen):
                if variant not in tried and (key, variant) not in self._seen:
                    yield key, variant

    def _planned(self, until: float) -> list[_Trial]:
        """As many as can be planned in a part of the time."""
        now = time.monotonic()
        end, found = now + _PLANNING_SHARE * (until - now), []
        for change in self._changes() if now < until else ():
            self._seen.add(change)
            if self._is_new(plan := self._plan(change)):
                foreseen = self._foreseen_seconds(plan) / self.timings.total
                found.append(_Trial(change, plan, self.built, foreseen))
            if time.monotonic() > (end if found else until):
                break
        return found

    def _is_new(self, plan: Plan) -> bool:
        self._seen.add(_keys(self.built.plan))
        is_new = _keys(plan) not in self._seen
        self._seen.add(_keys(plan))
        return is_new

    def _foreseen_seconds(self, plan: Plan) -> float:
        """A kernel that is not known is taken to do as well, for its cost, as the better ones that are."""
        timings = self.timings
        each = {key: timings.by_kernel[key] / count for key, count in timings.launches.items()}
        rates = sorted(each[k.key] / cost_of(k) for k in timings.kernels if k.key in each)
        rate = statistics.median_low(rates[: (len(rates) + 1) // 2] or [0.0])
        return sum(each.get(kernel.key) or rate * cost_of(kernel) for kernel in plan.kernels)

    def _current_plan(self, trial: _Trial) -> Plan:
        if trial.rival is not self.built:
            trial.plan, trial.rival = self._plan(trial.change), self.built
        return trial.plan

    def _try_together(self, batch: Sequence[_Trial]) -> None:
        """Each has only a kernel or two to build, which would leave cores idle."""
        machine, plans = self.rehearsal.device.machine, map(self._current_plan, batch)
        with contextlib.suppress(Exception):  # its own build will tell
            binaries([own for plan in plans for own in requests_for(plan, machine, self.variants)])
        for trial in batch:
            self._try(trial.change, self._current_plan(trial))

    def _try(self, change: Change, plan: Plan) -> None:
        (key, variant), machine = change, self.rehearsal.device.machine
        variants = self.variants | {key: variant}
        if _keys(plan) == _keys(self.built.plan):  # a winner since has taken its region away
            return
        self.trials += 1
        try:
            candidate = self.rehearsal.build(variants, plan)
            old, new, saved = self._compared(candidate)
        except Exception:  # whatever a bad candidate makes a schedule or TVM raise
            records.append(records.trial_log(key), [Record.of(key, machine, variant, None)])
            return
        is_wrong = saved and not programs_agree(self.rehearsal, candidate, self.built)
        record = Record.of(key, machine, variant, None if is_wrong else new.total)
        records.append(records.trial_log(key), [record])
        if saved and not is_wrong:
            records.append(records.own_log(), [record])
            self.variants, self.built, self.timings = variants, candidate, new
            self.on_win("{} = {}".format(*variant.decisions[0]), min(saved, old.total - new.total))

    def _compared(self, candidate: Candidate) -> tuple[Timings, Timings, float]:
        """With the seconds that its new kernels save, if they do in each series, or else 0."""
        for series, (runs, seconds) in enumerate(_TURNS):
            # Another process's time slice could use up the seconds, and leave one spoilt run to judge by.
            runs = max(runs, min(int(2 * seconds / self.timings.total), 5 * runs))
            old, new = self.rehearsal.timings_in_turns((self.built, candidate), seconds, runs)
            before, after = (
                sum(
                    t
                    for key, t in own.by_kernel.items()
                    if own.launches[key] != other.launches[key]
                )
                for own, other in ((old, new), (new, old))
            )
            is_faster = after < _LEAST_GAIN * before and before - after > _LEAST_SHARE * old.total
            # The first run of each pays for its memory.
            if (
                after > _HOPELESS * before
                if not series
                else not (is_faster and new.total < old.total)
            ):
                return old, new, 0
        return old, new, before - after


def _keys(plan: Plan) -> tuple[str, ...]:
    return tuple(sorted(kernel.key for kernel in plan.kernels))
