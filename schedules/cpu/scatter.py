"""Scatters. Threads own disjoint parts of the result, so no atomics are needed and runs repeat."""

from __future__ import annotations

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.operations import Op
from ..loops import Assign, Block, lane, share, stride, when
from ..nest import Places, combined, scatter_terms
from ..ranges import Span, nested, tiles
from .builder import CpuBuilder


def scatter_loops(builder: CpuBuilder, kernel: Kernel, places: Places) -> Block:
    scatter, body, indices, where = scatter_terms(kernel, places)
    result, address = places[scatter].pointer, places[scatter].address(indices)
    # A variable that is a subscript by itself never sends two of its values to one element.
    own = [index for index in indices if index.op is Op.VAR]
    vector_axis = next((v for v in own if stride(address, v) == 1 and v not in where.free), ZERO)
    width = min(2 * builder.machine.lanes(scatter.dtype), vector_axis.extent)
    split_axis = max(
        own, key=lambda v: v.extent // (width if v is vector_axis else 1), default=ZERO
    )
    granule = width if split_axis is vector_axis else 1

    part = builder.var(builder.threads)
    first, stop = share(ceil_div(split_axis.extent, granule), part, builder.threads)
    owned = Span(affine.times(first, granule), affine.times(stop, granule), split_axis.extent)

    def update(start: Expr, width: int) -> Block:
        at, term = algebra.substitute_all(
            (address, body), {vector_axis: affine.plus(start, lane(width))}
        )
        return [Assign([result.store(at, combined(scatter.reducer, result.load(at), term))])]

    span = owned if split_axis is vector_axis else Span.of(vector_axis)
    row = when(where, tiles(builder, vector_axis.extent, width, span, update))
    bounds = where
    if split_axis is not vector_axis:
        mine = algebra.both(
            affine.nonnegative(affine.minus(split_axis, first)), affine.less(split_axis, stop)
        )
        row, bounds = when(mine, row), algebra.both(where, mine)
    others = [var for var in scatter.variables if var is not vector_axis and var is not ZERO]
    return builder.on_all_threads(part, nested(others, bounds, row))
