"""What a product costs on a CPU, given how its operands lie.

The unit is a multiply-add at the peak of vectors with 16 lanes. The weights are fitted to timings on
Zen 5, as `benchmarks/contractions.py --fit` does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ....base.integers import ceil_div, rounded_up
from ....dsl.ir.contraction import Contraction
from ....dsl.ir.expr import Expr, point_count

Order = tuple[Expr, ...]

_FITTED_LANES, _THIN_ROWS = 16, 8
_LINE = 16  # elements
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

    def wasted(self, variables: Sequence[Expr]) -> float:
        """The elements that come along in the cache's lines, while only these variables move."""
        return self.size * max(_LINE / self.run(self.in_order(variables)) - 1, 0)


@dataclass(frozen=True)
class Costs:
    """For vectors of so many `lanes`."""

    lanes: int

    def _padding(self, count: int) -> float:
        return rounded_up(count, self.lanes) / count

    def _width(self, memory: Memory, variables: Sequence[Expr]) -> float:
        """Of the vectors that a walk through the variables can load."""
        run, lanes = memory.run(variables), self.lanes
        return run / ceil_div(run, lanes) if memory.is_even(variables) else math.gcd(run, lanes)

    def of_copy(self, source: Memory, order: Sequence[Expr]) -> float:
        size, run = source.size, source.run(order)
        if run > 1:
            return _weighed(
                launch=1, copied=size, copied_vector=size * ceil_div(run, self.lanes) / run
            )
        along = source.run(source.in_order(order[:-1]))
        squares = size * self._padding(along) * self._padding(order[-1].capacity)
        return _weighed(launch=1, copied=size, copied_square=squares)

    def of_product(
        self, operands: Sequence[Memory], axes: Order, depths: Order, roles: Contraction | None
    ) -> float:
        """Under the schedule that such operands get."""
        terms = point_count(depths)
        is_thin = not roles or (point_count(roles.rows) <= _THIN_ROWS and terms >= 4 * self.lanes)
        if is_thin and terms >= self.lanes and all(own.run(depths) == terms for own in operands):
            return self._of_dots(axes, depths)
        if roles:
            return self._of_tiles(operands, roles, depths)
        return self._of_lanes(operands, axes, depths)

    def _terms(self, count: float) -> float:
        return count * _FITTED_LANES / self.lanes

    def _of_tiles(self, operands: Sequence[Memory], roles: Contraction, depths: Order) -> float:
        columns = point_count(roles.columns)
        outputs = point_count((*roles.batch, *roles.rows)) * rounded_up(columns, self.lanes)
        terms = self._terms(outputs * point_count(depths))
        own = _weighed(term=terms, narrow_term=terms * (columns <= self.lanes), output=outputs)
        return own + sum(
            (self._of_packing if memory.among(roles.columns) else _in_place)(memory, roles, depths)
            for memory in operands
        )

    def _of_packing(self, memory: Memory, roles: Contraction, depths: Order) -> float:
        size, columns = memory.size, roles.columns
        has_squares = memory.is_even(depths) or self._width(memory, depths) == self.lanes
        if memory.run(columns) > 1 or columns[-1] not in memory.strides:
            moves = _weighed(right_vector=size / self._width(memory, columns))
        elif memory.step(depths) == 1 and has_squares:
            padding = self._padding(point_count(columns)) * self._padding(point_count(depths))
            moves = _weighed(right_square=size * padding)
        else:
            moves = _weighed(right_gather=size)
        return moves + _weighed(
            right_wasted=memory.wasted([*depths, *columns]),
            right_uneven=size / min(point_count(columns), _LINE) * (not memory.is_even(depths)),
            right_crowded=size * (memory.is_crowded(columns) or memory.is_crowded(depths)),
        )

    def _of_dots(self, axes: Order, depths: Order) -> float:
        """With vectors along the terms."""
        outputs = point_count(axes)
        terms = self._terms(outputs * rounded_up(point_count(depths), self.lanes))
        return _weighed(dot_term=terms, dot_output=outputs)

    def _of_lanes(self, operands: Sequence[Memory], axes: Order, depths: Order) -> float:
        """With no matrices, and vectors along the last axis."""
        terms = point_count((*axes, *depths)) * self._padding(axes[-1].capacity)
        crowding = sum(math.gcd(own.step(depths), _CROWDING_STEP) for own in operands)
        return _weighed(
            lane_term=self._terms(terms),
            lane_crowded=terms * (crowding / _CROWDING_STEP),
            lane_operand=sum(memory.size for memory in operands),
            lane_gather=terms * sum(memory.step(axes[-1:]) > 1 for memory in operands),
            output=point_count(axes),
        )


def _in_place(memory: Memory, roles: Contraction, depths: Order) -> float:
    """The cost of reading a left operand where it lies."""
    return _weighed(
        left_wasted=memory.wasted([*roles.rows, *depths]),
        left_across=memory.size * (min(memory.step(roles.rows), memory.step(depths)) >= _LINE),
        left_crowded=memory.size * memory.is_crowded(depths),
    )
