"""A function that has been traced: how to tell whether it fits a call, and how to make that call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...base.errors import ArgumentError
from ...base.origin import Origin
from ...dsl.ir.values import Value
from ...graph.choices import Offer
from ...graph.computation import Computation
from ..backing import Backing
from ..running.runner import GraphRunner
from ..sameness import same
from ..state.effects import Call, Effects, is_made_anew
from ..tensor import Tensor
from ..trace import Evaluate
from .arguments import Arguments
from .conditions import Conditions
from .entry_point import EntryPoint
from .sizing import Sizing


@dataclass(eq=False)
class Specialization(EntryPoint):
    """The trace of a function for one kind of call and one shape of Python's state.

    The computation's outputs are the function's results, and then what its effects store.
    """

    runner: GraphRunner
    assumptions: list[tuple[Evaluate, Any]]
    conditions: Conditions
    effects: Effects
    is_reusable: bool
    # The plain values that it reads and then changes: each one's key and line, and a hash of it.
    counts: Mapping[tuple[Any, Origin | None], int]
    rebound: dict[Value, Value] | None  # the effects as assignments, if they can be that
    offers: Mapping[str, Offer]  # the choices that were made while tracing
    sizing: Sizing | None = None  # if it serves calls of other shapes too

    @property
    def computation(self) -> Computation:
        return self.runner.computation

    def computing(self, computation: Computation, **changes: Any) -> Specialization:
        """Return a copy that runs another computation of the same inputs."""
        runner = GraphRunner(computation, self.device, self.runner.accesses)
        taping = replace(self.taping, computation=computation, pull_backs={})
        return replace(self, runner=runner, taping=taping, **changes)

    def fits(self, arguments: Arguments) -> bool:
        if self.sizing:
            if (sizes := self.sizing.bound(arguments.numbers)) is None:
                return False
            arguments.sizes = sizes
        for evaluate, outcome in self.assumptions:
            if not same(evaluate(arguments.supplied), outcome):
                return False
        return self.conditions.hold(arguments)

    @property
    def results(self) -> Sequence[Value]:
        return self.computation.outputs[: sum(leaf is Tensor for leaf in self.result_leaves)]

    def self_contained(self) -> Specialization:
        """Return the same with no Python state to look after, as a saved program is."""
        if self.conditions.as_is:
            raise ArgumentError(
                "this program was compiled for an argument that it also reaches by another route, "
                "which a saved one could not tell; compile it with a tensor of its own for each"
            )
        if not self.effects:
            return self
        computation = self.computation
        if self.rebound is None or self.rebound.keys() & computation.updates.keys():
            raise ArgumentError(
                "this program prints, or changes Python state, which a saved one does not have; if only its "
                "first call does, compile it after that, and else keep the state in tensors and "
                "write those with .assign(value)"
            )
        inputs = set(computation.inputs)
        updates = {old: new for old, new in self.rebound.items() if old in inputs}
        in_place = replace(
            computation, outputs=self.results, updates={**computation.updates, **updates}
        )
        return self.computing(in_place, effects=Effects((), (), {}))

    def _finish(self, arguments: Arguments, outputs: list[Backing]) -> Iterable[Any]:
        if not self.effects:
            return self.result_leaves
        if self.runner.checks and self.effects.has_writes:
            self.device.synchronize()  # a GPU's fault would otherwise come to light after them
        stored = outputs[len(outputs) - len(self.effects.outputs) :]
        call = Call(arguments.state, arguments.subtrees, arguments.supplied, stored)
        made = iter(self.effects.apply(call))
        return (next(made) if is_made_anew(leaf) else leaf for leaf in self.result_leaves)
