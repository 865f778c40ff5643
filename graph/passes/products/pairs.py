"""Writes a network as stages that each multiply two operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ....base.integers import rounded_up
from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import Expr, Role, in_order, point_count, reads
from ....dsl.ir.operations import Reducer
from ....dsl.ir.values import Stage, stage_over
from ..layouts.storage import stride_in
from .network import VECTOR, Network, Order, Variables, factors_of, windows_in

_FIRST_WINDOW_SLOT = 1 << 10


def in_pairs(stage: Stage, network: Network, order: Order) -> Stage:
    """A stage that equals this one, whose terms `network` has."""
    details = {name: getattr(stage, name) for name in ("origin", "order", "scope", "may_recompute")}
    pending = set(network.bounds)

    def operands(own: Order) -> tuple[list[Expr], list[Expr], Expr]:
        """The two parts, the variables to sum, and the bounds on those."""
        # By what they read, so that equal products of different networks come out alike, and merge.
        sides = sorted(map(product, own.parts), key=lambda e: [x.value.order for x in reads(e)])
        sides = sides or [*network.among(own.members), algebra.const(1, stage.dtype)]
        gone = (sides[0].free | sides[1].free) - network.kept_by(own.members)
        summed = sorted(in_order(gone), key=lambda var: _stride(var, sides), reverse=True)
        bounds = {b for b in pending if own is order or not b.free.isdisjoint(summed)}
        pending.difference_update(bounds)
        return sides, summed, algebra.all_of(bounds)

    def product(own: Order) -> Expr:
        if not (own.parts or network.lone(own.members)):
            return network.among(own.members)[0]
        sides, summed, where = operands(own)
        return _stored(sides, summed, where, network.kept_by(own.members), details)

    sides, summed, where = operands(order)
    body = algebra.multiplied(sides)
    last = stage_over(stage.axes, body, Reducer.SUM, summed, where, **details)
    if network.scales:
        scaled = algebra.multiplied([last.element, *network.scales])
        last = stage_over(stage.axes, scaled, **details)
    remark = f"a sum of products of {len(network.factors)} factors is multiplied in pairs"
    return replace(last, name=stage.name, remark=remark, is_recomputation=stage.is_recomputation)


def regrouped(stage: Stage) -> Stage:
    """A contraction with the factors of each side together, so that each side is one packed operand."""
    factors = list(factors_of(stage.body, opens=False))
    if not stage.contraction or sum(bool(e.free) for e in factors) < 3:
        return stage
    right = [e for e in factors if not e.free.isdisjoint(stage.contraction.columns)]
    left = [e for e in factors if e not in right]
    if not (left and right):
        return stage
    return replace(stage, body=algebra.multiplied(list(map(algebra.multiplied, (left, right)))))


def _stored(
    sides: Sequence[Expr], summed: Sequence[Expr], where: Expr, kept: Variables, details: Any
) -> Expr:
    """A read of the sum. Where only `i + k` matters of two variables, that is one axis."""
    subscripts: dict[Expr, Expr] = {}
    for slot, window in enumerate(windows_in([*sides, where], kept), _FIRST_WINDOW_SLOT):
        place = affine.variable(slot, window.hi - window.lo + 1, Role.SPARE)
        subscripts[place] = affine.plus(window, -window.lo)
        sides = [algebra.replace(e, {window: affine.plus(place, window.lo)}) for e in sides]
        where = algebra.replace(where, {window: affine.plus(place, window.lo)})
    first, second = sides
    axes = _laid_out(first, second, (first.free | second.free).difference(summed))
    stage = stage_over(axes, algebra.multiplied(sides), Reducer.SUM, summed, where, **details)
    return algebra.read(stage, [subscripts.get(axis, axis) for axis in axes])


def _stride(var: Expr, sides: Sequence[Expr]) -> int:
    """In the largest operand that has the variable."""
    using = [e for e in reads(*sides) if var in e.free]
    return stride_in(max(using, key=lambda e: e.value.size), var) if using else 0


def _laid_out(first: Expr, second: Expr, axes: Variables) -> list[Expr]:
    """As a batch of matrices whose columns fill their vectors, or else like the larger operand."""
    stride = partial(_stride, sides=(first, second))

    def waste(columns: Variables) -> tuple[float, bool]:
        count = point_count(columns)
        return rounded_up(count, VECTOR) / count, all(stride(var) != 1 for var in columns)

    batch = axes & first.free & second.free
    columns, rows = sorted((axes - second.free, axes - first.free), key=waste)
    groups = batch, rows, columns
    is_lane = any(stride(var) == 1 and var.capacity >= VECTOR for var in batch)
    if is_lane or not rows or point_count(columns) < VECTOR // 2:
        groups = (axes, frozenset(), frozenset())
    return [var for group in groups for var in sorted(in_order(group), key=stride, reverse=True)]
