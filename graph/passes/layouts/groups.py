"""Stages over channels that come in groups, each with its own statistics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import TRUE, Expr, Role, point_count, reads
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Stage, stage_over
from .storage import Copies, by_stride, proper, reordered, stride_in
from .windows import Layout

_LEAST_GROUP = 256  # elements that share a statistic
_LEAST_USES = 64  # of each element of a table by channel
_LEAST_WORK = 1 << 15
_VECTOR = 16


def in_groups(stage: Stage) -> Expr | None:
    """The stage's element, from one with two axes for an axis that it divides to find a group's statistic.

    It can then be tiled by groups, along with the reductions that give those statistics.
    """
    if stage.reducer or stage.domain is not TRUE:
        return None
    small = (
        e for e in stage.reads if e.value.size * _LEAST_GROUP <= stage.size and e.value.operands
    )
    for index in (index for access in small for index in access.args):
        if index.op is not Op.FLOORDIV or not affine.is_division(index):
            continue
        axis, size = index.args[0], index.args[1].value
        if axis in stage.axes[:-1] and axis.extent % size == 0:
            group = affine.variable(0, axis.extent // size, Role.SPARE)
            member = affine.variable(1, size, Role.SPARE)
            body = algebra.substitute(
                stage.body, {axis: affine.combine((size, group), (1, member))}
            )
            k = stage.axes.index(axis)
            before, after = stage.axes[:k], stage.axes[k + 1 :]
            split = stage_over(
                (*before, group, member, *after), body, origin=stage.origin, order=stage.order
            )
            return algebra.read(split, (*before, index, affine.mod(axis, size), *after))
    return None


def across_groups(layout: Layout, copies: Copies) -> Layout | None:
    """Where channels are last, vectors must be able to run on from one group into the next.

    So what is read by group comes from a table by channel, and a sum over groups is one by channel first.
    """
    stage, axes, depths = layout
    if stage.work < _LEAST_WORK or stage.contraction or stage.slides or stage.needed is not TRUE:
        return None
    if not (axes and (wholes := [e for e in stage.reads if point_count(e.free) == stage.work])):
        return None
    order = by_stride(wholes[0], proper(stage.variables))
    *_, group, member = [axes[-1], *order]
    if stride_in(wholes[0], member) != 1:
        return None
    if member is axes[-1] and (divided := _tabled(stage, order, copies, {member}, _is_divided)):
        return divided, axes, depths
    is_split = type(member.extent) is int and stride_in(wholes[0], group) == member.extent
    if not (is_split and member.extent % _VECTOR and member.extent < 4 * _VECTOR):
        return None
    tabled = _tabled(stage, order, copies, {group, member}, _lacks_one)
    if member in axes:
        return (tabled, axes, depths) if tabled and axes[-2:] == [group, member] else None
    if group is not axes[-1] or stage.size * member.extent * _LEAST_USES > stage.work:
        return None
    pixels = [var for var in order if var in depths and var is not member]
    by_channel = reordered(tabled or stage, [*axes, member], pixels)
    place = affine.variable(len(stage.shape), member.extent)
    body = algebra.read(by_channel, [*axes, place])
    return replace(stage, extents=(member.extent,), body=body, index_names=()), axes, [place]


def _is_divided(access: Expr, variables: set[Expr]) -> bool:
    return any(var in access.free and stride_in(access, var) != 1 for var in variables)


def _lacks_one(access: Expr, variables: set[Expr]) -> bool:
    return len(variables & access.free) == 1


def _tabled(
    stage: Stage,
    order: list[Expr],
    copies: Copies,
    variables: set[Expr],
    is_awkward: Callable[[Expr, set[Expr]], bool],
) -> Stage | None:
    """The stage with tables over those variables in place of its small, awkward reads, if it has any."""
    tables = {}
    for access in (e for e in stage.reads if is_awkward(e, variables) and not reads(*e.args)):
        own = [var for var in order if var in access.free | variables]
        if point_count(own) * _LEAST_USES <= stage.work:
            tables[access] = copies.of(access, own, stage)
    return replace(stage, body=algebra.replace(stage.body, tables)) if tables else None
