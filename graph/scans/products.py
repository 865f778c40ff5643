"""Sums of products, kept as lists of factors so that the order of the sums can be chosen."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce

from ...base.origin import Origin
from ...dsl.ir import algebra
from ...dsl.ir.expr import TRUE, Expr, in_order, reads
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Stage, Value, stage_over

Product = list[Expr]

MOST_TERMS = 12


def spread_stages(values: Sequence[Value], formulas: Collection[Value] = ()) -> set[Value]:
    """Find the plain stages that are larger than all that they are made from, such as outer products.

    `values` has operands first. `formulas` are inputs that count as made from nothing.
    """
    sources: dict[Value, int] = {}
    for value in values:
        is_plain = isinstance(value, Stage) and not value.reducer
        own = 0 if value in formulas else value.size
        sources[value] = (
            max(map(sources.__getitem__, value.operands), default=0) if is_plain else own
        )
    return {v for v in values if isinstance(v, Stage) and sources[v] < v.size}


def opener(stages: Collection[Value], others: Collection[Value] = ()) -> Callable[[Expr], bool]:
    """For `expanded`: enter these stages, and any sum that is an outer one or reads them or `others`."""

    def opens(e: Expr) -> bool:
        if e.op is Op.READ:
            return e.value in stages
        accesses = reads(e)
        is_outer = all(points(access.free) < points(e.free) for access in accesses)
        return is_outer or any(a.value in stages or a.value in others for a in accesses)

    return opens


def expanded(e: Expr, opens: Callable[[Expr], bool]) -> list[Product]:
    """Multiply out `e`. Sums, and reads of plain stages, are entered only where `opens` holds."""
    if e.op is Op.MUL:
        left, right = (expanded(arg, opens) for arg in e.args)
        terms = [a + b for a in left for b in right]
    elif e.op in (Op.ADD, Op.SUB, Op.NEG) and opens(e):
        *first, last = (expanded(arg, opens) for arg in e.args)
        sign = [] if e.op is Op.ADD else [algebra.const(-1, e.dtype)]
        terms = [term for side in first for term in side] + [term + sign for term in last]
    elif e.op is Op.DIV and opens(e.args[0]) and not opens(e.args[1]):
        terms = [
            [*term, algebra.apply(Op.DIV, 1, e.args[1])] for term in expanded(e.args[0], opens)
        ]
    elif e.op is Op.READ and opens(e):
        terms = expanded(e.value.at(e.args), opens)
    else:
        return [[e]]
    return terms if len(terms) <= MOST_TERMS else [[e]]


def multiplied(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: algebra.apply(Op.MUL, a, b), factors)


def added(terms: Sequence[Product]) -> Expr:
    return reduce(lambda a, b: algebra.apply(Op.ADD, a, b), map(multiplied, terms))


def points(variables: Collection[Expr]) -> int:
    return math.prod(var.extent for var in variables)


def summed(
    factors: Product,
    over: Sequence[Expr],
    axes: Sequence[Expr],
    origin: Origin,
    where: Expr = TRUE,
) -> Product:
    """Sum a product over some variables. The factors that use none of them stay outside the sum.

    `axes` has all the other variables, in the order that the new stage should have them.
    """
    if not (over := [var for var in over if var.op is Op.VAR]):
        return factors
    inside = [factor for factor in factors if not factor.free.isdisjoint(over)]
    outside = [factor for factor in factors if factor.free.isdisjoint(over)]
    body = multiplied(_operands(inside, origin) or [algebra.const(1, factors[0].dtype)])
    own = [axis for axis in axes if axis in body.free | where.free]
    total = stage_over(own, body, Reducer.SUM, over, where, origin=origin)
    return [algebra.read(total, own), *outside]


def _operands(factors: Product, origin: Origin) -> Product:
    """Multiply each factor into one that has all its variables, so that a contraction gets two reads."""
    alike: dict[frozenset[Expr], Product] = {}
    for factor in sorted(factors, key=lambda factor: -points(factor.free)):
        alike.setdefault(factor.free, []).append(factor)
    if len(alike) == 1:
        return factors
    groups: list[Product] = []
    for factor in (_stored(group, origin) for group in alike.values()):
        hosts = [group for group in groups if factor.free <= group[0].free]
        if hosts:
            hosts[-1].append(factor)
        else:
            groups.append([factor])
    return groups[0] if len(groups) == 1 else [_stored(group, origin) for group in groups]


def _stored(group: Product, origin: Origin) -> Expr:
    """A read of a stage that holds the product, with its axes in the order of its first factor's."""
    host = group[0]
    if len(group) == 1 or not host.free:
        return multiplied(group)
    used = (var for access in reads(host) for index in access.args for var in in_order(index.free))
    axes = list(dict.fromkeys((*used, *in_order(host.free))))
    return algebra.read(stage_over(axes, multiplied(group[::-1]), origin=origin), axes)
