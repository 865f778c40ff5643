"""A sum of products as a set of factors, and the orders in which those can be multiplied in pairs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ....base.integers import rounded_up
from ....dsl.ir import affine, algebra
from ....dsl.ir.conditions import is_affine
from ....dsl.ir.expr import TRUE, ZERO, Expr, Role, point_count, reads
from ....dsl.ir.lengths import is_ragged
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Stage, Value

MOST_FACTORS = 7  # the search goes through 3 ** n pairs of subsets
VECTOR = 16
# In multiply-adds of a matrix product: to write or read an element, to launch a kernel, and for a term
# that no register tile shares the loads of.
_ELEMENT_COST, _LAUNCH_COST, _UNSHARED_COST = 8, 100_000, 3
_LEAST_ROWS = 4

Variables = frozenset[Expr]


def factors_of(e: Expr, opens: bool = True) -> Iterator[Expr]:
    """It `opens` the outer products that it reads, such as a gradient stores for itself."""
    if e.op in (Op.MUL, Op.NEG):
        yield from [algebra.const(-1, e.dtype)] * (e.op is Op.NEG)
        for arg in e.args:
            yield from factors_of(arg, opens)
    elif opens and is_plain_read(e) and _is_outer_product(e.value):
        yield from factors_of(e.value.at(e.args))
    else:
        yield e


def is_plain_read(e: Expr) -> bool:
    """Whether it can give way to the body of what it reads."""
    return e.op is Op.READ and not reads(*e.args) and algebra.inside(e.args, e.value.shape) is TRUE


def _is_outer_product(value: Value) -> bool:
    return (
        isinstance(value, Stage)
        and not (value.reducer or value.sweep)
        and value.body.op is Op.MUL
        and all(len(side.free) < len(value.body.free) for side in value.body.args)
    )


def variables_in(expressions: Iterable[Expr]) -> Variables:
    return frozenset().union(*(e.free for e in expressions))


def windows_in(factors: Sequence[Expr], kept: Variables) -> list[Expr]:
    """The subscripts, such as `i + k`, outside which the factors do not use some kept variables at all."""
    indices = dict.fromkeys(index for access in reads(*factors) for index in access.args)
    return [
        index
        for index in indices
        if index.op is Op.LINEAR and len(index.free) > 1 and index.free <= kept and not reads(index)
        if not any(map(is_ragged, (var.extent for var in index.free)))
        if index.hi - index.lo + 1 < point_count(index.free)
        if index.free.isdisjoint(variables_in(algebra.replace(e, {index: ZERO}) for e in factors))
    ]


class Order(NamedTuple):
    """How to multiply some of the factors: one of them, or the products of two parts."""

    cost: float
    members: int  # as bits
    parts: tuple[Order, ...] = ()


@dataclass(frozen=True)
class Network:
    """The sum over all variables but the `axes`. Each of the `bounds` is a condition on some factor's."""

    axes: tuple[Expr, ...]
    summed: tuple[Expr, ...]
    factors: tuple[Expr, ...]
    scales: tuple[Expr, ...]  # the factors that have no variable
    bounds: tuple[Expr, ...]

    @classmethod
    def of(cls, value: Value) -> Network | None:
        is_sum = isinstance(value, Stage) and value.reducer is Reducer.SUM
        if not (is_sum and value.dtype.is_floating_point and value.size):
            return None
        assert isinstance(value, Stage)
        every, bounds = list(factors_of(value.body)), algebra.conjuncts(value.where)
        factors, scales = ([e for e in every if bool(e.free) is own] for own in (True, False))
        if value.sweep or not 2 <= len(factors) <= MOST_FACTORS:
            return None
        for bound in bounds:
            if (
                reads(bound)
                or not is_affine(bound)
                or not any(bound.free <= e.free for e in factors)
            ):
                return None
        if not variables_in(factors).issuperset(value.reduce_axes):
            return None
        return cls(value.axes, value.reduce_axes, tuple(factors), tuple(scales), bounds)

    def joined(self, operand: Value, inner: Network) -> Network | None:
        """With the factors of an operand in place of the one read of it."""
        uses = [
            e for e in (*self.factors, *self.scales) if any(x.value is operand for x in reads(e))
        ]
        if len(uses) != 1 or not (uses[0].free and is_plain_read(uses[0])) or inner.bounds:
            return None
        if self.bounds or len(self.factors) + len(inner.factors) - 1 > MOST_FACTORS:
            return None
        first = len(self.axes) + len(self.summed)
        summed = [
            affine.variable(k, x.extent, Role.SPARE) for k, x in enumerate(inner.summed, first)
        ]
        values = dict(zip((*inner.axes, *inner.summed), (*uses[0].args, *summed), strict=True))
        factors = [e for e in self.factors if e is not uses[0]]
        factors += algebra.substitute_all(inner.factors, values)
        if not (all(e.free for e in factors) and variables_in(factors).issuperset(self.summed)):
            return None
        return Network(
            self.axes, (*self.summed, *summed), tuple(factors), self.scales + inner.scales, ()
        )

    @property
    def whole(self) -> int:
        return (1 << len(self.factors)) - 1

    def among(self, members: int) -> list[Expr]:
        return [e for k, e in enumerate(self.factors) if members >> k & 1]

    def kept_by(self, members: int) -> Variables:
        """The variables that the product of these factors still has."""
        own = variables_in(self.among(members))
        kept = variables_in((*self.axes, *self.among(self.whole & ~members)))
        return own & (kept | variables_in(b for b in self.bounds if not b.free <= own))

    def lone(self, member: int) -> Variables:
        """The variables that only this factor has, and that it can so sum by itself."""
        return variables_in(self.among(member)) - self.kept_by(member)

    @property
    def has_orders(self) -> bool:
        return len(self.factors) > 2 or bool(self.lone(1) or self.lone(2))

    def _sizes(self, members: int) -> tuple[int, float]:
        """The elements of that product, and by what factor its windows overlap."""
        factors, kept = self.among(members), self.kept_by(members)
        if members.bit_count() == 1:
            return min(point_count(kept), sum(e.value.size for e in reads(*factors)) or 1), 1
        windows = windows_in(factors, kept) if members != self.whole else ()
        overlap = math.prod(point_count(e.free) / (e.hi - e.lo + 1) for e in windows)
        return round(point_count(kept) / overlap), overlap

    def _lone_cost(self, member: int) -> float:
        terms = point_count(variables_in(self.among(member)))
        return _ELEMENT_COST * terms + _LAUNCH_COST if self.lone(member) else 0

    def _pair_cost(self, left: int, right: int, sizes: dict[int, tuple[int, float]]) -> float:
        a, b, kept = self.kept_by(left), self.kept_by(right), self.kept_by(left | right)
        rows, columns = point_count(kept - b), point_count(kept - a)
        each = min(
            (
                rounded_up(across, VECTOR) / across if down >= _LEAST_ROWS else _UNSHARED_COST
                for down, across in ((rows, columns), (columns, rows))
            ),
        )
        terms = point_count(a | b) / sizes[left | right][1]
        elements = sum(sizes[members][0] for members in (left, right, left | right))
        return terms * min(each, _UNSHARED_COST) + _ELEMENT_COST * elements + _LAUNCH_COST

    @cached_property
    def orders(self) -> list[Order]:
        """The best for each last pair, the cheapest first."""
        sizes = {members: self._sizes(members) for members in range(1, self.whole + 1)}
        best = {1 << k: Order(self._lone_cost(1 << k), 1 << k) for k in range(len(self.factors))}
        found: list[Order] = []
        for members in (members for members in sizes if members not in best):
            lefts = (k for k in range(1, members) if k & members == k and k < members ^ k)
            found = sorted(
                Order(
                    best[k].cost + best[members ^ k].cost + self._pair_cost(k, members ^ k, sizes),
                    members,
                    (best[k], best[members ^ k]),
                )
                for k in lefts
            )
            best[members] = found[0]
        return found


def cost_as_written(stage: Stage) -> float:
    """With the outer products that it reads."""
    outer = [x for x in stage.operands if _is_outer_product(x)]
    elements = sum(x.size for x in (stage, *stage.operands, *outer))
    return stage.work * _term_cost(stage) + _ELEMENT_COST * elements + _LAUNCH_COST


def _term_cost(stage: Stage) -> int:
    """No packed operand holds a factor that varies with rows and columns, as `x[b, i] - mean[k, i]` does."""
    factors = [e for e in factors_of(stage.body, opens=False) if e.free]
    unshared = _UNSHARED_COST + max(len(factors) - 2, 0)
    if not (roles := stage.contraction):
        return unshared
    is_mixed = any(
        all(e.free.intersection(group) for group in (roles.rows, roles.columns, stage.reduce_axes))
        for e in factors
    )
    return unshared if is_mixed else 1
