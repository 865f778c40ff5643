"""`Computation`: what a traced function does, as the roots of a graph of values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..dsl.ir.values import Check, Value


@dataclass(frozen=True)
class Computation:
    """What a traced function does. `updates` maps an input to the value that it holds afterwards."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    updates: Mapping[Value, Value] = field(default_factory=dict)
    checks: Sequence[Check] = ()

    @property
    def roots(self) -> list[Value]:
        return [*self.outputs, *self.updates.values(), *(check.flag for check in self.checks)]

    @property
    def flags(self) -> set[Value]:
        return {check.flag for check in self.checks}

    @property
    def replaced_inputs(self) -> dict[Value, Value]:
        """`updates` the other way round: from each new value to its input."""
        return {new: old for old, new in self.updates.items()}

    def with_roots(self, roots: Sequence[Value]) -> Computation:
        new = iter(roots)
        return Computation(
            self.inputs,
            [next(new) for _ in self.outputs],
            {old: next(new) for old in self.updates},
            [replace(check, flag=next(new)) for check in self.checks],
        )
