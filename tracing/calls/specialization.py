"""A function that has been traced: how to tell whether it fits a call, and how to make that call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from ...base.errors import ArgumentError, NotFiniteError
from ...base.origin import Origin
from ...dsl.ir.interpreter import interpret
from ...dsl.ir.values import Value
from ...graph.computation import Computation
from ...runtime.building import executable_for
from ...runtime.executable import Executable
from ...runtime.storage import Cell
from ...schedules import records
from ..floats import Evaluate
from ..running import nan
from ..state.effects import Call, Effects, is_made_anew
from ..tensor import Tensor
from ..watched import same
from .arguments import Arguments
from .conditions import Conditions
from .entry_point import EntryPoint

_interpreting: ContextVar[bool] = ContextVar("interpreting", default=False)


@contextmanager
def interpreted() -> Iterator[None]:
    """Run everything on the NumPy interpreter: slow, but with no compiler to wait for or to doubt."""
    token = _interpreting.set(True)
    try:
        yield
    finally:
        _interpreting.reset(token)


@dataclass(eq=False)
class Specialization(EntryPoint):
    """The computation's outputs are the function's results, and then what its effects store."""

    computation: Computation
    assumptions: list[tuple[Evaluate, Any]]
    conditions: Conditions | None = None  # one that runs at once, and only once, has none
    effects: Effects | None = None
    is_reusable: bool = True
    # The plain values that it reads and then changes: each one's key and line, and a hash of it.
    counts: Mapping[tuple[Any, Origin | None], int] = field(default_factory=dict)
    rebound: dict[Value, Value] | None = None  # the effects as assignments, if they can be that
    _built: tuple[int, Executable] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        computation = self.computation
        self.written = [
            k for k, value in enumerate(computation.inputs) if value in computation.updates
        ]
        self.outputs = [(value.shape, value.dtype) for value in computation.outputs]
        self.checks = computation.checks

    @property
    def executable(self) -> Executable:
        if self._built is None or self._built[0] != records.changes():
            self._built = records.changes(), executable_for(self.computation, self.device)
        return self._built[1]

    @executable.setter
    def executable(self, loaded: Executable) -> None:
        self._built = records.changes(), loaded

    def fits(self, arguments: Arguments) -> bool:
        for evaluate, outcome in self.assumptions:
            if not same(evaluate(arguments.floats), outcome):
                return False
        return self.conditions is None or self.conditions.hold(arguments)

    @property
    def changed(self) -> object:
        """The name of the state that last kept it from fitting a call."""
        return self.conditions and self.conditions.snapshot.changed

    @property
    def results(self) -> Sequence[Value]:
        return self.computation.outputs[: sum(leaf is Tensor for leaf in self.result_leaves)]

    def self_contained(self) -> Specialization:
        """The same with no Python state to look after, as a saved program is."""
        if self.conditions and self.conditions.as_is:
            raise ArgumentError(
                "this program was compiled for an argument that it also reaches by another route, "
                "which a saved one could not tell; compile it with a tensor of its own for each"
            )
        if not self.effects:
            return self
        computation = self.computation
        if self.rebound is None or self.rebound.keys() & computation.updates.keys():
            raise ArgumentError(
                "this program changes Python state, which a saved one does not have; if only its "
                "first call does, compile it after that, and else keep the state in tensors and "
                "write those with .assign(value)"
            )
        inputs = set(computation.inputs)
        updates = {old: new for old, new in self.rebound.items() if old in inputs}
        in_place = replace(
            computation, outputs=self.results, updates={**computation.updates, **updates}
        )
        return replace(self, computation=in_place, effects=None)

    def _finish(self, arguments: Arguments, outputs: list[Cell]) -> Iterable[Any]:
        if not self.effects:
            return self.result_leaves
        if self.checks and self.effects.has_writes:
            self.device.synchronize()  # a GPU's fault would otherwise come to light after them
        stored = outputs[len(outputs) - len(self.effects.outputs) :]
        call = Call(arguments.state, arguments.subtrees, arguments.floats, stored)
        made = iter(self.effects.apply(call))
        return (next(made) if is_made_anew(leaf) else leaf for leaf in self.result_leaves)

    def _compute(self, inputs: Sequence[Cell]) -> list[Cell]:
        if not _interpreting.get():
            return super()._compute(inputs)
        outputs = self.new_outputs()
        self._raise_for(_interpret(self.computation, inputs, outputs))
        return outputs

    def _nan_error(self, inputs: Sequence[Cell]) -> NotFiniteError:
        return nan.error_for(self.computation, [backing.read() for backing in inputs])


def _interpret(
    computation: Computation, inputs: Sequence[Cell], outputs: Sequence[Cell]
) -> int | None:
    backings = dict(zip(computation.inputs, inputs, strict=True))
    arrays = {value: backing.read() for value, backing in backings.items()}
    results = [result.copy() for result in interpret(computation.roots, arrays)]
    targets = [*outputs, *(backings[old] for old in computation.updates)]
    for number, flag in enumerate(results[len(targets) :]):
        if flag:
            return number
    for target, result in zip(targets, results, strict=False):
        target.write(result)
    return None
