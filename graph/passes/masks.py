"""Lets schedules skip the blocks in which a mask from data holds nowhere.

A mask such as `ids[i] == ids[j]` gets a *summary*, a small stage with a flag for each block that
says whether the mask holds anywhere in it. The flag joins the mask as a further condition, which
changes no result. It is the same throughout a block, so domains carry it and loops test it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import LEAST_BLOCK, as_masked, granule, is_mask
from ...dsl.ir.expr import TRUE, Expr, Role, in_order, point_count, reads, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Input, Stage, Value, stage_over, topological
from ..network import replaced
from ..planning.plan import Plan
from .simplify import merge_equal_values

_BLOCK = 64
_LEAST_EXTENT = 4 * _BLOCK  # a shorter axis has too few blocks for many to be empty
_LEAST_WORK = 1 << 18
_LEAST_REUSE = 8  # terms under a mask for each of its elements, all of which a summary looks at
_LEAST_RANGED = 1 << 23  # elements of a mask; fewer take less time than further kernels would
_MOST_VARIABLES = 4


@dataclass(frozen=True)
class _Use:
    """A mask in a stage, with its variables in an order on which all of the mask's uses agree."""

    stage: Stage
    mask: Expr
    variables: tuple[Expr, ...]
    work: int  # what it guards

    @cached_property
    def long(self) -> list[Expr]:
        """The one or two variables to cut into blocks. Memory is most nearly contiguous along the last."""
        stage = self.stage
        contraction = stage.contraction
        batch = contraction.batch if contraction else ()
        long = [var for var in self.variables if var.capacity >= _LEAST_EXTENT and var not in batch]
        widest = max(
            (stage.element, *stage.reads),
            key=lambda e: (len(e.free.intersection(long)), e.value.size),
        )
        position = {var: k for k, index in enumerate(widest.args) for var in index.free}
        return sorted(long, key=lambda var: position.get(var, -1))[-2:]


def summarise_masks(plan: Plan) -> Plan:
    """Put a flag for each block beside every mask that guards far more work than its own."""
    computation = plan.computation
    roots, partial = computation.roots, computation.partial_writes
    by_form: dict[Expr, list[_Use]] = defaultdict(list)
    for value in topological(roots):
        for mask, work in _masks_of(value, value in partial) if isinstance(value, Stage) else ():
            assert isinstance(value, Stage)
            form, variables = _normal_form(mask)
            by_form[form].append(_Use(value, mask, variables, work))

    flagged: dict[Value, dict[Expr, Expr]] = defaultdict(dict)
    remarks: dict[Value, str] = {}
    for uses in by_form.values():
        heaviest = max(uses, key=lambda use: use.work)
        condition, remark = _with_flag(heaviest, sum(use.work for use in uses))
        # A choice by value, such as a ReLU's, is no near miss.
        is_written = any(use.mask in algebra.conjuncts(use.stage.where) for use in uses)
        if remark and (is_written or condition is not heaviest.mask):
            remarks[heaviest.stage] = remark
        for use in uses if condition is not heaviest.mask else ():
            own = dict(zip(heaviest.variables, use.variables, strict=True))
            flagged[use.stage][use.mask] = algebra.substitute(condition, own)
    new: dict[Value, Value] = {v: _with_masks_replaced(v, masks) for v, masks in flagged.items()}
    new |= {v: replace(new.get(v, v), remark=remark) for v, remark in remarks.items()}
    if not new:
        return plan
    return replace(
        plan, computation=computation.with_roots(merge_equal_values(replaced(roots, new)))
    )


def _masks_of(stage: Stage, is_partial_write: bool) -> Iterator[tuple[Expr, int]]:
    """The masks that remove terms or put a constant in place of a value, and the work under each."""
    guards = {
        # Any other reduction skips an output that its mask leaves without terms already.
        term: stage.work if stage.contraction or not term.free.isdisjoint(stage.reduce_axes) else 0
        for term in algebra.conjuncts(stage.where)
    }
    for choice in filter(None, map(as_masked, walk(stage.body))):
        condition, chosen, _ = choice
        for term in algebra.conjuncts(condition):
            sources = (e.value for e in reads(chosen) if e.free >= term.free and len(term.free) > 1)
            work = sum(v.work for v in sources if isinstance(v, Stage) and _is_outer_product(v))
            guards[term] = guards.get(term, 0) + work
    if is_partial_write:  # in place, it need not visit what it keeps
        guards |= dict.fromkeys(algebra.conjuncts(stage.body.args[0]), stage.size)
    for term, work in guards.items():
        is_long = any(var.capacity >= _LEAST_EXTENT for var in term.free)
        if is_long and len(term.free) <= _MOST_VARIABLES and is_mask(term):
            yield term, work


def _is_outer_product(stage: Stage) -> bool:
    """Whether it is a contraction that is larger than its operands, as scores are."""
    return bool(stage.contraction) and all(operand.size < stage.size for operand in stage.operands)


def _normal_form(mask: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    """The mask with its variables numbered by what it does with them, and those in that order."""

    def numbered(variables: tuple[Expr, ...]) -> tuple[Expr, tuple[Expr, ...]]:
        axes = affine.variables(var.extent for var in variables)
        return algebra.substitute(mask, dict(zip(variables, axes, strict=True))), variables

    forms = map(numbered, itertools.permutations(in_order(mask.free)))
    return min(forms, key=lambda form: ([var.capacity for var in form[1]], form[0].order[:2]))


def _with_flag(use: _Use, work: int) -> tuple[Expr, str]:
    """A condition that equals the mask and lets blocks be skipped, and what `explain` is to say."""
    stage, mask, long = use.stage, use.mask, use.long
    if work < _LEAST_WORK or not long:
        return mask, ""
    if all(granule(mask, var) % LEAST_BLOCK == 0 for var in long):
        sizes = " x ".join(str(granule(mask, var)) for var in long)
        return mask, f"its mask is tested once for each block of {sizes}, which may be skipped"
    if work < _LEAST_REUSE * point_count(use.variables):
        return mask, "no blocks are skipped, as finding them would cost about as much as the terms"
    largest = max(v.size for v in (stage, *stage.operands))
    if any(not isinstance(e.value, Input) and e.value.size >= largest for e in reads(mask)):
        return (
            mask,
            "no blocks are skipped, as its mask is made of a tensor as large as what it masks",
        )
    blocks = {var: _block_size(granule(mask, var)) for var in long}
    if (own := granule(mask, long[-1])) > 1 and own % LEAST_BLOCK:
        # Stored for each column, it takes a vector one load and no division.
        mask = _over_block(use, mask, long[-1], 1)
    sizes = " x ".join(map(str, blocks.values()))
    return (
        algebra.both(mask, _summary(use, mask, blocks)),
        f"the blocks of {sizes} in which its mask holds nowhere are skipped",
    )


def _block_size(own: int) -> int:
    """A size that fits the mask's own blocks, or else is small beside them."""
    if own == 1:
        return _BLOCK
    if own % LEAST_BLOCK == 0:
        return math.gcd(own, _BLOCK)
    return min(max(1 << own.bit_length() >> 3, LEAST_BLOCK), _BLOCK)


def _spare(var: Expr, kind: int, extent: int) -> Expr:
    return affine.variable(2 * var.value.slot + kind, extent, Role.SPARE)


def _over_block(
    use: _Use, e: Expr, var: Expr, size: int, reducer: Reducer = Reducer.MAX, where: Expr = TRUE
) -> Expr:
    """`e` reduced over the block that `var` lies in, as a read of a new stage."""
    # Along its other axes, the stage is as coarse as `e` is.
    order = [*(v for v in use.variables if v not in use.long), *use.long]
    sizes = {v: math.gcd(granule(e, v), granule(where, v)) for v in order if v in e.free}
    sizes[var] = size
    axes = {v: _spare(v, 0, ceil_div(v.extent, n)) for v, n in sizes.items()}
    offset = _spare(var, 1, size)
    position = affine.combine((size, axes[var]), (1, offset))
    at = {v: affine.times(axes[v], sizes[v]) for v in axes} | {var: position}
    e, where = algebra.substitute_all((e, where), at)
    where = algebra.both(where, affine.less(position, affine.integer(var.extent)))
    like = use.stage
    stage = stage_over(
        list(axes.values()),
        e,
        reducer,
        [offset],
        where,
        origin=like.origin,
        order=like.order,
        scope=like.scope,
    )
    return algebra.read(stage, [affine.floordiv(v, n) for v, n in sizes.items()])


def _summary(use: _Use, mask: Expr, blocks: Mapping[Expr, int]) -> Expr:
    """Whether the mask holds anywhere in the block. One axis shrinks at a time."""
    possible = _ranges_meet(use, mask, blocks)
    for var, size in blocks.items():
        mask = _over_block(use, mask, var, size, where=possible)
    return mask


def _ranges_meet(use: _Use, mask: Expr, blocks: Mapping[Expr, int]) -> Expr:
    """For `a[i] == b[j]`, whether the two blocks' ranges of values overlap.

    With sorted values that leaves few blocks to search, so a long summary is not quadratic.
    """
    sides = [side.free.intersection(blocks) for side in mask.args]
    is_equality = mask.op is Op.EQ and mask.args[0].dtype.is_integer
    is_large = point_count(blocks) >= _LEAST_RANGED
    if not (is_equality and is_large and all(len(side) == 1 for side in sides)):
        return TRUE
    (least, most), (other_least, other_most) = (
        [_over_block(use, e, var, blocks[var], reducer) for reducer in (Reducer.MIN, Reducer.MAX)]
        for e, (var,) in zip(mask.args, sides, strict=True)
    )
    return algebra.both(
        algebra.apply(Op.LE, least, other_most), algebra.apply(Op.LE, other_least, most)
    )


def _with_masks_replaced(stage: Value, masks: Mapping[Expr, Expr]) -> Stage:
    assert isinstance(stage, Stage)

    def renewed(condition: Expr) -> Expr:
        return algebra.all_of(masks.get(term, term) for term in algebra.conjuncts(condition))

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.SELECT:
            return None
        condition, *sides = as_masked(algebra.select(*args)) or args
        return (
            None if renewed(condition) is condition else algebra.select(renewed(condition), *sides)
        )

    return replace(stage, body=algebra.rewrite(stage.body, rule), where=renewed(stage.where))
