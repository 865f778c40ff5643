"""`Computation`: what a traced function does, as the roots of a graph of values."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..dsl.ir.operations import Op
from ..dsl.ir.values import Check, Sizes, Stage, Value


@dataclass(frozen=True)
class Computation:
    """What a traced function does. `updates` maps an input to the value that it holds afterwards."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    updates: Mapping[Value, Value] = field(default_factory=dict)
    checks: Sequence[Check] = ()
    # What may have pinned schedules: one for each function that was traced, with its operator's name.
    pins: Collection[tuple[Any, str]] = ()
    is_rewritten: bool = False  # the first passes have run, and only its planning is left

    @property
    def roots(self) -> list[Value]:
        return [*self.outputs, *self.updates.values(), *(check.flag for check in self.checks)]

    @property
    def sizes(self) -> Sizes | None:
        """The input that has them, if some size changes from call to call."""
        return next((value for value in self.inputs if isinstance(value, Sizes)), None)

    @property
    def flags(self) -> set[Value]:
        return {check.flag for check in self.checks}

    @property
    def replaced_inputs(self) -> dict[Value, Value]:
        """`updates` the other way round: from each new value to its input."""
        return {new: old for old, new in self.updates.items()}

    @property
    def partial_writes(self) -> dict[Value, Value]:
        """The part of `replaced_inputs` whose new value keeps the old elements where a condition fails."""
        return {
            new: old
            for old, new in self.updates.items()
            if isinstance(new, Stage) and not new.reducer and new.shape == old.shape
            if new.body.op is Op.SELECT and new.body.args[2] is old.element
        }

    def with_inputs(self, new: Mapping[Value, Value]) -> Computation:
        """For roots that read the `new` inputs already."""
        updates = {new[old]: value for old, value in self.updates.items()}
        return replace(self, inputs=[new[old] for old in self.inputs], updates=updates)

    def with_roots(self, roots: Sequence[Value]) -> Computation:
        new = iter(roots)
        return replace(
            self,
            outputs=[next(new) for _ in self.outputs],
            updates={old: next(new) for old in self.updates},
            checks=[replace(check, flag=next(new)) for check in self.checks],
        )
