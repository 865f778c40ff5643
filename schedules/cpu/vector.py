"""Vectorises one nest that has no reuse to exploit: along an output axis, or along its reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import granule
from ...dsl.ir.expr import TRUE, ZERO, Expr, point_count
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import identity_of
from ..loops import Assign, Block, Pointer, lane, lane_of, loop
from ..nest import Nest, accumulator_type, coalesced, combined, loads, longest_narrow_sum
from ..pieces import in_pieces
from ..ranges import Span, blocks, live_blocks, nested, span_of, split_blockwise, tiles
from .builder import CpuBuilder, scattered, widest
from .transposing import turning_loops

_HORIZONTAL_COST = 16


def vector_loops(builder: CpuBuilder, nest: Nest) -> Block:
    pieces = in_pieces(builder, coalesced(builder, nest))
    return [statement for piece in pieces for statement in _piece_loops(builder, piece)]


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

    if nest.axes and (turning := turning_loops(builder, nest, nest.axes[-1])):
        return turning
    axis = min((*reversed(nest.axes), *reversed(nest.reduce_axes)), key=cost, default=ZERO)
    along_terms = axis in nest.reduce_axes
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


def _reset(total: Pointer, width: int, reducer: Reducer) -> Block:
    return [Assign([total.store(lane(width), identity_of(reducer, total.buffer.dtype))])]


def _add_term(total: Pointer, width: int, nest: Nest) -> Block:
    value = combined(nest.reducer, total.load(lane(width)), nest.body, nest.where)
    return [Assign([total.store(lane(width), value)])]


def _along_outputs(builder: CpuBuilder, nest: Nest, axis: Expr, width: int) -> Block:
    def vector(start: Expr, width: int) -> Block:
        part = nest.substituted({axis: affine.plus(start, lane(width))})
        if not nest.reducer:
            return part.finish()
        last = part.reduce_axes[-1] if part.reduce_axes else ZERO
        total, terms = _reduction(builder, part, last, 1, width)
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
    builder: CpuBuilder, nest: Nest, axis: Expr, step: int, width: int
) -> tuple[Pointer, Block]:
    """A vector of totals, and the loops that give it. The innermost takes `step` terms of `axis` at once.

    A long sum adds a few terms at a time in their own type, and those sums in a wider one.
    """
    others = [var for var in nest.reduce_axes if var is not axis]
    flags, where = split_blockwise(nest.where, [axis])
    if lane_of(flags):
        flags, where = TRUE, nest.where
    nest, steps = replace(nest, where=where), ceil_div(axis.extent, step)
    total = builder.local(accumulator_type(nest, steps * point_count(others)), width)
    is_widened = total.buffer.dtype is not nest.body.dtype
    recent = builder.local(nest.body.dtype, width) if is_widened else total
    most = longest_narrow_sum(nest.body)

    def flushed(body: Block) -> Block:
        added = combined(nest.reducer, total.load(lane(width)), recent.load(lane(width)))
        return [*_reset(recent, width, nest.reducer), *body, Assign([total.store(lane(width), added)])]

    def vector(start: Expr, count: int) -> Block:
        return _add_term(recent, count, nest.substituted({axis: affine.plus(start, lane(count))}))

    def terms(span: Span) -> Block:
        if step > 1:
            return tiles(builder, axis.extent, step, span, vector)
        return loop(axis, _add_term(recent, width, nest), span.start, span.stop)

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
    return total, _reset(total, width, nest.reducer) + nested(others, where, body, inner)


def _along_terms(builder: CpuBuilder, nest: Nest, axis: Expr, width: int) -> Block:
    total, body = _reduction(builder, nest, axis, width, width)
    while width > 1:
        half = width // 2
        upper = total.load(affine.plus(lane(half), width - half))
        body.append(
            Assign([total.store(lane(half), combined(nest.reducer, total.load(lane(half)), upper))])
        )
        width -= half
    return _skipping(builder, nest.axes, nest.domain, body + nest.finish(total.load(ZERO)), ())
