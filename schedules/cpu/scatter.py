"""Scatters. Threads own disjoint parts of the result, so no atomics are needed and runs repeat."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import TRUE, ZERO, Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.operations import Op
from ..loops import PAGE, Assign, Block, lane, share, stride, when
from ..nest import combined, looks_up, scatter_terms
from ..places import Places
from ..ranges import Span, nested, split_limits, tiles
from .builder import CpuBuilder


def scatter_loops(builder: CpuBuilder, kernel: Kernel, places: Places) -> Block:
    scatter, body, indices, where = scatter_terms(kernel, places)
    result, address = places[scatter].pointer, places[scatter].address(indices)
    # A variable that is a subscript by itself never sends two of its values to one element.
    own = [index for index in indices if index.op is Op.VAR]
    vector_axis = next((v for v in own if stride(address, v) == 1 and v not in where.free), ZERO)
    is_vector = vector_axis is not ZERO
    tiled = vector_axis if is_vector else _sharing_lookups(indices, where)
    width = min(2 * builder.machine.lanes(scatter.dtype), tiled.extent)
    if not is_vector and tiled is not ZERO:
        width = _sharing(builder, tiled, is_alone=len(own) == 1)
    split_axis = max(own, key=lambda v: v.extent // (width if v is tiled else 1), default=ZERO)
    granule = width if split_axis is tiled else 1

    part = builder.var(builder.threads)
    live = affine.larger(split_limits(where, split_axis, ())[0].stop, ZERO)
    first, stop = share(affine.ceildiv(live, granule), part, builder.threads)
    owned = Span(affine.times(first, granule), affine.times(stop, granule), split_axis.extent)

    def update(start: Expr, width: int) -> Block:
        stores = []
        for offset in [lane(width)] if is_vector else range(width):
            at, term = algebra.substitute_all((address, body), {tiled: affine.plus(start, offset)})
            stores.append(result.store(at, combined(scatter.reducer, result.load(at), term)))
        return [Assign(stores)]

    mine = TRUE
    if split_axis is not tiled:
        mine = algebra.both(
            affine.nonnegative(affine.minus(split_axis, first)), affine.less(split_axis, stop)
        )

    def over_others(body: Block) -> Block:
        others = [var for var in scatter.variables if var is not tiled and var is not ZERO]
        return nested(others, algebra.both(where, mine), when(mine, when(where, body)))

    each_tile = partial(
        tiles, builder, tiled.extent, width, owned if split_axis is tiled else Span.of(tiled)
    )
    if is_vector or tiled is ZERO:
        return builder.on_all_threads(part, over_others(each_tile(update)))
    # Each of its values has a row of its own, and only a few of those stay in cache.
    return builder.on_all_threads(part, each_tile(lambda *tile: over_others(update(*tile))))


def _sharing_lookups(indices: Sequence[Expr], where: Expr) -> Expr:
    """A subscript, such as a channel, whose values are all sent to the same places, which data names."""
    if not looks_up(where, *indices):
        return ZERO
    needed = where.free.union(*(index.free for index in indices if index.op is not Op.VAR))
    free = [index for index in indices if index.op is Op.VAR and index not in needed]
    # The last that is long enough, so that threads share out the first axis, as other kernels do.
    return max(reversed(free), key=lambda var: min(var.extent, 8), default=ZERO)


def _sharing(builder: CpuBuilder, var: Expr, is_alone: bool) -> int:
    """How many values share a lookup. Their rows may fall in one cache set, and all threads need some."""
    count = ceil_div(var.extent, max(builder.machine.l1_bytes // PAGE * 2 // 3, 1))
    width = ceil_div(var.extent, rounded_up(count, builder.threads if is_alone else 1))
    return builder.pick("sharing", width, (n for n in (1, 2, 4, 8) if n <= var.extent))
