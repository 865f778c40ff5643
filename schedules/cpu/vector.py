"""Vectorises one nest that has no reuse to exploit: along an output axis, or along its reduction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import granule
from ...dsl.ir.expr import TRUE, ZERO, Expr, point_count
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import identity_of
from ..loops import CACHE_LINE, Assign, Block, Pointer, Prefetch, lane, lane_of, load, loop, stride
from ..nest import Nest, accumulator_type, coalesced, combined, loads, longest_narrow_sum
from ..pieces import in_pieces
from ..ranges import Span, blocks, live_blocks, nested, span_of, split_blockwise, tiles
from .builder import CpuBuilder, scattered, widest
from .transposing import turning_loops

_HORIZONTAL_COST = 16
_TERMS_AHEAD = 4096
_CHEAP_TERM = 4  # instructions
_LEAST_SHARED_TERMS = 64
_STEP_BYTES = 128  # of a streamed operand, for each of which there is a chain of additions


def vector_loops(builder: CpuBuilder, nest: Nest) -> Block:
    nest = coalesced(builder, nest)
    return turning_loops(builder, nest) or [
        statement
        for piece in in_pieces(builder, nest)
        for statement in _piece_loops(builder, piece)
    ]


def _piece_loops(builder: CpuBuilder, nest: Nest) -> Block:
    lanes = builder.machine.lanes(nest.dtype)
    inner = [access.args[0] for access in loads(nest.body, nest.where)]
    outer = [access.args[0] for access in loads(*(store.value for store in nest.stores))]
    outer += [store.address for store in nest.stores]
    arithmetic = 1 + algebra.cost(nest.body if nest.reducer else nest.stores[0].value)

    def cost(axis: Expr) -> float:
        """Instructions per term, with vectors along `axis`."""
        width = min(lanes, axis.extent)
        each_term = arithmetic + len(inner) + 2 * width * scattered(inner, axis, width, builder)
        if axis in nest.reduce_axes:
            return each_term / width + _HORIZONTAL_COST / nest.terms
        each_output = len(outer) + 2 * width * scattered(outer, axis, width, builder)
        return (each_term + each_output / nest.terms) / width

    axis = min((*reversed(nest.axes), *reversed(nest.reduce_axes)), key=cost, default=ZERO)
    along_terms = axis in nest.reduce_axes
    if along_terms and (tile := _shared_loads_tile(builder, nest)):
        return _sharing_loads(builder, nest, axis, *tile)
    # Several vectors at a time hide the latency of a chain of operations, or of an accumulator.
    is_bounded = span_of(axis, nest.where).stop.op is not Op.CONST
    default = 4 if nest.reducer and arithmetic <= 8 and not is_bounded else 2
    most = lanes * builder.pick("vectors", default, (1, 2, 4, 8) if axis.extent > lanes else ())
    # A vector must lie within one block of a mask.
    flags, _ = split_blockwise(algebra.both(nest.where, nest.domain), [axis])
    most = math.gcd(most, granule(flags, axis))
    widths = [most >> k for k in range(most.bit_length()) if most >> k >= min(lanes, 4)]
    width = min(widest(inner if along_terms else inner + outer, axis, widths, builder), axis.extent)
    return (_along_terms if along_terms else _along_outputs)(builder, nest, axis, width)


def _along_outputs(builder: CpuBuilder, nest: Nest, axis: Expr, width: int) -> Block:
    def vector(start: Expr, width: int) -> Block:
        part = nest.substituted({axis: affine.plus(start, lane(width))})
        if not nest.reducer:
            return part.finish()
        last = part.reduce_axes[-1] if part.reduce_axes else ZERO
        (total,), terms = _reduction(builder, [part], last, 1, width)
        return terms + part.finish(total.load(lane(width)))

    flags, domain = split_blockwise(nest.domain, [axis])
    outer = [var for var in nest.axes if var is not axis]
    # The rows that a flag ignores share one test of it.
    sharing: list[Expr] = []
    while axis in flags.free and outer and outer[-1] not in flags.free:
        sharing.insert(0, outer.pop())

    def rows(block: Span) -> Block:
        row = tiles(builder, axis.extent, width, block & span_of(axis, domain), vector)
        return nested(sharing, domain, row, inner=[axis])

    span = span_of(axis, domain, sharing) if axis in flags.free else Span.of(axis)
    body = live_blocks(builder, axis, span, flags, rows)
    return _skipping(builder, outer, domain, body, [*sharing, axis])


def _skipping(
    builder: CpuBuilder, variables: Sequence[Expr], domain: Expr, body: Block, inner: Sequence[Expr]
) -> Block:
    """Loops around `body`, as `nested` makes them, which also skip the blocks that a flag rules out."""
    if not variables:
        return body
    var, *others = variables
    body = _skipping(builder, others, domain, body, inner)
    flags, _ = split_blockwise(domain, [var])
    deeper = [*others, *inner]
    return live_blocks(
        builder,
        var,
        span_of(var, domain, deeper),
        flags,
        lambda s: loop(var, body, s.start, s.stop),
        deeper,
    )


def _reduction(
    builder: CpuBuilder,
    cells: Sequence[Nest],
    axis: Expr,
    step: int,
    width: int,
    later: Sequence[Expr] = (),
) -> tuple[list[Pointer], Block]:
    """A vector of totals for each of the cells, which differ only in their terms, and the loops for all.

    The innermost takes `step` terms of `axis` at once. A long sum adds a few terms at a time in their
    own type, and those sums in a wider one. The loads in `later` are asked for along the way.
    """
    nest, own = cells[0], lane(width)
    others = [var for var in nest.reduce_axes if var is not axis]
    flags, where = split_blockwise(nest.where, [axis])
    if lane_of(flags):
        flags, where = TRUE, nest.where
    steps, most = ceil_div(axis.extent, step), longest_narrow_sum(nest.body) // 4
    dtype = accumulator_type(nest, steps * point_count(others))
    is_widened = dtype is not nest.body.dtype
    totals = [builder.local(dtype, width) for _ in cells]
    recents = [builder.local(nest.body.dtype, width) for _ in cells] if is_widened else totals

    def reset(pointers: list[Pointer]) -> Block:
        return [Assign([p.store(own, identity_of(nest.reducer, p.buffer.dtype)) for p in pointers])]

    def flushed(body: Block) -> Block:
        stores = [
            total.store(own, combined(nest.reducer, total.load(own), recent.load(own)))
            for total, recent in zip(totals, recents, strict=True)
        ]
        return [*reset(recents), *body, Assign(stores)]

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

    def row(span: Span) -> Block:
        if not (is_widened and steps > most):
            return terms(span)
        return blocks(builder, span.rounded_to(step), most * step, lambda s: flushed(terms(s)))

    body = live_blocks(builder, axis, span_of(axis, where), flags, row)
    inner = [axis]
    if is_widened and steps <= most:
        while steps * others[-1].extent <= most:
            steps *= others[-1].extent
            body = nested(others[-1:], where, body, inner)
            inner.append(others.pop())
        body = flushed(body)
    return totals, reset(totals) + nested(others, where, body, inner)


def _across_lanes(reducer: Reducer, total: Pointer, width: int) -> Block:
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


def _along_terms(builder: CpuBuilder, nest: Nest, axis: Expr, width: int) -> Block:
    (total,), body = _reduction(builder, [nest], axis, width, width)
    body += _across_lanes(nest.reducer, total, width) + nest.finish(total.load(ZERO))
    return _skipping(builder, nest.axes, nest.domain, body, ())


def _shared_loads_tile(builder: CpuBuilder, nest: Nest) -> tuple[int, int] | None:
    """Rows and columns of a cheap reduction's last two axes, if outputs side by side can share loads."""
    *_, rows, columns = ZERO, ZERO, *nest.axes
    streamed = [e for e in loads(nest.body) if not e.free.isdisjoint(nest.reduce_axes)]

    def shares(axis: Expr) -> bool:
        return axis is not ZERO and any(axis not in access.free for access in streamed)

    is_plain = nest.domain is TRUE and nest.where.free.isdisjoint((rows, columns))
    if not (is_plain and shares(columns) and algebra.cost(nest.body) <= _CHEAP_TERM):
        return None
    if nest.terms < _LEAST_SHARED_TERMS:
        return None
    budget = builder.machine.registers * 3 // 4
    height = ceil_div(rows.extent, ceil_div(rows.extent, budget // 3)) if shares(rows) else 1
    count = min(budget // height, _STEP_BYTES // builder.machine.vector_bytes)
    return height, builder.pick("streams", count, (1, 2, 4))


def _sharing_loads(builder: CpuBuilder, nest: Nest, axis: Expr, height: int, count: int) -> Block:
    """Vectors along the terms, for a tile of outputs at a time."""
    *others, rows, columns = ZERO, ZERO, *nest.axes
    width = min(builder.machine.lanes(nest.dtype), axis.extent)

    streams = [
        e
        for e in loads(nest.body)
        if (stride(e.args[0], columns), stride(e.args[0], axis)) == (axis.extent, 1)
        and rows not in e.free
        and not loads(e.args[0])
    ]
    ahead = max(count, _TERMS_AHEAD // axis.extent)

    def tile(top: Expr, height: int, left: Expr, count: int) -> Block:
        corners = itertools.product(range(height), range(count))
        cells = [
            nest.substituted({rows: affine.plus(top, i), columns: affine.plus(left, j)})
            for i, j in corners
        ]
        # Memory is fastest when it is read in order, so a later tile's rows are asked for that way.
        corner = {columns: affine.plus(left, ahead), axis: ZERO}
        later = [
            load(e.value, affine.combine((1, start), (count, axis), constant=offset))
            for e in streams
            for start in [algebra.substitute(e.args[0], corner)]
            for offset in range(0, count * width, CACHE_LINE // e.dtype.itemsize)
        ]
        totals, body = _reduction(builder, cells, axis, width, width, later)
        results, row = builder.local(nest.body.dtype, len(cells)), builder.var(height)
        for k, total in enumerate(totals):
            body += _across_lanes(nest.reducer, total, width)
            body.append(Assign([results.store(affine.integer(k), total.load(ZERO))]))
        part = nest.substituted(
            {rows: affine.plus(top, row), columns: affine.plus(left, lane(count))}
        )
        return body + loop(
            row, part.finish(results.load(affine.combine((count, row), (1, lane(count)))))
        )

    def strip(left: Expr, count: int) -> Block:
        return tiles(
            builder, rows.extent, height, Span.of(rows), lambda i, n: tile(i, n, left, count)
        )

    return nested(others, TRUE, tiles(builder, columns.extent, count, Span.of(columns), strip))
