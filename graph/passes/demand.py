"""Finds the part of each stage that is ever read, such as the lower triangle of causal scores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeGuard

from ...dsl.ir import algebra
from ...dsl.ir.conditions import eliminate, guards_of, implies, is_affine, is_skippable
from ...dsl.ir.expr import FALSE, TRUE, Expr, reads
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Computed, Input, Scatter, Stage, Value, topological


def find_domains(roots: Sequence[Value]) -> list[Value]:
    """Give each stage, as its domain, the bounds and block flags that all of its reads are under."""
    # What conditions are made of goes first, so that it is there for as many stages as can be.
    order = topological([*(v for v in topological(roots) if _may_bound(v)), *roots])
    position = {value: k for k, value in enumerate(order)}
    demands: dict[Value, list[Expr]] = defaultdict(list, {root: [TRUE] for root in roots})
    limited: dict[Value, Value] = {}
    for value in reversed(order):
        if _may_skip(value) and (domain := _common_part(demands[value])) is not TRUE:
            # A bound from data must be known before the stage runs.
            terms = [
                t
                for t in algebra.conjuncts(domain)
                if all(position[r.value] < position[value] for r in reads(t))
            ]
            limited[value] = replace(value, domain=algebra.all_of(terms))
        for operand, demand in _demands_of(limited.get(value, value)):
            demands[operand].append(demand)

    new: dict[Value, Value] = {}
    for value in order:
        new[value] = limited.get(value, value).with_operands(new.__getitem__)
    return [new[root] for root in roots]


def _may_bound(value: Value) -> bool:
    return isinstance(value, Input | Computed) and not value.dtype.is_floating_point


def _may_skip(value: Value) -> TypeGuard[Stage]:
    """What a sweep carries from tile to tile is kept up for every row."""
    if not isinstance(value, Stage):
        return False
    return not value.sweep or max(value.sweep.slots) < len(value.shape)


def _demands_of(value: Value) -> Iterator[tuple[Value, Expr]]:
    if not isinstance(value, Computed):
        yield from ((operand, TRUE) for operand in value.operands)
        return
    if isinstance(value, Scatter):
        yield value.base, TRUE
    # Conditions and addresses may become loop bounds, which are evaluated outside any guard.
    yield from ((access.value, TRUE) for access in reads(*value.expressions[1:]))
    for node, guard in guards_of(value.body, value.needed).items():
        if node.op is Op.READ:
            yield node.value, _on_own_axes(node, guard)


def _on_own_axes(access: Expr, guard: Expr) -> Expr:
    """What the guard of a read says about the position that is read."""
    if guard is TRUE or guard is FALSE or not isinstance(access.value, Stage):
        return TRUE
    axis_of = {
        i: axis for i, axis in zip(access.args, access.value.axes, strict=True) if i.op is Op.VAR
    }
    bounds = algebra.all_of(filter(is_affine, algebra.conjuncts(guard)))
    projected, _ = eliminate(bounds, bounds.free - axis_of.keys())
    flags = (term for term in algebra.conjuncts(guard) if not is_affine(term))
    # A variable shorter than its axis has had conditions settled that the axis would not settle.
    usable = {var for var, axis in axis_of.items() if var.extent == axis.extent}
    terms = (
        t for t in (*algebra.conjuncts(projected), *flags) if t.free <= usable and is_skippable(t)
    )
    return algebra.substitute(algebra.all_of(terms), axis_of)


def _common_part(conditions: Sequence[Expr]) -> Expr:
    if TRUE in conditions:
        return TRUE
    candidates = {term for condition in conditions for term in algebra.conjuncts(condition)}
    return algebra.all_of(t for t in candidates if all(implies(c, t) for c in set(conditions)))
