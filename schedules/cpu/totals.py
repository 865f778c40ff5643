"""The loops over a reduction's terms, with totals in vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import TRUE, ZERO, Expr, point_count
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import identity_of
from ..loops import Assign, Block, Pointer, Prefetch, lane, lane_of, loop
from ..nest import Nest, accumulator_type, combined, longest_narrow_sum
from ..ranges import Span, blocks, live_blocks, nested, span_of, split_blockwise, tiles
from .builder import CpuBuilder


def reduction_loops(
    builder: CpuBuilder,
    cells: Sequence[Nest],
    axis: Expr,
    step: int,
    width: int,
    later: Sequence[Expr] = (),
) -> tuple[list[Pointer], Block]:
    """A vector of totals for each of the cells, which differ only in their terms, and the loops for all.

    The innermost takes `step` terms of `axis` at once. A long sum adds a few terms, and then a few of
    those sums, in their own type, and the rest in a wider one.
    The loads in `later` are asked for along the way.
    """
    nest, own = cells[0], lane(width)
    others = [var for var in nest.reduce_axes if var is not axis]
    flags, where = split_blockwise(nest.where, [axis])
    if lane_of(flags):
        flags, where = TRUE, nest.where
    steps, most = ceil_div(axis.extent, step), longest_narrow_sum(nest.body)
    dtype = accumulator_type(nest, steps * point_count(others))
    is_widened, few = dtype is not nest.body.dtype, math.isqrt(most)

    def pointers(dtype: DType) -> list[Pointer]:
        return [builder.local(dtype, width) for _ in cells]

    totals = pointers(dtype)
    recents, subtotals = (pointers(nest.body.dtype) if is_widened else totals for _ in range(2))

    def reset(sums: list[Pointer]) -> Block:
        return [Assign([p.store(own, identity_of(nest.reducer, p.buffer.dtype)) for p in sums])]

    def flushed(parts: list[Pointer], wholes: list[Pointer], body: Block) -> Block:
        stores = [
            whole.store(own, combined(nest.reducer, whole.load(own), part.load(own)))
            for whole, part in zip(wholes, parts, strict=True)
        ]
        return [*reset(parts), *body, Assign(stores)]

    def add(at: Expr, lanes: Expr) -> Block:
        mask, *terms = algebra.substitute_all([where, *(cell.body for cell in cells)], {axis: at})
        stores = [
            recent.store(lanes, combined(nest.reducer, recent.load(lanes), term, mask))
            for recent, term in zip(recents, terms, strict=True)
        ]
        first = {axis: algebra.substitute(at, {lanes: ZERO})}
        requests = [Prefetch(e.value, algebra.substitute(e.args[0], first)) for e in later]
        return [*requests, Assign(stores)]

    def terms(span: Span) -> Block:
        if step == 1:
            return loop(axis, add(axis, own), span.start, span.stop)
        return tiles(
            builder, axis.extent, step, span, lambda k, n: add(affine.plus(k, lane(n)), lane(n))
        )

    def in_fews(span: Span) -> Block:
        if nest.body.op is Op.MUL:  # products need only match a BLAS
            return flushed(recents, totals, terms(span))
        parts = blocks(builder, span, few * step, lambda s: flushed(recents, subtotals, terms(s)))
        return flushed(subtotals, totals, parts)

    longest = most if nest.body.op is Op.MUL else few  # of terms that are added one after another

    def row(span: Span) -> Block:
        if not (is_widened and steps > longest):
            return terms(span)
        return blocks(builder, span.rounded_to(step), most * step, in_fews)

    body = live_blocks(builder, axis, span_of(axis, where), flags, row)
    inner = [axis]
    if is_widened and steps <= longest:
        while steps * others[-1].extent <= longest:
            steps *= others[-1].extent
            body = nested(others[-1:], where, body, inner)
            inner.append(others.pop())
        body = flushed(recents, totals, body)
    return totals, reset(totals) + nested(others, where, body, inner)


def across_lanes(reducer: Reducer, total: Pointer, width: int) -> Block:
    """Leave the whole vector's result in its first lane."""
    body: Block = []
    while width > 1:
        half = width // 2
        upper = total.load(affine.plus(lane(half), width - half))
        body.append(
            Assign([total.store(lane(half), combined(reducer, total.load(lane(half)), upper))])
        )
        width -= half
    return body
