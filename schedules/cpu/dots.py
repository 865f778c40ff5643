"""A few rows times a matrix that lies along the terms. It is read once, as it is, and never packed."""

from __future__ import annotations

import itertools

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import TRUE, ZERO, Expr
from ..loops import CACHE_LINE, Assign, Block, lane, load, loop, stride
from ..nest import Nest, loads
from ..ranges import Span, nested, tiles
from .builder import CpuBuilder
from .totals import across_lanes, reduction_loops

_TERMS_AHEAD = 4096
_CHEAP_TERM = 4  # instructions
_LEAST_SHARED_TERMS = 64
_STEP_BYTES = 128  # of a streamed operand, for each of which there is a chain of additions


def shared_loads_tile(builder: CpuBuilder, nest: Nest) -> tuple[int, int] | None:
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


def dot_loops(builder: CpuBuilder, nest: Nest, axis: Expr, height: int, count: int) -> Block:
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
        totals, body = reduction_loops(builder, cells, axis, width, width, later)
        results, row = builder.local(nest.body.dtype, len(cells)), builder.var(height)
        for k, total in enumerate(totals):
            body += across_lanes(nest.reducer, total, width)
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
