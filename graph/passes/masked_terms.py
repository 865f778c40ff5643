"""Moves masks between a reduction's `where` and the values that it reduces, whichever is cheaper.

Within a block, a product is fastest if the removed terms are zeros, as it then tests nothing. Whole
blocks can only be skipped by a `where`, so a mask that was written as zeros, or as -inf before a
softmax, must become one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce

from ...dsl.ir import affine, algebra
from ...dsl.ir.algebra import apply, conjuncts
from ...dsl.ir.conditions import as_masked, is_mask, is_skippable
from ...dsl.ir.expr import FALSE, TRUE, ZERO, Expr, in_order, reads, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Stage, Value, stage_over, topological
from ..network import replaced

_VANISHING = -1e4  # a score so low is there to be given no weight


def zero_masked_factors(roots: Sequence[Value]) -> list[Value]:
    """Put zeros in a product's factor where all of its readers remove it anyway.

    The schedule finds them there, and need not copy the factor to mask it.
    """
    order = topological(roots)
    unread = _masks_of_readers(order, roots)
    zeroed: dict[Value, set[Expr]] = defaultdict(set)
    for stage in order:
        if isinstance(stage, Stage) and stage.contraction and _is_dot(stage):
            for factor in stage.body.args:
                source = factor.value
                if factor.op is Op.READ and isinstance(source, Stage) and not source.reducer:
                    zeroed[source] |= unread[source] & _on_own_axes(factor, _masks(stage))
    if not any(zeroed.values()):
        return list(roots)

    def changed(stage: Stage) -> Stage:
        if zeros := zeroed.get(stage):
            return replace(stage, body=algebra.masked(algebra.all_of(zeros), stage.body))
        needless = unread[stage] if stage.contraction else set()
        if stage.reducer is Reducer.SUM and stage.body.op is Op.READ:
            zeros = zeroed.get(stage.body.value, set())
            needless = {m for m in _masks(stage) if zeros & _on_own_axes(stage.body, {m})}
        if not needless:
            return stage
        return replace(stage, where=algebra.all_of(set(conjuncts(stage.where)) - needless))

    return replaced(roots, {stage: changed(stage) for stage in order if isinstance(stage, Stage)})


def _is_dot(stage: Stage) -> bool:
    return (
        stage.reducer is Reducer.SUM and stage.body.op is Op.MUL and stage.dtype.is_floating_point
    )


def _masks(stage: Stage) -> set[Expr]:
    """The conjuncts of its `where` that are tested for each element."""
    return {term for term in conjuncts(stage.where) if is_mask(term) and not is_skippable(term)}


def _on_own_axes(access: Expr, masks: set[Expr]) -> set[Expr]:
    """Those of the masks that the position which is read decides, in terms of that position."""
    pairs = zip(access.args, access.value.axes, strict=True)
    axis_of = {i: axis for i, axis in pairs if i.op is Op.VAR and i.extent == axis.extent}
    return {algebra.substitute(mask, axis_of) for mask in masks if mask.free <= axis_of.keys()}


def _masks_of_readers(order: Sequence[Value], roots: Sequence[Value]) -> dict[Value, set[Expr]]:
    """For each value, the masks outside which nothing looks at it."""
    found: dict[Value, set[Expr]] = {root: set() for root in roots}
    for value in reversed(order):
        if not (isinstance(value, Stage) and (masks := found[value] | _masks(value))):
            found |= {operand: set() for operand in value.operands}
            continue
        for access in reads(value.body):
            own = _on_own_axes(access, masks)
            found[access.value] = found.get(access.value, own) & own
        found |= {access.value: set() for access in reads(value.where, value.domain)}
    return found


def skip_zero_terms(roots: Sequence[Value]) -> list[Value]:
    """Have the sums of a streamed kernel leave out the terms that a choice has made zero.

    Zero times infinity is NaN, and so is a softmax of nothing but -inf. So small kernels look for
    such values first, and if they find one, no term is left out.
    """
    sums: dict[Hashable, dict[Stage, tuple[Expr, list[Expr]]]] = defaultdict(dict)
    for stage in topological(roots):
        if isinstance(stage, Stage) and stage.sweep and (found := next(_zero_terms(stage), None)):
            sums[stage.sweep.name][stage] = found

    new: dict[Value, Value] = {}
    for stages in sums.values():
        # One test for the whole kernel gives its stages the same domains.
        searches = {
            s.content: s for stage, (_, doubts) in stages.items() for s in _searches(stage, doubts)
        }
        must_keep = reduce(algebra.either, (search.element for search in searches.values()), FALSE)
        for stage, (condition, _) in stages.items():
            terms = (
                _or_else(term, must_keep) for term in conjuncts(condition) if is_skippable(term)
            )
            remark = "terms that a mask has made zero are skipped, unless some factor is not finite"
            new[stage] = replace(stage, where=algebra.both(stage.where, *terms), remark=remark)
    return replaced(roots, new) if new else list(roots)


def _zero_terms(stage: Stage) -> Iterator[tuple[Expr, list[Expr]]]:
    """Conditions outside which the sum's terms are zero, each with what would make that untrue."""
    if not stage.sweep or stage.reducer is not Reducer.SUM:
        return
    sweep = stage.sweep.name
    sides = {stage.variables[slot] for slot in stage.sweep.slots[-2:]}

    def is_inside(access: Expr) -> bool:
        own = getattr(access.value, "sweep", None)
        return own is not None and own.name == sweep

    @cache
    def written_out(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is Op.READ and is_inside(node) and sides <= node.free and not node.value.reducer:
            return algebra.rewrite(node.value.at(args), written_out)
        return None

    def without_shift(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        # A moving shift is finite, or else has made the sum NaN already.
        is_shifted = node.op is Op.SUB and args[1].op is Op.READ and is_inside(args[1])
        return args[0] if is_shifted and algebra.is_const(args[0], -math.inf) else None

    factors = stage.body.args if stage.body.op is Op.MUL else (stage.body,)
    for position, factor in enumerate(factors):
        others = factors[:position] + factors[position + 1 :]
        weight = algebra.rewrite(factor, written_out)
        for node in reversed(list(walk(weight))):
            if not (choice := as_masked(node)) or not node.dtype.is_floating_point:
                continue
            condition, _, constant = choice
            terms = algebra.all_of(filter(is_skippable, conjuncts(condition)))
            if terms.free.isdisjoint(sides) or not (
                constant.value == 0 or constant.value <= _VANISHING
            ):
                continue
            outside = algebra.rewrite(algebra.replace(weight, {node: constant}), without_shift)
            doubts = [algebra.negation(apply(Op.EQ, _zero_with(outside), 0))]
            doubts += [algebra.negation(apply(Op.LT, apply(Op.ABS, e), math.inf)) for e in others]
            is_known = not any(map(is_inside, reads(terms, *doubts)))
            if is_known and all(e is not TRUE and not sides <= e.free for e in doubts):
                yield terms, [doubt for doubt in doubts if doubt is not FALSE]


def _zero_with(e: Expr) -> Expr:
    """Something simpler which makes `e` zero if it is: `e` without roundings, or dropout's factor."""
    if e.op is Op.CAST and e.args[0].dtype.is_floating_point:
        return _zero_with(e.args[0])
    for factor, other in (e.args, e.args[::-1]) if e.op is Op.MUL else ():
        sides = factor.args[1:] if factor.op is Op.SELECT else (factor,)
        is_finite = all(side.op is Op.CONST and math.isfinite(side.value) for side in sides)
        if is_finite and not algebra.is_const(factor, 0):
            return _zero_with(other)
    return e


def _searches(stage: Stage, conditions: Sequence[Expr]) -> Iterator[Stage]:
    """For each condition, the stage that says whether it holds anywhere."""
    for e in conditions:
        search = stage_over((), e, Reducer.MAX, in_order(e.free), origin=stage.origin)
        yield replace(search, order=stage.order, scope=stage.scope)


def _or_else(term: Expr, other: Expr) -> Expr:
    """`term or other`, as a bound if the term is one."""
    if other is FALSE or term.op is not Op.NONNEGATIVE:
        return algebra.either(term, other)
    margin = algebra.select(other, affine.integer(-term.args[0].lo), ZERO)
    return affine.nonnegative(affine.plus(term.args[0], margin))
