"""Vectorises one nest that is no contraction: along an output axis, or along its reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import granule
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.operations import Op
from ..loops import Block, lane, loop
from ..nest import Nest, coalesced, loads
from ..pieces import in_pieces
from ..ranges import Span, live_blocks, nested, span_of, split_blockwise, tiles
from .builder import CpuBuilder, scattered, widest
from .cells import cell_loops, cell_sides
from .dots import dot_loops, shared_loads_tile
from .strips import with_requests
from .totals import across_lanes, reduction_loops
from .transposing import turning_loops

_HORIZONTAL_COST = 16
_PLAUSIBLE = 3  # times the cost of the best axis, for another that the tuner is to try


def vector_loops(builder: CpuBuilder, nest: Nest) -> Block:
    nest = coalesced(builder, nest)
    if turning := turning_loops(builder, nest):
        return turning
    body = [s for piece in in_pieces(builder, nest) for s in _piece_loops(builder, piece)]
    return with_requests(body)


def _piece_loops(builder: CpuBuilder, nest: Nest) -> Block:
    lanes = builder.machine.lanes(nest.dtype)
    accesses = loads(nest.body, nest.where)
    streamed = [e for e in accesses if not e.free.isdisjoint(nest.reduce_axes)]
    once = [e for e in accesses if e not in streamed] + loads(*(s.value for s in nest.stores))
    inner, outer = ([access.args[0] for access in group] for group in (streamed, once))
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

    axes = (*reversed(nest.axes), *reversed(nest.reduce_axes))
    ranked = sorted(axes, key=cost) or [ZERO]
    near = (k for k, var in enumerate(ranked[1:3], 1) if cost(var) < _PLAUSIBLE * cost(ranked[0]))
    axis = ranked[builder.pick("vector_axis", 0, near)]
    along_terms = axis in nest.reduce_axes
    if along_terms and (tile := shared_loads_tile(builder, nest)):
        return dot_loops(builder, nest, axis, *tile)
    if not along_terms and nest.reduce_axes and (sides := cell_sides(builder, nest, axis)):
        width = min(
            lanes * builder.pick("cell_vectors", 1, (1, 2) if len(sides) == 1 else ()), axis.extent
        )
        return cell_loops(builder, nest, axis, width, sides, partial(_along_last, builder))
    # Several vectors at a time hide the latency of a chain of operations, or of an accumulator.
    own = algebra.all_of(term for term in algebra.conjuncts(nest.where) if axis in term.free)
    is_bounded = span_of(axis, own).stop.op is not Op.CONST
    is_chain = 14 <= arithmetic <= 96 and axis.extent >= 16 * lanes
    default = 4 if (is_chain or (nest.reducer and arithmetic <= 8)) and not is_bounded else 2
    most = lanes * builder.pick("vectors", default, (1, 2, 4, 8) if axis.extent > lanes else ())
    # A vector must lie within one block of a mask.
    flags, _ = split_blockwise(algebra.both(nest.where, nest.domain), [axis])
    most = math.gcd(most, granule(flags, axis))
    widths = [most >> k for k in range(most.bit_length()) if most >> k >= min(lanes, 4)]
    width = min(widest(inner if along_terms else inner + outer, axis, widths, builder), axis.extent)
    return (_along_terms if along_terms else _along_outputs)(builder, nest, axis, width)


def _along_last(builder: CpuBuilder, nest: Nest) -> Block:
    axis = nest.axes[-1] if nest.axes else ZERO
    return _along_outputs(builder, nest, axis, min(axis.extent, builder.machine.lanes(nest.dtype)))


def _along_outputs(builder: CpuBuilder, nest: Nest, axis: Expr, width: int) -> Block:
    def vector(start: Expr, width: int) -> Block:
        part = nest.substituted({axis: affine.plus(start, lane(width))})
        if not nest.reducer:
            return part.finish()
        last = part.reduce_axes[-1] if part.reduce_axes else ZERO
        (total,), terms = reduction_loops(builder, [part], last, 1, width)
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


def _along_terms(builder: CpuBuilder, nest: Nest, axis: Expr, width: int) -> Block:
    (total,), body = reduction_loops(builder, [nest], axis, width, width)
    body += across_lanes(nest.reducer, total, width) + nest.finish(total.load(ZERO))
    return _skipping(builder, nest.axes, nest.domain, body, ())
