"""Runs a call again and again, on copies of the state that it would change, to measure it."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..base.contexts import set_to
from ..dsl.ir.dtypes import INT64
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.primitives import Array
from ..graph.choices import Offer
from ..graph.planning.plan import Plan
from ..runtime.building import build, plan_for, regions_of
from ..runtime.device import DeviceArray
from ..runtime.executable import Executable, Launch, Observer
from ..schedules.records import Variant
from ..tracing.calls.arguments import Arguments
from ..tracing.calls.family import exact_shapes
from ..tracing.calls.specialization import Specialization
from ..tracing.forms import on_trial
from ..tracing.function import as_function

_LEAST_SECONDS = 0.3
_MOST_COPIED_FLOAT_BYTES = 16 << 20


@dataclass(frozen=True)
class Candidate:
    """The program, built under one set of tuning records."""

    plan: Plan
    executable: Executable


@dataclass(frozen=True)
class Timings:
    """Medians, in seconds per call. A kernel inside a scan is launched many times."""

    total: float
    by_launch: dict[int, float]
    counts: Counter[int]
    kernels: list[Kernel]  # by the numbers of their launches

    @cached_property
    def by_kernel(self) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for number, kernel in enumerate(self.kernels):
            seconds[kernel.key] += self.by_launch.get(number, 0.0)
        return seconds

    @cached_property
    def launches(self) -> Counter[str]:
        return Counter(self.kernels[number].key for number in self.counts.elements())


def _interface(traced: Specialization) -> object:
    runner = traced.runner
    inputs = [(value.shape, value.dtype) for value in traced.computation.inputs]
    return inputs, runner.outputs, runner.written, len(runner.checks)


class Rehearsal:
    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._function, self._call = as_function(f), (args, kwargs)
        self._traced, arguments = self._function.specialize(args, kwargs)
        self._forms = [self._traced]
        originals = self._originals = self._traced.input_arrays(arguments)
        self._inputs = self._traced.runner.with_state_copied(originals)
        self.device = self._traced.device
        self._state = [(self._inputs[k], originals[k]) for k in self._traced.runner.written]
        self._outputs = self._traced.runner.new_outputs()

    def plan(self, variants: Mapping[str, Variant], offers: dict[str, Offer] | None = None) -> Plan:
        traced = self._in_form(variants)
        if offers is not None:
            offers.update(traced.offers)
        return plan_for(traced.computation, self.device.machine, variants, offers)

    def _in_form(self, variants: Mapping[str, Variant]) -> Specialization:
        """Some choices are made while tracing, so those take another trace."""
        regions = regions_of(variants)
        for traced in self._forms:
            if regions.agrees_with(traced.offers):
                return traced
        with set_to(on_trial, variants), exact_shapes():
            traced = self._function.traced_once(Arguments(*self._call))
        if _interface(traced) != _interface(self._traced):  # it is to run on the same arrays
            return self._traced
        self._forms.append(traced)
        return traced

    def build(self, variants: Mapping[str, Variant], plan: Plan | None = None) -> Candidate:
        plan = plan or self.plan(variants)
        return Candidate(plan, build(plan, self.device, variants))

    def run(self, built: Candidate, observer: Observer | None) -> float:
        """One call, from the state as it was given. Returns the seconds that it took."""
        for copy, original in self._state:
            copy.copy_from(original)
        seconds = self.device.seconds(
            lambda: self._traced.runner.launch(
                built.executable, self._inputs, self._outputs, observer
            )
        )
        self.device.synchronize()
        return seconds

    def results(self, built: Candidate) -> list[Array]:
        self.run(built, None)
        return [np.array(x.read()) for x in self._outputs]

    def outcome(
        self, built: Candidate, change: Callable[[Array], Array] | None
    ) -> list[DeviceArray]:
        """New results, and then the new state, of a call whose arrays of floats have had a `change`."""
        inputs = list(self._originals)
        for k, x in enumerate(inputs):
            if change and x.shape and x.dtype.is_floating_point:
                inputs[k] = DeviceArray.holding(change(x.read()).astype(x.dtype.numpy), self.device)
        runner = self._traced.runner
        inputs, outputs = runner.with_state_copied(inputs), runner.new_outputs()
        runner.launch(built.executable, inputs, outputs)
        self.device.synchronize()
        return [*outputs, *(inputs[k] for k in runner.written)]

    def _timed_run(self, built: Candidate) -> tuple[float, dict[int, float], Counter[int]]:
        seconds: dict[int, float] = defaultdict(float)
        counts: Counter[int] = Counter()

        def timed(launch: Launch, entries: int) -> None:
            seconds[launch.number] += self.device.seconds(lambda: launch.run(entries))
            counts[launch.number] += 1

        total = self.run(built, timed)
        # Waiting for each kernel stalls a device that queues its work, so the whole is timed again.
        return self.run(built, None) if self.device.queues_work else total, seconds, counts

    def timings(self, built: Candidate, runs: int = 2) -> Timings:
        self._timed_run(built)  # the first run pays for touching the arena
        return self.timings_in_turns([built], _LEAST_SECONDS, runs)[0]

    def timings_in_turns(
        self, programs: Sequence[Candidate], seconds: float, runs: int
    ) -> list[Timings]:
        """Run each program at least `runs` times, and all of them for `seconds`."""
        rounds: list[list[tuple[float, dict[int, float], Counter[int]]]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < runs or time.perf_counter() < deadline:
            rounds.append([self._timed_run(built) for built in programs])
        results = []
        for built, own in zip(programs, zip(*rounds, strict=True), strict=True):
            totals, seconds_by_launch, counts = zip(*own, strict=True)
            medians = {k: statistics.median(run[k] for run in seconds_by_launch) for k in counts[0]}
            results.append(
                Timings(statistics.median(totals), medians, counts[0], built.plan.kernels)
            )
        return results

    def kernel_inputs(self, built: Candidate, keys: Collection[str]) -> dict[str, dict[int, Array]]:
        """What some kernels are given at their first launch, leaving out floats if those are large."""
        found: dict[str, dict[int, Array]] = {key: {} for key in keys}
        waiting, kernels = set(keys), built.plan.kernels

        def copy_inputs(launch: Launch, entries: int) -> None:
            kernel = kernels[launch.number]
            if kernel.key in waiting:
                waiting.remove(kernel.key)
                addresses = self.device.read(entries, (len(kernel.inputs),), INT64).tolist()
                is_small = sum(value.nbytes for value in kernel.inputs) <= _MOST_COPIED_FLOAT_BYTES
                for k, value in enumerate(kernel.inputs):
                    if is_small or not value.dtype.is_floating_point:
                        found[kernel.key][k] = self.device.read(
                            addresses[k], value.shape, value.dtype
                        )
            launch.run(entries)

        self.run(built, copy_inputs)
        return found
