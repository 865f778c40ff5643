"""Reductions whose large operands lie across each other, so that every vector would gather from one."""

from __future__ import annotations

from dataclasses import replace

from ....dsl.ir import algebra
from ....dsl.ir.expr import TRUE, Expr, in_order, point_count
from ....dsl.ir.values import Stage
from .storage import Copies, by_stride, proper, stride_in
from .windows import LEAST_CHANNELS, Layout

_LEAST_WORK = 1 << 18
_MOST_REUSE = 16  # of the largest copy; a smaller operand is gathered from a near cache


def with_operands_alike(stage: Stage, copies: Copies) -> Layout | None:
    """The others get copies in the order of the largest. To turn squares is much faster than to gather."""
    if stage.work < _LEAST_WORK or stage.contraction or stage.needed is not TRUE:
        return None
    operands = [e for e in stage.reads if not e.free.isdisjoint(stage.reduce_axes)]
    if not all(point_count(e.free) == e.value.size and _is_plain(e) for e in operands):
        return None

    def across(var: Expr) -> list[Expr]:
        return [e for e in operands if stride_in(e, var) > 1]

    long = [var for var in proper(stage.variables) if var.capacity >= LEAST_CHANNELS]
    options = [(e, var) for e in operands for var in long if stride_in(e, var) == 1]
    if not options:
        return None
    model, last = min(options, key=lambda pair: sum(e.value.size for e in across(pair[1])))
    largest = max((e.value.size for e in across(last)), default=0)
    if not stage.work // _MOST_REUSE <= largest <= model.value.size:
        return None
    turned = {e: copies.of(e, by_stride(model, in_order(e.free)), stage) for e in across(last)}
    alike = replace(stage, body=algebra.replace(stage.body, turned))
    return alike, proper(stage.axes), by_stride(model, stage.reduce_axes)


def _is_plain(access: Expr) -> bool:
    return all(stride_in(access, var) for var in access.free)
