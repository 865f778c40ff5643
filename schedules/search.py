"""MetaSchedule's evolutionary search, over a family's choices or over TVM's stock space."""

from __future__ import annotations

import importlib.util
import json
import math
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, meta_schedule
from tvm.s_tir.schedule import Trace

from .choices import Options
from .effects import Effects, Picks
from .machine import Cpu
from .records import Record, Variant

_FAILED_SECONDS = 1e3
_LEAST_PROMISE = 2e-4  # so that nothing is ruled out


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

    def _is_sound(self, schedule: Any) -> bool:
        return True

    def propose(self) -> list[Variant]:
        """Variants that have not been tried; none if the space is exhausted."""
        while candidates := self._context.generate_measure_candidates():
            proposed = {self._variant_of(c.sch): c for c in candidates if self._is_sound(c.sch)}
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


def _samples(trace: Any) -> list[Any]:
    return [step for step in trace.insts if step.kind.name == "SampleCategorical"]


def _picks(schedule: Any) -> list[int]:
    """The position of each sampled value among its options."""
    trace = schedule.trace
    return [int(trace.get_decision(sample)) for sample in _samples(trace)]


class FamilySearch(Search):
    """The trace samples each choice, and notes it on a stand-in function.

    The family then builds the real kernel from those decisions, just as it builds its default.
    """

    def __init__(self, options: Options, machine: Cpu, batch: int) -> None:
        effects = Effects(options)
        self._options, self._changes = options, _Changes(effects)
        space = meta_schedule.space_generator.ScheduleFn(
            self._sample,
            sch_rules=[],
            postprocs=[],
            mutator_probs={_ChangeOneChoice(self._changes): 1.0},
        )
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=32,
            init_measured_ratio=0.1,
            init_min_unmeasured=8,
            genetic_num_iters=2,
            eps_greedy=0.1,
        )
        stand_in = te.create_prim_func([te.compute((1,), lambda i: i)])
        super().__init__(stand_in, machine, space, strategy, _Model(effects, self._changes), batch)

    def _sample(self, schedule: Any, picks: Picks | None = None) -> None:
        root = schedule.get_sblock("root")
        for k, (name, values) in enumerate(self._options.items()):
            weights = self._changes.weights(k)
            sample = schedule.sample_categorical(list(values), weights, picks and picks[k])
            schedule.annotate(root, name, sample)

    def _variant_of(self, schedule: Any) -> Variant:
        chosen = zip(self._options.items(), _picks(schedule), strict=True)
        return Variant(tuple(sorted((name, values[k]) for (name, values), k in chosen if k)))

    def _schedule_of(self, variant: Variant) -> Any:
        schedule, decisions = Schedule(self._context.mod), dict(variant.decisions)
        own = self._options.items()
        self._sample(
            schedule, [values.index(decisions.get(name, values[0])) for name, values in own]
        )
        return schedule


class _Changes:
    """Draws a value for one choice, the more often the more it promises."""

    def __init__(self, effects: Effects) -> None:
        self._effects, self._rng = effects, np.random.default_rng()
        self.update()

    def update(self) -> None:
        promises = [own + _LEAST_PROMISE for own in self._effects.promise_of_values()]
        total = sum(own.sum() for own in promises)
        self._odds = [own / total for own in promises]
        self._all = [(k, pick) for k, own in enumerate(promises) for pick in range(len(own))]
        self._ends = np.concatenate(self._odds).cumsum()

    def drawn(self) -> tuple[int, int]:
        """The choice's number, and its value's."""
        return self._all[np.searchsorted(self._ends[:-1], self._rng.random())]

    def weights(self, number: int) -> list[float]:
        """Of one choice's values, such that a sample has one change on average."""
        odds = self._odds[number]
        return [1 - float(odds[1:].sum()), *odds[1:].tolist()]


@derived_object
class _ChangeOneChoice(meta_schedule.mutator.PyMutator):  # type: ignore[misc]
    def __init__(self, changes: _Changes) -> None:
        self._changes = changes

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        number, pick = self._changes.drawn()
        return trace.with_decision(_samples(trace)[number], pick, remove_postproc=True)

    def clone(self) -> Any:
        return _ChangeOneChoice(self._changes)


@derived_object
class _Model(meta_schedule.cost_model.PyCostModel):  # type: ignore[misc]
    def __init__(self, effects: Effects, changes: _Changes) -> None:
        self._effects, self._changes = effects, changes

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        pairs = zip(results, candidates, strict=True)
        self._effects.learn([(float(result.run_secs[0]), _picks(c.sch)) for result, c in pairs])
        self._changes.update()

    def predict(self, context: Any, candidates: Sequence[Any]) -> Any:
        return self._effects.promise([_picks(c.sch) for c in candidates]) + _LEAST_PROMISE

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

    def _is_sound(self, schedule: Any) -> bool:
        return not _adds_twice(schedule)


def replayed(function: Any, trace: str) -> Any:
    """The schedule that a stored trace makes of a function."""
    schedule = Schedule(
        function if isinstance(function, tvm.IRModule) else tvm.IRModule({"main": function})
    )
    Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule
