"""A contraction's loops: over blocks, in which operands are packed, and over their register tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import ZERO, Expr
from ..loops import Block, Pointer, when
from ..nest import part_of
from ..ranges import Span, blocks, live_blocks, relaxed, span_of, tiles
from .blocking import choose_blocking
from .lookahead import Lookahead
from .packing import Operand, Packed, pack_panels, pack_rows, tabulated
from .product import Product
from .register_tile import Tile
from .vector import vector_loops

_ROWS_AHEAD = 24


@dataclass(frozen=True)
class Setup:
    """Statements that run once, ahead of many runs of a product, and what is already known there."""

    body: Block
    knows: Callable[[Expr], bool]


def product_loops(
    product: Product,
    rows: Span | None = None,
    columns: Span | None = None,
    depths: Span | None = None,
    setup: Setup | None = None,
) -> Block:
    """The given part of the outputs and terms, by default all.

    A right operand that `setup` knows is packed there, once.
    """
    needed = (product.limited_depths.stop, *(operand.expr for operand in product.right))
    if setup and not all(map(setup.knows, needed)):
        setup = None
    builder, n = product.builder, product.n
    columns = columns or Span.of(n)
    if not setup or setup.knows(product.columns.stop):
        columns &= product.columns.rounded_to(product.tile_columns)
    if not (rows or depths or setup) and product.is_thin():

        def dots(start: Expr, count: int) -> Block:
            return vector_loops(builder, part_of(builder, product.whole, n, start, count))

        return tiles(builder, n.extent, product.tile_columns, columns, dots)
    depths = depths or (product.limited_depths if setup else product.depths)
    return _Loops(
        product,
        (rows or Span.of(product.m)) & product.rows.rounded_to(product.band),
        columns,
        depths,
        setup,
    ).all()


@dataclass(frozen=True)
class _Block:
    """Where one block lies, and what has been packed for it."""

    rows: Span
    columns: Span
    depths: Span
    packs: dict[Operand, Packed]


class _Loops:
    def __init__(
        self, product: Product, rows: Span, columns: Span, depths: Span, setup: Setup | None
    ) -> None:
        self.product, self.builder, self.setup = product, product.builder, setup
        self.rows, self.columns, self.depths = rows, columns, depths
        self.sizes = choose_blocking(product, rows, columns, depths, setup is not None)
        self.unroll = self.builder.pick("unroll", 1, (1, 2, 4))
        self.carried = None
        if self.sizes.depth < depths.most:
            size = rounded_up(rows.most, product.band) * self.sizes.width
            self.carried = self.builder.scratch(product.body.dtype, size)

    def all(self) -> Block:
        def column_block(columns: Span) -> Block:
            own = partial(self._depth_block, columns)
            return blocks(self.builder, self.depths, self.sizes.depth, own, even_if_empty=True)

        return blocks(self.builder, self.columns, self.sizes.width, column_block)

    def _depth_block(self, columns: Span, depths: Span) -> Block:
        product, builder, sizes, setup = self.product, self.builder, self.sizes, self.setup
        packs = {
            operand: pack_panels(builder, operand, product.tile_columns, columns, depths)
            for operand in sizes.right
        }
        terms = algebra.conjuncts(product.wanted)
        wanted = algebra.all_of(filter(setup.knows, terms) if setup else terms)
        copies = self._copies(packs, product.n, columns, depths, wanted)
        if setup:
            setup.body.extend(copies)
            copies = []

        def row_block(rows: Span) -> Block:
            own = {operand: self._pack_left(operand, rows, depths) for operand in sizes.left}
            block = _Block(rows, columns, depths, packs | own)
            copies = self._copies(own, product.m, rows, depths, product.wanted)
            return copies + blocks(builder, columns, sizes.group, partial(self._tiles, block, rows))

        return copies + blocks(builder, self.rows, sizes.height, row_block)

    def _pack_left(self, operand: Operand, rows: Span, depths: Span) -> Packed:
        if operand.is_windowed:
            return tabulated(self.builder, operand, depths)
        if operand.runs_along_depth(self.builder):
            return pack_rows(self.builder, operand, rows, depths)
        return pack_panels(self.builder, operand, self.product.band, rows, depths)

    def _copies(
        self, packs: dict[Operand, Packed], axis: Expr, span: Span, depths: Span, wanted: Expr
    ) -> Block:
        """Pack the operands along `axis`, but for the tiles and depths in which nothing is `wanted`."""
        product, builder, k = self.product, self.builder, self.product.k
        other, tile = (product.m, product.tile_columns)
        if axis is product.m:
            other, tile = product.n, product.band
        shared = set(algebra.conjuncts(wanted)).intersection(algebra.conjuncts(product.flags))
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

    def _tiles(self, block: _Block, rows: Span, columns: Span) -> Block:
        product, builder = self.product, self.builder
        m, n, domain = product.m, product.n, product.nest.domain

        def tile_row(row: Expr, height: int) -> Block:
            offset = builder.var(height)
            needed = span_of(n, algebra.substitute(domain, {m: affine.plus(row, offset)}), [offset])
            tile = partial(self._tile, block, row, height)
            return tiles(builder, n.extent, product.tile_columns, columns & needed, tile)

        def band(start: Expr, height: int) -> Block:
            whole = Span(ZERO, affine.integer(height), height)
            return tiles(
                builder,
                height,
                product.tile_rows,
                whole,
                lambda row, rows: tile_row(affine.plus(start, row), rows),
            )

        return tiles(builder, m.extent, product.band, rows & span_of(m, domain, [n]), band)

    def _tile(self, block: _Block, row: Expr, height: int, column: Expr, width: int) -> Block:
        product = self.product

        def term(row_offset: Expr, column_offset: Expr) -> Expr:
            top = affine.times(affine.floordiv(row, product.band), product.band)
            in_band = affine.plus(affine.minus(row, top), row_offset)
            at = {product.m: (top, in_band), product.n: (column, column_offset)}
            reads = {o.expr: packed.read(*at[o.axis]) for o, packed in block.packs.items()}
            return algebra.replace(product.body, reads)

        tile = Tile(
            self.builder,
            product.nest,
            product.conditions,
            term,
            (row, column),
            height,
            width,
            block.depths,
            self.depths,
            self.unroll,
            [self._lookahead(block, operand, row, column) for operand in self.sizes.distant],
            self._later_windows(block, row),
        )
        flags = set(algebra.conjuncts(product.flags))
        needs = algebra.all_of(flags.intersection(algebra.conjuncts(product.nest.domain)))
        is_needed = algebra.substitute(needs, {product.m: row, product.n: column})
        return when(is_needed, tile.loops(self._partial_sums(block, row, height, column)))

    def _partial_sums(self, block: _Block, row: Expr, height: int, column: Expr) -> Pointer | None:
        if self.carried is None:
            return None
        corner = affine.combine(
            (self.sizes.width, affine.minus(row, self.rows.start)),
            (height, affine.minus(column, block.columns.start)),
        )
        return replace(self.carried, start=affine.plus(self.carried.start, corner))

    def _lookahead(self, block: _Block, operand: Operand, row: Expr, column: Expr) -> Lookahead:
        side = self._later_rows if operand.axis is self.product.m else self._later_columns
        return side(block, operand, row, column)

    def _later_rows(self, block: _Block, operand: Operand, row: Expr, column: Expr) -> Lookahead:
        """The next tile's, or if they are packed then the next block's."""
        product, sizes, height = self.product, self.sizes, self.product.tile_rows
        across = ceil_div(min(sizes.width, product.n.extent), product.tile_columns)
        number = affine.floordiv(affine.minus(column, block.columns.start), product.tile_columns)
        if operand not in block.packs:
            return Lookahead(operand, affine.plus(row, height), height, ZERO, number, across)
        goes_on = affine.less(block.rows.stop, self.rows.stop)
        start = algebra.select(goes_on, block.rows.stop, self.rows.start)
        shift = algebra.select(goes_on, ZERO, affine.integer(sizes.depth))
        down = affine.floordiv(affine.minus(row, block.rows.start), height)
        number, count = affine.combine((across, down), (1, number)), block.rows.most
        return Lookahead(operand, start, count, shift, number, across * ceil_div(count, height))

    def _later_columns(self, block: _Block, operand: Operand, row: Expr, column: Expr) -> Lookahead:
        """This tile's, in the next block."""
        product, height = self.product, self.product.tile_rows
        goes_on = affine.less(block.depths.stop, self.depths.stop)
        start = algebra.select(goes_on, column, affine.plus(column, self.sizes.width))
        back = affine.minus(self.depths.start, block.depths.start)
        shift = algebra.select(goes_on, affine.integer(self.sizes.depth), back)
        number = affine.floordiv(affine.minus(row, self.rows.start), height)
        count = ceil_div(min(self.rows.most, product.m.extent), height)
        return Lookahead(operand, start, product.tile_columns, shift, number, count)

    def _later_windows(self, block: _Block, row: Expr) -> list[Expr]:
        """Windows are not copied, so nothing has brought them near. With many columns that hardly shows."""
        product = self.product
        windows = [block.packs[operand] for operand in product.left if operand.is_windowed]
        if not (windows and self.builder.pick("windows_ahead", product.is_narrow, (0, 1))):
            return []
        later = affine.smaller(affine.plus(row, _ROWS_AHEAD), affine.integer(product.m.extent - 1))
        return [packed.read(later, ZERO) for packed in windows]
