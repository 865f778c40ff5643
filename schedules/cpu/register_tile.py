"""The innermost loops of a contraction: a tile of outputs that stays in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import TRUE, ZERO, Expr, make
from ...dsl.ir.operations import Op
from ...dsl.ir.values import identity_of
from ..loops import CACHE_LINE, Assign, Block, Pointer, Prefetch, lane, loop, when
from ..nest import Nest, combined, loads
from ..ranges import Span, blocks, live_blocks, span_of, strengthened
from .builder import CpuBuilder, prefetches
from .lookahead import STRETCH, Lookahead


@dataclass(frozen=True)
class Conditions:
    """The conjuncts of a reduction's `where`, by how a tile deals with them."""

    of_outputs: Expr  # do not involve the depth: applied to the result
    bounds: Expr  # linear in the depth: become its loop's bounds, and mask only the edges
    flags: Expr  # the same for a whole tile and block of the depth: that block is skipped, or not
    folded: Expr  # have zeroed an operand instead, which is exact unless the result is NaN


@dataclass(frozen=True)
class Tile:
    """`rows` by `columns` outputs of a nest whose axes are `(m, n)` and whose reduce axis is `k`."""

    builder: CpuBuilder
    nest: Nest
    conditions: Conditions
    term: Callable[[Expr, Expr], Expr]  # the packed body, at offsets from the corner
    corner: tuple[Expr, Expr]
    rows: int
    columns: int
    depths: Span
    all_depths: Span  # of which `depths` is one block
    unroll: int
    lookaheads: Sequence[Lookahead]
    later: Sequence[Expr]  # loads to ask for at each depth

    @property
    def _is_last(self) -> Expr:
        return affine.less(affine.plus(self.all_depths.stop, -1), self.depths.stop)

    @property
    def _is_first(self) -> Expr:
        return affine.is_zero(affine.minus(self.depths.start, self.all_depths.start))

    def _position(self, row: Expr, column: Expr) -> dict[Expr, Expr]:
        return dict(zip(self.nest.axes, map(affine.plus, self.corner, (row, column)), strict=True))

    def loops(self, partial_sums: Pointer | None) -> Block:
        """`partial_sums` carries the tile from one block of depths to the next."""
        builder, nest = self.builder, self.nest
        lanes = builder.machine.lanes(nest.body.dtype)
        cells = [
            (
                affine.integer(row),
                affine.plus(lane(width), column),
                lane(width),
                builder.local(nest.body.dtype, width),
            )
            for row in range(self.rows)
            for column in range(0, self.columns, lanes)
            for width in [min(lanes, self.columns - column)]
        ]
        terms = [
            (self.term(row, column), self._position(row, column)) for row, column, _, _ in cells
        ]

        def update(depth: Expr, mask: Expr) -> Block:
            stores = []
            for (_, _, index, total), (term, position) in zip(cells, terms, strict=True):
                term, where = algebra.substitute_all(
                    (term, mask), position | {nest.reduce_axes[0]: depth}
                )
                stores.append(
                    total.store(index, combined(nest.reducer, total.load(index), term, where))
                )
            wanted = algebra.substitute_all(self.later, {nest.reduce_axes[0]: depth})
            return [*(Prefetch(e.value, e.args[0]) for e in wanted), Assign(stores)]

        identity = identity_of(nest.reducer, nest.body.dtype)
        spilled = builder.local(nest.body.dtype, self.rows * self.columns)
        return [
            *self._prefetches(partial_sums),
            Assign([total.store(index, identity) for _, _, index, total in cells]),
            *self._depth_loops(update),
            Assign(
                [spilled.store(self._cell(r, c), total.load(index)) for r, c, index, total in cells]
            ),
            *self._write_back(spilled, partial_sums),
        ]

    def _prefetches(self, partial_sums: Pointer | None) -> Block:
        """What the write-back touches arrives while the tile is being computed."""
        builder = self.builder
        if not builder.pick("prefetch_outputs", 1, (0, 1)):
            return []
        row, column = builder.var(self.rows), builder.var(self.columns)
        stores = self.nest.substituted(self._position(row, column)).stores
        accesses = [(store.buffer, store.address) for store in stores]
        accesses += [(e.value, e.args[0]) for e in loads(*(store.value for store in stores))]
        body = when(self._is_last, loop(row, prefetches(accesses, column)))
        if partial_sums and builder.pick("prefetch_sums", 1, (0, 1)):
            per_line = CACHE_LINE // partial_sums.buffer.dtype.itemsize
            offsets = range(0, self.rows * self.columns, per_line)
            lines: Block = [
                Prefetch(partial_sums.buffer, affine.plus(partial_sums.start, k)) for k in offsets
            ]
            # A call whose depth is short has only one block, and no use for them.
            is_alone = algebra.both(self._is_first, self._is_last)
            body += when(is_alone, [], lines) if loads(self.all_depths.stop) else lines
        return body

    def _cell(self, row: Expr, column: Expr) -> Expr:
        return affine.combine((self.columns, row), (1, column))

    def _depth_loops(self, update: Callable[[Expr, Expr], Block]) -> Block:
        (k,), conditions = self.nest.reduce_axes, self.conditions
        offsets = self.builder.var(self.rows), self.builder.var(self.columns)
        bounds, of_outputs = algebra.substitute_all(
            (conditions.bounds, conditions.of_outputs), self._position(*offsets)
        )
        some = span_of(k, algebra.both(bounds, of_outputs), offsets) & self.depths
        any_term, every_term = (
            span_of(k, bounds, offsets),
            span_of(k, strengthened(bounds, offsets)),
        )

        def stretch(span: Span) -> Block:
            start, stop = span.start, span.stop
            head: Block = []
            tail: Block = []
            if every_term.start is not any_term.start:
                start = affine.smaller(affine.larger(every_term.start, start), stop)
                head = loop(k, update(k, conditions.bounds), span.start, start)
            if every_term.stop is not any_term.stop:
                stop = affine.larger(affine.smaller(every_term.stop, stop), start)
                tail = loop(k, update(k, conditions.bounds), stop, span.stop)
            return head + self._looking_ahead(update, start, stop) + tail

        flags = algebra.substitute(conditions.flags, self._position(ZERO, ZERO))
        return live_blocks(self.builder, k, some, flags, stretch)

    def _looking_ahead(
        self, update: Callable[[Expr, Expr], Block], start: Expr, stop: Expr
    ) -> Block:
        def stretch(span: Span) -> Block:
            requests = [request for one in self.lookaheads for request in one.requests(span.start)]
            return requests + self._unrolled(update, span.start, span.stop)

        whole = Span(start, stop, self.depths.most)
        has_requests = any(one.requests(start) for one in self.lookaheads)
        return blocks(self.builder, whole, STRETCH, stretch) if has_requests else stretch(whole)

    def _unrolled(self, update: Callable[[Expr, Expr], Block], start: Expr, stop: Expr) -> Block:
        (k,), factor = self.nest.reduce_axes, self.unroll
        if factor == 1 or self.depths.most < factor:
            return loop(k, update(k, TRUE), start, stop)
        group = self.builder.var(self.depths.most // factor)
        groups = affine.larger(affine.floordiv(affine.minus(stop, start), factor), ZERO)
        steps = (
            affine.combine((1, start), (factor, group), constant=step) for step in range(factor)
        )
        main = loop(group, [s for depth in steps for s in update(depth, TRUE)], stop=groups)
        return main + loop(k, update(k, TRUE), affine.combine((1, start), (factor, groups)), stop)

    def _write_back(self, spilled: Pointer, partial_sums: Pointer | None) -> Block:
        nest, row, column = self.nest, self.builder.var(self.rows), lane(self.columns)
        (k,), cell = nest.reduce_axes, self._cell(row, column)
        value, part = spilled.load(cell), nest.substituted(self._position(row, column))

        def set_row(new: Expr) -> Block:
            return [Assign([spilled.store(cell, new)])]

        identity = identity_of(nest.reducer, value.dtype)
        body: Block = []
        if self.conditions.folded is not TRUE:
            # Zero times infinity is NaN, where a removed term must add nothing: do the row again.
            exact = loop(
                k,
                set_row(combined(nest.reducer, value, part.body, part.where)),
                self.depths.start,
                self.depths.stop,
            )
            has_nan = make(Op.ANY, (algebra.negation(algebra.apply(Op.EQ, value, value)),), BOOL)
            body += when(has_nan, set_row(identity) + exact)
        wanted = algebra.substitute(self.conditions.of_outputs, self._position(row, column))
        finish = part.finish(algebra.select(wanted, value, identity))
        if partial_sums is None:
            return loop(row, body + finish)
        is_first, is_last = self._is_first, self._is_last
        body += when(is_first, [], set_row(combined(nest.reducer, partial_sums.load(cell), value)))
        return loop(row, body + when(is_last, finish, [Assign([partial_sums.store(cell, value)])]))
