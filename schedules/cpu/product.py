"""Contractions: blocks that fit the caches, packed operands, and a register tile.

Any reduction with the index pattern of a matrix product is run this way, whatever its arithmetic.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import LEAST_BLOCK, bound_on, granule, is_blockwise
from ...dsl.ir.contraction import Contraction
from ...dsl.ir.expr import TRUE, ZERO, Expr, make, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.primitives import COST
from ...dsl.ir.values import identity_of
from ..loops import CACHE_LINE, Block, Pointer, flattened, stride, when
from ..nest import Nest, loads
from ..ranges import Span, blocks, live_blocks, relaxed, span_of, tiles
from .builder import CpuBuilder, scattered
from .lookahead import Lookahead
from .packing import Operand, Packed, pack_panels, pack_rows, tabulated
from .register_tile import Conditions, Tile
from .vector import vector_loops

_DEPTH_GRANULE = 16  # a multiple of every vector width
_LARGEST_WINDOW = 27
_BANDS = (64, 48, 32, LEAST_BLOCK)
MOST_THIN_ROWS = 8
_STREAMS = 16
_MOST_WAITING_ROWS = 768
_FMA_LATENCY = 8  # accumulators that it takes to keep the multipliers busy


def _window_size(reduce_axes: Sequence[Expr]) -> int:
    """The points of the last reduce axes, as far as they are few enough to unroll."""
    sizes = itertools.accumulate((var.extent for var in reduce_axes[:0:-1]), operator.mul)
    return max((size for size in sizes if size <= _LARGEST_WINDOW), default=1)


def _divides(e: Expr, var: Expr) -> bool:
    return any(affine.is_division(node) and var in node.free for node in walk(e))


def _even_block(extent: int, most: int, unit: int) -> int:
    """The size of equal blocks, each a multiple of the unit and about `most` at most."""
    count = ceil_div(extent, max(most // unit * unit, unit))
    return ceil_div(extent, count * unit) * unit


@dataclass(frozen=True)
class Setup:
    """Statements that run once, ahead of many runs of a product, and what is already known there."""

    body: Block
    knows: Callable[[Expr], bool]


class Product:
    """One contraction, over rows `m`, columns `n` and depth `k`. Its batch axes are left to the caller."""

    def __init__(self, builder: CpuBuilder, nest: Nest, roles: Contraction) -> None:
        self.builder = builder
        (self.m, rows), (self.n, columns), (self.k, depths) = (
            flattened(builder, group) for group in (roles.rows, roles.columns, nest.reduce_axes)
        )
        self.period = _window_size(nest.reduce_axes)
        nest = nest.substituted(rows | columns | depths)
        self.nest = replace(nest, axes=(self.m, self.n), reduce_axes=(self.k,))
        # The conditions that change only between blocks. No register tile straddles two of those.
        self.flags = algebra.all_of(
            term
            for term in algebra.conjuncts(algebra.both(nest.where, nest.domain))
            if self._is_flag(term)
        )
        self.conditions, self.body = self._sorted_conditions()
        self.left, self.right = self._operands(self.m, self.n), self._operands(self.n, self.m)
        self.tile_rows, self.tile_columns = self._tile_shape()

    def _is_flag(self, term: Expr) -> bool:
        if term.free.isdisjoint((self.m, self.n)):  # along the depth, a block needs no alignment
            return granule(term, self.k) >= LEAST_BLOCK
        is_aligned = granule(term, self.n) % self.builder.machine.lanes(self.nest.body.dtype) == 0
        return is_aligned and is_blockwise(term, (self.m, self.n, self.k))

    def _sorted_conditions(self) -> tuple[Conditions, Expr]:
        m, n, k, body = self.m, self.n, self.k, self.nest.body
        of_outputs, bounds, flags, masks, folded = [], [], [], [], []
        is_dot = (
            self.nest.reducer is Reducer.SUM and body.op is Op.MUL and body.dtype.is_floating_point
        )
        for term in algebra.conjuncts(self.nest.where):
            if k not in term.free:
                of_outputs.append(term)
            elif bound_on(k, term) and all(stride(term.args[0], var) is not None for var in (m, n)):
                bounds.append(term)
            elif term in algebra.conjuncts(self.flags):
                flags.append(term)
            elif is_dot and term in algebra.conjuncts(self.nest.zeroed):
                folded.append(term)
            elif is_dot and (factors := self._zeroed(body.args, term)):
                body = make(Op.MUL, factors, body.dtype)
                folded.append(term)
            else:
                masks.append(term)
        # In the body, a mask's own operands are packed like any others.
        body = algebra.select(
            algebra.all_of(masks), body, identity_of(self.nest.reducer, body.dtype)
        )
        return Conditions(*map(algebra.all_of, (of_outputs, bounds, flags, folded))), body

    def _zeroed(self, factors: tuple[Expr, ...], mask: Expr) -> tuple[Expr, ...] | None:
        """The factors with the mask on one of them, if that leaves it an operand that can be packed."""
        for position, factor in enumerate(factors):
            used = (factor.free | mask.free) & {self.m, self.n}
            if len(used) == 1 and self.k in factor.free:
                return (*factors[:position], algebra.masked(mask, factor), *factors[position + 1 :])
        return None

    def _operands(self, axis: Expr, other: Expr) -> list[Operand]:
        """The largest parts of the body that vary with `axis` and the depth, but not with `other`."""

        def is_whole(node: Expr) -> bool:
            return other not in node.free or node.op is Op.LOAD

        return [
            Operand(node, axis, self.k, self.period if _divides(node, self.k) else 1)
            for node in walk(self.body, stop=is_whole)
            if other not in node.free and {axis, self.k} <= node.free and loads(node)
        ]

    @property
    def _flagged_rows(self) -> int:
        """A number of rows that have the same flags; 0 if all have."""
        high = granule(self.flags, self.m)
        return high and next(rows for rows in _BANDS if high % rows == 0)

    @property
    def band(self) -> int:
        """The rows that stay together: one tile, or several with a short last one, to fill a mask's block."""
        is_straddling = granule(self.flags, self.m) % self.tile_rows
        return self._flagged_rows if is_straddling else self.tile_rows

    def _tile_shape(self) -> tuple[int, int]:
        builder, machine = self.builder, self.builder.machine
        lanes = machine.lanes(self.body.dtype)
        packed = {operand.expr for operand in (*self.left, *self.right)}
        arithmetic = sum(
            COST.get(node.op, 1)
            for node in walk(self.body, stop=lambda e: e in packed or e.op is Op.LOAD)
            if node not in packed
        )
        is_dot = self.nest.reducer is Reducer.SUM and arithmetic == 1
        needed = ceil_div(self.n.extent, lanes)
        wide = granule(self.flags, self.n)
        widths = [count for count in range(1, min(needed, 4) + 1) if wide % (count * lanes) == 0]
        vectors = builder.pick(
            "tile_vectors",
            max(count for count in widths if count <= machine.registers // 8),
            widths,
        )
        # Besides the accumulators, registers must hold one row of the right operand and a broadcast.
        budget = (
            machine.registers - vectors - 1
            if is_dot
            else machine.registers // 2
            if arithmetic < 16
            else 4
        )
        most = max(min(budget // vectors, 12, self.m.extent), 1)

        def cycles(rows: int) -> tuple[int, int]:
            whole, rest = divmod(self._flagged_rows or self.m.extent, rows)
            latency = _FMA_LATENCY + 1 if is_dot else 0
            return whole * max(rows * vectors, latency) + (
                max(rest * vectors, latency) if rest else 0
            ), -rows

        rows = builder.pick(
            "tile_rows",
            min(range(most, 0, -1), key=cycles),
            (r for r in (2, 3, 4, 5, 6, 8, 12) if r <= most + 2),
        )
        return rows, vectors * lanes

    def _is_far_apart(self, operand: Operand, depth: int) -> bool:
        """Whether a walk along the depth would touch more cache lines, or pages, than stay put."""
        (access,) = loads(operand.expr)[-1:]
        step = abs(stride(access.args[0], self.k) or 0) * access.dtype.itemsize
        is_scratch = access.value.kind != "argument"  # just written, and padded against conflicts
        return (
            not is_scratch
            and step > CACHE_LINE
            and step * depth > 2 * self.builder.machine.l1_bytes
        )

    def _packs_left(self, operand: Operand, depth: int) -> bool:
        if not operand.is_strided_load or operand.expr.op is not Op.LOAD:
            return True
        return bool(self.builder.pick("pack_left", self._is_far_apart(operand, depth), (0, 1)))

    def _packs_right(self, operand: Operand, rows: int) -> bool:
        builder = self.builder
        width = min(builder.machine.lanes(self.body.dtype), self.n.extent)
        if not operand.is_strided_load or scattered(operand.addresses, self.n, width, builder):
            return True
        is_aligned = self.n.extent % width == 0 and operand.expr.op is Op.LOAD
        is_compact = self.n.extent <= self.tile_columns and is_aligned
        return bool(
            builder.pick("pack_right", rows > 2 * self.tile_rows and not is_compact, (0, 1))
        )

    @property
    def skipped(self) -> Expr:
        """The conditions by position alone that leave out whole depths, for all outputs alike."""
        terms = algebra.conjuncts(algebra.both(self.conditions.bounds, self.conditions.flags))
        return algebra.all_of(
            t for t in terms if t.free.isdisjoint(self.nest.axes) and not loads(t)
        )

    @property
    def depths(self) -> Span:
        """The depths up to a limit that data sets for all outputs alike. There is at least one."""
        terms = algebra.conjuncts(self.conditions.bounds)
        limits = (term for term in terms if loads(term) and term.free.isdisjoint(self.nest.axes))
        stop = span_of(self.k, algebra.all_of(limits)).stop
        return replace(Span.of(self.k), stop=affine.larger(stop, affine.integer(1)))

    def _blocking(self, columns: Span, depths: Span, right: list[Operand]) -> tuple[int, int]:
        """The depths and the columns that are taken at a time. The second cache holds that block."""
        builder, machine, itemsize = self.builder, self.builder.machine, self.body.dtype.itemsize
        # A tile's rows of the left operand stay in the first cache, while the right one streams by.
        deepest = rounded_up(machine.l1_bytes // (32 * itemsize), 128)
        # One that must be transposed shares the cache with its packed copy.
        if any(not operand.runs_along_depth(builder) for operand in self.left):
            deepest = min(deepest, 256)
        # Partial sums go out to memory after each block. That costs more than to read windows again.
        if all(map(self._is_windowed, self.left)) and self._is_narrow:
            deepest = machine.l2_bytes * 3 // (8 * columns.most * itemsize)
        # What is read in place, and only once, comes fastest as a few long streams.
        is_wide = self.n.extent > self.tile_columns
        if is_wide and any(
            o not in right and self._is_far_apart(o, depths.most) for o in self.right
        ):
            deepest = _STREAMS
        options = (128, 192, 256, 384, 512, 768, 1024) if depths.most > 128 else ()
        deepest = builder.pick("depth_block", deepest, options)
        depth = depths.most
        if depth > deepest * 4 // 3:
            depth = _even_block(depth, deepest, self.depth_granule)
        is_large = columns.most * depth * itemsize > 64 << 10
        share = builder.pick("cache_eighths", 4, (1, 2, 3, 4, 6, 8, 16) if is_large else ())
        most = machine.l2_bytes * share // (8 * depth * itemsize)
        return depth, _even_block(columns.most, most, self.tile_columns)

    @property
    def depth_granule(self) -> int:
        return math.lcm(_DEPTH_GRANULE, self.period)

    def is_thin(self) -> bool:
        """Whether it has so few rows that packing a transposed right operand would cost the most."""
        builder, nest = self.builder, self.nest
        lanes = builder.machine.lanes(self.body.dtype)
        is_plain = nest.where is TRUE and nest.domain is TRUE and self.body.op is not Op.PAIRED_FMA
        addresses = [access.args[0] for access in loads(self.body)]
        return (
            is_plain
            and self.m.extent <= MOST_THIN_ROWS
            and self.k.extent >= 4 * lanes
            and not scattered(addresses, self.k, lanes, builder)
            and bool(builder.pick("thin", 1, (0, 1)))
        )

    def _dots(self, columns: Span) -> Block:
        """All the rows, with vectors along the depth."""

        def some(start: Expr, count: int) -> Block:
            own = self.builder.var(count)
            part = self.nest.substituted({self.n: affine.plus(start, own)})
            return vector_loops(self.builder, replace(part, axes=(self.m, own)))

        return tiles(self.builder, self.n.extent, self.tile_columns, columns, some)

    def loops(
        self, rows: Span, columns: Span, setup: Setup | None = None, depths: Span | None = None
    ) -> Block:
        """The given part of the output. A right operand that `setup` knows is packed there, once.

        With `depths`, only those terms count.
        """
        if setup and not all(setup.knows(operand.expr) for operand in self.right):
            setup = None
        builder, k = self.builder, self.k
        if setup is None and depths is None and rows.most >= self.m.extent and self.is_thin():
            return self._dots(columns)
        needed = depths or (self.depths if setup is None else Span.of(k))
        right = [operand for operand in self.right if self._packs_right(operand, rows.most)]
        depth, width = k.extent, columns.most
        if setup is None:
            depth, width = self._blocking(columns, needed, right)
        left = [operand for operand in self.left if self._packs_left(operand, depth)]
        # Each depth of a looked-up operand is a jump in memory, so more of it is taken at a time.
        row_tiles = 16 if any(operand.is_looked_up for operand in left) else 8
        height = rows.most
        if not all(map(self._is_windowed, left)):
            row_tiles = builder.pick("row_block", row_tiles, (1, 2, 4, 8, 16, 32))
            height = rounded_up(self.tile_rows * row_tiles, self.band)
        # What was packed ahead may not fit the cache. Then all the rows use one part of it at a time.
        fitting = builder.machine.l2_bytes // (2 * depth * self.body.dtype.itemsize)
        group = width
        if setup is not None and width > fitting and rows.most > self.tile_rows:
            group = max(fitting // (2 * self.tile_columns), 1) * self.tile_columns
        unroll = builder.pick("unroll", 1, (1, 2, 4))
        padded_rows = rounded_up(rows.most, self.band)
        carried = (
            builder.scratch(self.body.dtype, padded_rows * width) if depth < needed.most else None
        )

        # A tile leaves out what these rule out. It goes through the terms under any other mask.
        known = self.conditions
        wanted = algebra.both(self.nest.domain, known.of_outputs, known.bounds, known.flags)
        shared = algebra.all_of(filter(setup.knows, algebra.conjuncts(wanted))) if setup else wanted
        is_dense = setup is None and wanted is TRUE
        in_place = [operand for operand in self.left if operand not in left]
        looks_ahead = [
            operand
            for side, operands in (("left", in_place), ("right", self.right))
            for operand in operands
            if is_dense and builder.pick(f"{side}_ahead", self._is_distant(operand, rows), (0, 1))
        ]

        def depth_block(columns: Span, depths: Span) -> Block:
            packs = {o: pack_panels(builder, o, self.tile_columns, columns, depths) for o in right}
            copies = self._copies(packs, self.n, columns, depths, shared)
            if setup is not None:
                setup.body.extend(copies)
                copies = []

            def partial_sums(row: Expr, height: int, column: Expr) -> Pointer | None:
                if carried is None:
                    return None
                corner = affine.combine(
                    (width, affine.minus(row, rows.start)),
                    (height, affine.minus(column, columns.start)),
                )
                return Pointer(carried.buffer, affine.plus(carried.start, corner))

            def lookahead(operand: Operand, row: Expr, column: Expr) -> Lookahead:
                if operand.axis is self.m:
                    return Lookahead(operand, affine.plus(row, self.tile_rows), self.tile_rows)
                goes_on = affine.less(depths.stop, needed.stop)
                start = algebra.select(goes_on, column, affine.plus(column, width))
                back = affine.minus(needed.start, depths.start)
                shift = algebra.select(goes_on, affine.integer(depth), back)
                number = affine.floordiv(affine.minus(row, rows.start), self.tile_rows)
                count = ceil_div(min(rows.most, self.m.extent), self.tile_rows)
                return Lookahead(operand, start, self.tile_columns, shift, number, count)

            def row_block(block: Span) -> Block:
                own = {o: self._pack_left(o, block, depths) for o in left}
                ahead = [partial(lookahead, operand) for operand in looks_ahead]
                tile = partial(self._tile, packs | own, depths, needed, unroll, partial_sums, ahead)
                copies = self._copies(own, self.m, block, depths, wanted)
                return copies + blocks(
                    builder, columns, group, lambda c: self._tiles(block, c, tile)
                )

            return copies + blocks(builder, rows, height, row_block)

        return blocks(
            builder,
            columns,
            width,
            lambda c: blocks(builder, needed, depth, partial(depth_block, c)),
        )

    def _is_distant(self, operand: Operand, rows: Span) -> bool:
        """Whether it cannot be in a near cache, and is used so little that the wait for it would show."""
        nbytes = operand.axis.extent * self.k.extent * operand.expr.dtype.itemsize
        is_amortised = operand.axis is self.n and rows.most > _MOST_WAITING_ROWS
        return nbytes > self.builder.machine.l2_bytes and not is_amortised

    @property
    def _is_narrow(self) -> bool:
        return self.n.extent <= 2 * self.tile_columns

    def _is_windowed(self, operand: Operand) -> bool:
        return operand.is_separable and not operand.is_strided_load

    def _copies(
        self, packs: dict[Operand, Packed], axis: Expr, span: Span, depths: Span, wanted: Expr
    ) -> Block:
        """Pack the operands along `axis`, but for the tiles and depths in which nothing is `wanted`."""
        builder, k = self.builder, self.k
        other, tile = (self.n, self.band) if axis is self.m else (self.m, self.tile_columns)
        shared = set(algebra.conjuncts(wanted)).intersection(algebra.conjuncts(self.flags))
        flags = relaxed(algebra.all_of(shared), [other])
        depths &= span_of(k, wanted, (axis, other))

        def copy(part: Span) -> Block:
            return live_blocks(
                builder,
                k,
                depths,
                algebra.substitute(flags, {axis: part.start}),
                lambda deep: [s for packed in packs.values() for s in packed.copy(part, deep)],
            )

        span &= span_of(axis, wanted, (k, other)).rounded_to(tile)
        return live_blocks(builder, axis, span, flags, copy, inner=[k]) if packs else []

    def _pack_left(self, operand: Operand, rows: Span, depths: Span) -> Packed:
        if self._is_windowed(operand):
            return tabulated(self.builder, operand, depths)
        if operand.runs_along_depth(self.builder):
            return pack_rows(self.builder, operand, rows, depths)
        return pack_panels(self.builder, operand, self.band, rows, depths)

    def _tiles(
        self, rows: Span, columns: Span, tile: Callable[[Expr, int, Expr, int], Block]
    ) -> Block:
        builder, m, n, domain = self.builder, self.m, self.n, self.nest.domain

        def tile_row(row: Expr, height: int) -> Block:
            offset = builder.var(height)
            needed = span_of(n, algebra.substitute(domain, {m: affine.plus(row, offset)}), [offset])
            return tiles(
                builder, n.extent, self.tile_columns, columns & needed, partial(tile, row, height)
            )

        def band(start: Expr, height: int) -> Block:
            whole = Span(ZERO, affine.integer(height), height)
            return tiles(
                builder,
                height,
                self.tile_rows,
                whole,
                lambda row, rows: tile_row(affine.plus(start, row), rows),
            )

        return tiles(builder, m.extent, self.band, rows & span_of(m, domain, [n]), band)

    def _tile(
        self,
        packs: dict[Operand, Packed],
        depths: Span,
        all_depths: Span,
        unroll: int,
        partial_sums: Callable[[Expr, int, Expr], Pointer | None],
        lookaheads: Sequence[Callable[[Expr, Expr], Lookahead]],
        row: Expr,
        height: int,
        column: Expr,
        width: int,
    ) -> Block:
        def term(row_offset: Expr, column_offset: Expr) -> Expr:
            top = affine.times(affine.floordiv(row, self.band), self.band)
            in_band = affine.plus(affine.minus(row, top), row_offset)
            at = {self.m: (top, in_band), self.n: (column, column_offset)}
            return algebra.replace(
                self.body, {o.expr: packed.read(*at[o.axis]) for o, packed in packs.items()}
            )

        # Windows are not copied, so nothing has brought them near. With many columns that hardly shows.
        windows = [packs[operand] for operand in self.left if self._is_windowed(operand)]
        ahead = windows and self.builder.pick("rows_ahead", 24 * self._is_narrow, (0, 24))
        farther = affine.smaller(affine.plus(row, ahead or 0), affine.integer(self.m.extent - 1))
        later = [packed.read(farther, ZERO) for packed in windows if ahead]
        tile = Tile(
            self.builder,
            self.nest,
            self.conditions,
            term,
            (row, column),
            height,
            width,
            depths,
            all_depths,
            unroll,
            [lookahead(row, column) for lookahead in lookaheads],
            later,
        )
        flags = set(algebra.conjuncts(self.flags)).intersection(algebra.conjuncts(self.nest.domain))
        is_needed = algebra.substitute(algebra.all_of(flags), {self.m: row, self.n: column})
        return when(is_needed, tile.loops(partial_sums(row, height, column)))
