"""What a product costs on a CPU, given how its operands lie.

The unit is a multiply-add at the peak. The weights are fitted to timings on Zen 5, as
`benchmarks/contractions.py --fit` does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ....base.integers import ceil_div, rounded_up
from ....dsl.ir.contraction import Contraction
from ....dsl.ir.expr import Expr, point_count

VECTOR = 16
_CROWDING_STEP = 256  # elements; lines a multiple of this apart share a few sets of a cache

WEIGHTS = {
    "launch": 1_300_000,
    "copied": 16,
    "copied_vector": 43,
    "copied_square": 1.8,
    "term": 1.2,
    "narrow_term": 0.24,
    "output": 4.2,
    "dot_term": 1.3,
    "dot_output": 230,
    "lane_term": 1.7,
    "lane_operand": 12,
    "lane_crowded": 0.49,
    "lane_gather": 8,  # above its fit, as one across crowded lines can take 20 times as long
    "right_vector": 52,
    "right_square": 11,
    "right_gather": 34,
    "right_wasted": 1.5,
    "right_uneven": 43,
    "right_crowded": 11,
    "left_wasted": 0.42,
    "left_across": 31,
    "left_crowded": 19,
}


def _weighed(**counts: float) -> float:
    return sum(WEIGHTS[name] * count for name, count in counts.items())


@dataclass(frozen=True)
class Memory:
    """How far a read moves with each of its variables, and how many elements it reaches."""

    strides: Mapping[Expr, int]
    size: int

    @classmethod
    def dense(cls, variables: Sequence[Expr]) -> Memory:
        strides = {var: point_count(variables[k:]) for k, var in enumerate(variables, 1)}
        return cls(strides, point_count(variables))

    def among(self, variables: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple(var for var in variables if var in self.strides)

    def in_order(self, variables: Iterable[Expr]) -> tuple[Expr, ...]:
        """Outermost first."""
        return tuple(sorted(variables, key=lambda var: -self.strides.get(var, 0)))

    def step(self, variables: Sequence[Expr]) -> int:
        """The first of a walk through the variables, in which the last one is the fastest."""
        return next((self.strides[var] for var in reversed(self.among(variables))), 0)

    def run(self, variables: Sequence[Expr], step: int = 1) -> int:
        """For how many points that walk keeps to this step."""
        count = 1
        for var in reversed(self.among(variables)):
            if self.strides[var] != count * step:
                break
            count *= var.capacity
        return count

    def is_even(self, variables: Sequence[Expr]) -> bool:
        return self.run(variables, self.step(variables)) == point_count(self.among(variables))

    def is_crowded(self, variables: Sequence[Expr]) -> bool:
        return (step := self.step(variables)) > 0 and step % _CROWDING_STEP == 0

    def width(self, variables: Sequence[Expr]) -> float:
        """Of the vectors that the walk can load."""
        run = self.run(variables)
        return run / ceil_div(run, VECTOR) if self.is_even(variables) else math.gcd(run, VECTOR)

    def wasted(self, variables: Sequence[Expr]) -> float:
        """The elements that come along in the cache's lines, while only these variables move."""
        return self.size * max(VECTOR / self.run(self.in_order(variables)) - 1, 0)


def _padding(count: int) -> float:
    return rounded_up(count, VECTOR) / count


def copy_cost(source: Memory, order: Sequence[Expr]) -> float:
    size, run = source.size, source.run(order)
    if run > 1:
        return _weighed(launch=1, copied=size, copied_vector=size * _padding(run) / VECTOR)
    along = source.run(source.in_order(order[:-1]))
    return _weighed(
        launch=1, copied=size, copied_square=size * _padding(along) * _padding(order[-1].capacity)
    )


def tiled_cost(operands: Sequence[Memory], roles: Contraction, depths: Sequence[Expr]) -> float:
    """In register tiles."""
    columns = point_count(roles.columns)
    outputs = point_count((*roles.batch, *roles.rows)) * rounded_up(columns, VECTOR)
    terms = outputs * point_count(depths)
    return _weighed(term=terms, narrow_term=terms * (columns <= VECTOR), output=outputs) + sum(
        (_right_cost if memory.among(roles.columns) else _left_cost)(memory, roles, depths)
        for memory in operands
    )


def _right_cost(memory: Memory, roles: Contraction, depths: Sequence[Expr]) -> float:
    """Of packing it."""
    size, columns = memory.size, roles.columns
    if memory.run(columns) > 1 or columns[-1] not in memory.strides:
        moves = _weighed(right_vector=size / memory.width(columns))
    elif memory.step(depths) == 1 and (memory.is_even(depths) or memory.width(depths) == VECTOR):
        squares = size * _padding(point_count(columns)) * _padding(point_count(depths))
        moves = _weighed(right_square=squares)
    else:
        moves = _weighed(right_gather=size)
    return moves + _weighed(
        right_wasted=memory.wasted([*depths, *columns]),
        right_uneven=size / min(point_count(columns), VECTOR) * (not memory.is_even(depths)),
        right_crowded=size * (memory.is_crowded(columns) or memory.is_crowded(depths)),
    )


def _left_cost(memory: Memory, roles: Contraction, depths: Sequence[Expr]) -> float:
    """Of reading it where it lies."""
    return _weighed(
        left_wasted=memory.wasted([*roles.rows, *depths]),
        left_across=memory.size * (min(memory.step(roles.rows), memory.step(depths)) >= VECTOR),
        left_crowded=memory.size * memory.is_crowded(depths),
    )


def dots_cost(axes: Sequence[Expr], depths: Sequence[Expr]) -> float:
    """With vectors along the terms."""
    outputs = point_count(axes)
    return _weighed(dot_term=outputs * rounded_up(point_count(depths), VECTOR), dot_output=outputs)


def lanes_cost(operands: Sequence[Memory], axes: Sequence[Expr], depths: Sequence[Expr]) -> float:
    """With no matrices, and vectors along the last axis."""
    terms = point_count((*axes, *depths)) * _padding(axes[-1].capacity)
    crowding = sum(math.gcd(own.step(depths), _CROWDING_STEP) for own in operands) / _CROWDING_STEP
    return _weighed(
        lane_term=terms,
        lane_crowded=terms * crowding,
        lane_operand=sum(memory.size for memory in operands),
        lane_gather=terms * sum(memory.step(axes[-1:]) > 1 for memory in operands),
        output=point_count(axes),
    )
