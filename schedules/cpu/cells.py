"""A register tile for a reduction whose vectors lie along an axis that all of its operands have.

That is a batch of products with the batch in the lanes, as when channels are last and never mix.
"""

from __future__ import annotations

import itertools

from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import ZERO, Expr
from ..loops import Block, lane
from ..nest import Nest, loads
from ..ranges import nested, span_of, tiles
from .builder import CpuBuilder
from .totals import reduction_loops

_CHEAP_TERM = 4  # instructions
_LEAST_TERMS = 8  # for a default. With fewer, the stores take as long as the loads.
_MOST_ROWS = 6  # of four totals each, which leaves 8 of 32 registers for the operands

Sides = dict[Expr, int]  # for some of a nest's axes, how many outputs along each are in a tile


def cell_sides(builder: CpuBuilder, nest: Nest, axis: Expr) -> Sides:
    """Along up to two axes, each of which some load ignores. Empty if there is to be no tile."""
    if not (nest.reducer and nest.is_bounded) or algebra.cost(nest.body) > _CHEAP_TERM:
        return {}
    streamed = [e for e in loads(nest.body) if not e.free.isdisjoint(nest.reduce_axes)]
    sharing: dict[frozenset[Expr], Expr] = {}  # by the loads that are shared
    for var in reversed(nest.axes):
        shared = frozenset(e for e in streamed if var not in e.free)
        if shared and var not in (axis, ZERO) and var not in nest.where.free:
            sharing.setdefault(shared, var)
    chosen = list(sharing.values())[:2]
    has_room = builder.machine.registers >= 32
    most = 4 if has_room else 3
    pays = nest.terms >= _LEAST_TERMS
    if not (chosen and builder.pick("cells", pays, (0, 1))):
        return {}

    def side(var: Expr, name: str, longest: int) -> int:
        dividing = (n for n in (most, most - 1) if var.extent % n == 0)
        default = next(dividing, min(most, var.extent))
        if longest > most and var.extent >= 2 * longest:
            default = longest
        return builder.pick(name, default, (n for n in (2, 3, 4, _MOST_ROWS) if n <= var.extent))

    kinds = ("cell_columns", most), ("cell_rows", _MOST_ROWS if has_room else most)
    return {var: side(var, *kind) for var, kind in zip(chosen, kinds, strict=False)}


def cell_loops(builder: CpuBuilder, nest: Nest, axis: Expr, width: int, sides: Sides) -> Block:
    """The vectors are outermost, so that what the tiles share of one stays in cache."""
    own = [axis, *sides]

    def tile(corner: dict[Expr, Expr], counts: Sides, width: int) -> Block:
        cells = [
            nest.substituted(
                corner
                | {var: affine.plus(corner[var], k) for var, k in zip(counts, place, strict=True)}
            )
            for place in itertools.product(*map(range, counts.values()))
        ]
        totals, body = reduction_loops(builder, cells, nest.reduce_axes[-1], 1, width)
        for cell, total in zip(cells, totals, strict=True):
            body += cell.finish(total.load(lane(width)))
        return body

    def cut(corner: dict[Expr, Expr], counts: Sides, width: int) -> Block:
        if not (left := [var for var in sides if var not in counts]):
            return tile(corner, counts, width)
        var = left[-1]
        return tiles(
            builder,
            var.extent,
            sides[var],
            span_of(var, nest.domain, own),
            lambda start, count: cut(corner | {var: start}, counts | {var: count}, width),
        )

    def vector(start: Expr, width: int) -> Block:
        return cut({axis: affine.plus(start, lane(width))}, {}, width)

    others = [var for var in nest.axes if var is not axis and var not in sides]
    vectors = tiles(builder, axis.extent, width, span_of(axis, nest.domain, own), vector)
    return nested(others, nest.domain, vectors, own)
