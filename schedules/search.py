"""MetaSchedule's evolutionary search, over a family's choices or over TVM's stock space."""

from __future__ import annotations

import importlib.util
import json
import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, meta_schedule
from tvm.s_tir.schedule import Trace

from .machine import Cpu
from .records import Record, Variant

Options = Mapping[str, Sequence[int]]  # each choice's values, the default first

_FAILED_SECONDS = 1e3
_DEFAULT_WEIGHT = 0.75  # the defaults are good, so most samples change only a choice or two


def _skip_tensor_intrinsics() -> None:
    """TuneContext imports these, which takes most of a minute. No float32 CPU rule uses one."""
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tvm.s_tir.tensor_intrin"))


class Search:
    """Proposes variants in batches, and learns from how long they took."""

    def __init__(
        self, function: Any, machine: Cpu, space: Any, strategy: Any, model: Any, batch: int
    ) -> None:
        _skip_tensor_intrinsics()
        self._context = meta_schedule.TuneContext(
            function,
            target=machine.tvm_target(),
            space_generator=space,
            search_strategy=strategy,
            num_threads=machine.threads,
        )
        self._database, self._model = meta_schedule.database.MemoryDatabase(), model
        self._workload = self._database.commit_workload(self._context.mod)
        self._context.pre_tuning(1 << 30, batch, database=self._database, cost_model=model)
        self._seen: set[Variant] = set()
        self._pending: dict[Variant, Any] = {}

    def _variant_of(self, schedule: Any) -> Variant:
        raise NotImplementedError

    def _schedule_of(self, variant: Variant) -> Any:
        raise NotImplementedError

    def propose(self) -> list[Variant]:
        """Variants that have not been tried; none if the space is exhausted."""
        while candidates := self._context.generate_measure_candidates():
            proposed = {self._variant_of(c.sch): c for c in candidates if not _adds_twice(c.sch)}
            self._pending = {
                v: candidate for v, candidate in proposed.items() if v not in self._seen
            }
            if self._pending:
                return list(self._pending)
        return []

    def learn(self, records: Sequence[Record]) -> None:
        """From this search's own proposals, or from earlier ones."""
        candidates, results = [], []
        for record in records:
            self._seen.add(record.variant)
            try:
                candidate = self._pending.get(record.variant) or meta_schedule.MeasureCandidate(
                    self._schedule_of(record.variant), []
                )
            except (ValueError, TypeError, RuntimeError):  # a record that no longer fits the space
                continue
            candidates.append(candidate)
            results.append(
                meta_schedule.runner.RunnerResult([record.seconds or _FAILED_SECONDS], None)
            )
            if record.seconds:
                tuned = meta_schedule.database.TuningRecord(
                    candidate.sch.trace, self._workload, [record.seconds], self._context.target
                )
                self._database.commit_tuning_record(tuned)
        if candidates:
            self._model.update(self._context, candidates, results)


def _adds_twice(schedule: Any) -> bool:
    """Whether a loop repeats a reduction's terms. TVM may have moved the reset out of that loop."""
    for name in schedule.get_child_blocks(schedule.get_sblock("root")):
        block, loops = schedule.get(name), map(schedule.get, schedule.get_loops(name))
        reduces = any(var.iter_type == tvm.tirx.IterVar.CommReduce for var in block.iter_vars)
        points = math.prod(int(var.dom.extent) for var in block.iter_vars)
        extents = [getattr(loop.extent, "value", math.inf) for loop in loops]
        if reduces and block.init is None and math.prod(extents) > points:
            return True
    return False


def _picks(schedule: Any) -> list[int]:
    """The position of each sampled value among its options."""
    trace = schedule.trace
    return [int(trace.get_decision(i)) for i in trace.insts if i.kind.name == "SampleCategorical"]


class FamilySearch(Search):
    """The trace samples each choice, and notes it on a stand-in function.

    The family then builds the real kernel from those decisions, just as it builds its default.
    """

    def __init__(self, options: Options, machine: Cpu, batch: int) -> None:
        self._options = options
        counts = [len(values) for values in options.values()]
        space = meta_schedule.space_generator.ScheduleFn(
            self._sample, sch_rules=[], postprocs=[], mutator_probs={_ChangeOneChoice(counts): 1.0}
        )
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=32,
            init_measured_ratio=0.5,
            init_min_unmeasured=8,
            genetic_num_iters=2,
            eps_greedy=0.1,
        )
        stand_in = te.create_prim_func([te.compute((1,), lambda i: i)])
        super().__init__(stand_in, machine, space, strategy, _ChoiceEffects(counts), batch)

    def _sample(self, schedule: Any, decisions: Mapping[str, int] | None = None) -> None:
        root = schedule.get_sblock("root")
        for name, values in self._options.items():
            others = len(values) - 1
            weights = [_DEFAULT_WEIGHT] + [(1 - _DEFAULT_WEIGHT) / others] * others
            pick = None if decisions is None else list(values).index(decisions.get(name, values[0]))
            schedule.annotate(root, name, schedule.sample_categorical(list(values), weights, pick))

    def _variant_of(self, schedule: Any) -> Variant:
        chosen = zip(self._options.items(), _picks(schedule), strict=True)
        return Variant(tuple(sorted((name, values[k]) for (name, values), k in chosen if k)))

    def _schedule_of(self, variant: Variant) -> Any:
        schedule = Schedule(self._context.mod)
        self._sample(schedule, dict(variant.decisions))
        return schedule


@derived_object
class _ChangeOneChoice(meta_schedule.mutator.PyMutator):  # type: ignore[misc]
    def __init__(self, counts: Sequence[int]) -> None:
        self._counts, self._rng = counts, np.random.default_rng()

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        samples = [i for i in trace.insts if i.kind.name == "SampleCategorical"]
        k = int(self._rng.integers(len(samples)))
        pick = (
            int(trace.get_decision(samples[k])) + int(self._rng.integers(1, self._counts[k]))
        ) % self._counts[k]
        return trace.with_decision(samples[k], pick, remove_postproc=True)

    def clone(self) -> Any:
        return _ChangeOneChoice(self._counts)


@derived_object
class _ChoiceEffects(meta_schedule.cost_model.PyCostModel):  # type: ignore[misc]
    """Takes each value of a choice to change the time by its own factor, and fits those factors.

    It predicts with one draw from their posterior, so that the search tries what is still unsure.
    Unlike a model of the loops, it learns from a few dozen trials, which is all that seconds allow.
    """

    _NOISE, _PRIOR_MEAN, _PRIOR_SPREAD, _WORST = 0.025, 0.02, 0.06, 0.3  # in log time

    def __init__(self, counts: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *counts])
        self._features: list[Any] = []
        self._times: list[float] = []
        self._effects = np.zeros(self._starts[-1])

    def _encode(self, candidate: Any) -> Any:
        row = np.zeros(self._starts[-1])
        row[
            [start + k for start, k in zip(self._starts, _picks(candidate.sch), strict=False) if k]
        ] = 1
        row[0] = 1  # no default has a factor, so the first one's place holds the base time
        return row

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        self._features += map(self._encode, candidates)
        self._times += [math.log(float(result.run_secs[0])) for result in results]
        x, y = (
            np.array(self._features),
            np.minimum(np.array(self._times) - min(self._times), self._WORST),
        )
        prior = np.eye(x.shape[1]) / self._PRIOR_SPREAD**2
        covariance = np.linalg.inv(x.T @ x / self._NOISE**2 + prior)
        mean = covariance @ (x.T @ y / self._NOISE**2 + prior.sum(1) * self._PRIOR_MEAN)
        self._effects = np.random.default_rng().multivariate_normal(
            mean, covariance / 4, method="cholesky"
        )

    def predict(self, context: Any, candidates: Sequence[Any]) -> Any:
        return np.exp(
            -np.array([self._encode(candidate) for candidate in candidates]) @ self._effects
        )

    def load(self, path: str) -> None:
        raise NotImplementedError("the model is fitted again from the trial log")

    def save(self, path: str) -> None:
        raise NotImplementedError("the model is fitted again from the trial log")


class StockSearch(Search):
    """TVM's own rules and mutators on the kernel's TE form; and its cost model, if xgboost is there."""

    def __init__(self, function: Any, machine: Cpu, batch: int) -> None:
        kind = "xgb" if importlib.util.find_spec("xgboost") else "random"
        # Its usual population and warm-up are meant for hours of tuning.
        model = meta_schedule.CostModel.create(
            kind, **({"num_warmup_samples": batch} if kind == "xgb" else {})
        )
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=64, init_min_unmeasured=16, genetic_num_iters=2
        )
        # Named, since by target it would add rules for int8 intrinsics on AVX-512 and Arm.
        space = meta_schedule.space_generator.PostOrderApply(
            sch_rules="llvm", postprocs="llvm", mutator_probs="llvm"
        )
        super().__init__(function, machine, space, strategy, model, batch)

    def _variant_of(self, schedule: Any) -> Variant:
        return Variant(
            trace=json.dumps(schedule.trace.as_json(), default=lambda number: number.value)
        )

    def _schedule_of(self, variant: Variant) -> Any:
        return replayed(self._context.mod, variant.trace)


def replayed(function: Any, trace: str) -> Any:
    """The schedule that a stored trace makes of a function."""
    schedule = Schedule(
        function if isinstance(function, tvm.IRModule) else tvm.IRModule({"main": function})
    )
    Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule
