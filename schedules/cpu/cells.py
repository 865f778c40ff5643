"""A register tile for a reduction whose vectors lie along an axis that all of its operands have.

That is a batch of products with the batch in the lanes, as when channels are last and never mix.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import ZERO, Expr, make
from ...dsl.ir.operations import Op
from ..loops import Block, lane, when
from ..nest import Nest, loads, part_of
from ..ranges import nested, span_of, tiles
from .builder import CpuBuilder
from .totals import reduction_loops

_CHEAP_TERM = 4  # instructions
_LEAST_TERMS = 8  # for a default. With fewer, the stores take as long as the loads.
_SIDES = (2, 3, 4, 6, 8)

Sides = dict[Expr, int]  # for some of a nest's axes, how many outputs along each are in a tile


def cell_sides(builder: CpuBuilder, nest: Nest, axis: Expr) -> Sides:
    """Along up to two axes, each of which some load ignores. Empty if there is to be no tile."""
    if not (nest.reducer and nest.is_bounded) or algebra.cost(nest.body) > _CHEAP_TERM:
        return {}
    streamed = [e for e in loads(nest.body) if not e.free.isdisjoint(nest.reduce_axes)]
    heeded = set(algebra.conjuncts(nest.where)).difference(nest.zeroed_terms)
    sharing: dict[frozenset[Expr], list[Expr]] = defaultdict(list)  # by the loads that are shared
    for var in reversed(nest.axes):
        shared = frozenset(e for e in streamed if var not in e.free)
        if shared and var not in (axis, ZERO) and not any(var in term.free for term in heeded):
            sharing[shared].append(var)
    if not (sharing and builder.pick("cells", nest.terms >= _LEAST_TERMS, (0, 1))):
        return {}
    totals = builder.machine.registers * 3 // 4
    groups = list(sharing.values())
    first, *others = [own[0] for own in groups] if groups[1:] else groups[0]

    def side(var: Expr, name: str, most: int) -> int:
        default = ceil_div(var.extent, ceil_div(var.extent, most))
        return builder.pick(name, default, (n for n in _SIDES if n <= var.extent))

    # With one load to share, a longer side keeps the multipliers busy, unless each cell has its own masks.
    is_masked = any(first in e.args[1].free for e in streamed)
    longest = math.isqrt(totals) if groups[1:] or is_masked else totals // 3
    columns = side(first, "cell_columns", longest)
    if not others or not (groups[1:] or first.extent < totals // 3):
        return {first: columns}
    return {
        first: columns,
        others[0]: side(others[0], "cell_rows", min(totals // columns, _SIDES[-1])),
    }


def cell_loops(
    builder: CpuBuilder,
    whole: Nest,
    axis: Expr,
    width: int,
    sides: Sides,
    plain: Callable[[Nest], Block],
) -> Block:
    """The vectors are outermost, so that what the tiles share of one stays in cache.

    A tile takes in the terms that padding has zeroed. If that gives a NaN, `plain` computes it again.
    """
    own = [axis, *sides]
    folded = [term for term in whole.zeroed_terms if not term.free.isdisjoint(own)]
    nest = replace(whole, where=algebra.all_of(set(algebra.conjuncts(whole.where)) - set(folded)))

    def tile(corner: dict[Expr, Expr], counts: Sides, width: int) -> Block:
        cells = [
            nest.substituted(
                corner
                | {var: affine.plus(corner[var], k) for var, k in zip(counts, place, strict=True)}
            )
            for place in itertools.product(*map(range, counts.values()))
        ]
        totals, body = reduction_loops(builder, cells, nest.reduce_axes[-1], 1, width)
        results = [total.load(lane(width)) for total in totals]
        stores = [s for cell, e in zip(cells, results, strict=True) for s in cell.finish(e)]
        if not folded:
            return body + stores
        again = replace(whole, axes=tuple(var for var in whole.axes if var in own))
        for var, count in counts.items():
            again = part_of(builder, again, var, corner[var], count)
        again = part_of(builder, again, axis, affine.minus(corner[axis], lane(width)), width)
        mixed = reduce(lambda a, b: algebra.apply(Op.ADD, a, b), results)
        has_nan = make(Op.ANY, (algebra.negation(algebra.apply(Op.EQ, mixed, mixed)),), BOOL)
        return body + when(has_nan, plain(again), stores)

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

    read = {e.value for e in loads(*nest.expressions)}
    may_overlap = width < axis.extent and read.isdisjoint(store.buffer for store in nest.stores)

    def vector(start: Expr, count: int) -> Block:
        if may_overlap and count.bit_count() > 1:  # a vector of such a width is loaded in pieces
            start, count = affine.integer(axis.extent - width), width
        return cut({axis: affine.plus(start, lane(count))}, {}, count)

    others = [var for var in nest.axes if var is not axis and var not in sides]
    vectors = tiles(builder, axis.extent, width, span_of(axis, nest.domain, own), vector)
    return nested(others, nest.domain, vectors, own)
