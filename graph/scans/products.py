"""Sums of products, kept as lists of factors so that the order of the sums can be chosen."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache, reduce

from ...base.origin import Origin
from ...dsl.ir import algebra
from ...dsl.ir.algebra import multiplied
from ...dsl.ir.expr import TRUE, Expr, in_order, point_count, reads
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Stage, Value, stage_over

Product = list[Expr]

_MOST_TERMS, _MOST_FACTORS, _MOST_DEPTH = 8, 10, 32


def spread_stages(values: Sequence[Value]) -> set[Value]:
    """Find the plain stages that are larger than all that they are made from, such as outer products.

    `values` has operands first.
    """
    sources: dict[Value, int] = {}
    for value in values:
        is_plain = isinstance(value, Stage) and not value.reducer
        sources[value] = (
            max(map(sources.__getitem__, value.operands), default=0) if is_plain else value.size
        )
    return {v for v in values if isinstance(v, Stage) and sources[v] < v.size}


def expanded(
    root: Expr, stages: Collection[Value], states: Collection[Value] = ()
) -> list[Product]:
    """Multiply out an expression, through the reads of these plain stages.

    Taking a difference apart can cancel more than rounding did. So a sum is only opened if it reads one of
    `states`, or is of outer products, which were all rounded anyway, and two sums are never multiplied out.
    """

    def opens(e: Expr) -> bool:
        accesses = reads(e)
        if any(access.value in states for access in accesses):
            return True
        is_spread = any(a.value in stages for a in accesses) or all(
            a.free < e.free for a in accesses
        )
        return is_spread and (e.op in (Op.NEG, Op.DIV) or all(map(is_made_up, e.args)))

    def is_made_up(side: Expr) -> bool:
        """Whether it is a product or a formula, and not an element as it was given."""
        while side.op is Op.READ and side.value in stages:
            side = side.value.at(side.args)
        return side.op is not Op.READ and len(side.free) > 1

    def unrounded(widened: Expr) -> Expr | None:
        """The outer product that was rounded to a half type, only to be widened again."""
        e = widened.args[0]
        while e.op is Op.READ and e.value in stages:
            e = e.value.at(e.args)
        is_rounded = e.op is Op.CAST and e.args[0].dtype is widened.dtype is e.dtype.working
        return e.args[0] if is_rounded and e.args[0].op is Op.MUL else None

    @cache
    def terms_of(e: Expr, depth: int) -> list[Product]:
        terms = [[e]]
        if depth > _MOST_DEPTH:
            return terms
        if e.op is Op.MUL:
            left, right = (terms_of(arg, depth + 1) for arg in e.args)
            if 1 in (len(left), len(right)):
                terms = [a + b for a in left for b in right]
        elif e.op in (Op.ADD, Op.SUB, Op.NEG) and opens(e):
            *first, last = (terms_of(arg, depth + 1) for arg in e.args)
            sign = [] if e.op is Op.ADD else [algebra.const(-1, e.dtype)]
            terms = [term for side in first for term in side] + [term + sign for term in last]
        elif e.op is Op.DIV and opens(e) and e.args[1].free < e.free:
            inverse = algebra.apply(Op.DIV, 1, e.args[1])
            terms = [[*term, inverse] for term in terms_of(e.args[0], depth + 1)]
        elif e.op is Op.CAST and (exact := unrounded(e)):
            terms = terms_of(exact, depth + 1)
        elif e.op is Op.READ and e.value in stages:
            terms = terms_of(e.value.at(e.args), depth + 1)
        return (
            terms if len(terms) <= _MOST_TERMS and max(map(len, terms)) <= _MOST_FACTORS else [[e]]
        )

    return terms_of(root, 0)


def added(terms: Sequence[Product]) -> Expr:
    return reduce(lambda a, b: algebra.apply(Op.ADD, a, b), map(multiplied, terms))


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
    for factor in sorted(factors, key=lambda factor: -point_count(factor.free)):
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
