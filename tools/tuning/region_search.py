"""Tries other choices in the passes, one at a time: what is fused, inlined, reordered or laid out how.

Each gives other kernels, and other choices after it. So the whole program is planned again, and timed.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...graph.choices import Offer
from ...graph.planning.plan import Plan
from ...schedules import records
from ...schedules.records import Record, Variant
from ..rehearsal import Candidate, Rehearsal, Timings
from .agreement import programs_agree
from .cost import cost_of

_LEAST_GAIN = 0.97  # of the kernels that change
_LEAST_SHARE = 0.002  # of the whole time, for a gain or for a region
_TURNS = ((1, 0.01), (3, 0.03), (5, 0.1))  # series of at least so many, and so many seconds
_HOPELESS = 1.2
_PLANNING_SHARE = 0.25

Change = tuple[str, Variant]  # a region's key, and its decision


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
        """Each win leaves at least half of the first allowance again, up to the `latest` moment."""
        grace, longest = (until - time.monotonic()) / 2, 0.0  # that a trial has taken
        while ranked := self._ranked(until):
            for change, plan in ranked:
                if (start := time.monotonic()) + longest > until:
                    return
                has_won = self._try(change, plan)
                longest = max(longest, time.monotonic() - start)
                if has_won:
                    until = min(max(until, time.monotonic() + grace), latest)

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

    def _ranked(self, until: float) -> list[tuple[Change, tuple[Plan, Candidate]]]:
        """As many as can be planned in a part of the time, by the gain that the cost model foresees."""
        now = time.monotonic()
        end, found = now + _PLANNING_SHARE * (until - now), []
        for change in self._changes() if now < until else ():
            self._seen.add(change)
            if self._is_new(plan := self._plan(change)):
                found.append((change, (plan, self.built)))
            if time.monotonic() > (end if found else until):
                break
        return sorted(found, key=lambda pair: self._foreseen_seconds(pair[1][0]))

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

    def _try(self, change: Change, planned: tuple[Plan, Candidate]) -> bool:
        (key, variant), machine = change, self.rehearsal.device.machine
        variants = self.variants | {key: variant}
        plan = planned[0] if planned[1] is self.built else self._plan(change)
        if _keys(plan) == _keys(self.built.plan):  # a winner since has taken its region away
            return False
        self.trials += 1
        try:
            candidate = self.rehearsal.build(variants, plan)
            old, new, saved = self._compared(candidate)
        except Exception:  # whatever a bad candidate makes a schedule or TVM raise
            records.append(records.trial_log(key), [Record.of(key, machine, variant, None)])
            return False
        is_wrong = saved and not programs_agree(self.rehearsal, candidate, self.built)
        record = Record.of(key, machine, variant, None if is_wrong else new.total)
        records.append(records.trial_log(key), [record])
        if saved and not is_wrong:
            records.append(records.own_log(), [record])
            self.variants, self.built, self.timings = variants, candidate, new
            self.on_win("{} = {}".format(*variant.decisions[0]), min(saved, old.total - new.total))
        return self.built is candidate

    def _compared(self, candidate: Candidate) -> tuple[Timings, Timings, float]:
        """With the seconds that its new kernels save, if they do in each series, or else 0."""
        for series, (runs, seconds) in enumerate(_TURNS):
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
