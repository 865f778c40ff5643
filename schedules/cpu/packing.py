"""Copies a block of a contraction's operand into the order in which the register tile reads it.

The operand is any expression, so transposes, padding, casts and lookups all happen in this copy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import INT32, INT64
from ...dsl.ir.expr import TRUE, Expr
from ...dsl.ir.operations import Op
from ..loops import Assign, Block, lane, load, loop, stride
from ..nest import loads, looks_up
from ..ranges import Span, tiles
from .builder import CpuBuilder, prefetches, scattered, widest
from .transposing import turned_square


@dataclass(frozen=True)
class Operand:
    """An expression in `axis`, which is tiled, and in `depth`, which is reduced over."""

    expr: Expr
    axis: Expr
    depth: Expr
    period: int  # the size of a small window that the depth runs over again and again, or 1

    @property
    def addresses(self) -> list[Expr]:
        return [access.args[0] for access in loads(self.expr)]

    @property
    def is_looked_up(self) -> bool:
        """Whether data says where each depth lies, as it does for the sorted rows of an expert."""
        return any(self.depth in e.free for e in loads(*self.addresses))

    @property
    def is_strided_load(self) -> bool:
        """Whether a tile could read it where it lies, with no mask and no division in its loop."""
        e = self.expr.args[0] if self.expr.op is Op.CAST else self.expr
        return e.op is Op.LOAD and e.args[1] is TRUE and stride(e.args[0], self.depth) is not None

    @property
    def depth_offset(self) -> Expr:
        """Of a load: the terms of its address that use the depth."""
        terms, _ = affine.split(affine.without_mod(self.expr.args[0]))
        return affine.linear({term: c for term, c in terms.items() if self.depth in term.free})

    @property
    def is_windowed(self) -> bool:
        """Whether it is a plain load whose depths lie unevenly apart, but alike at every position."""
        e = self.expr
        is_plain = e.op is Op.LOAD and e.args[1] is TRUE and not looks_up(e.args[0])
        if not is_plain or self.is_strided_load or e.value.size > INT32.limits[1] // 2:
            return False
        # An offset from a table would have to be tested against the array's end at each depth.
        return self.axis not in self.depth_offset.free and not e.value.end

    def at(self, position: Expr, depth: Expr) -> Expr:
        return algebra.substitute(self.expr, {self.axis: position, self.depth: depth})

    def runs_along_depth(self, builder: CpuBuilder) -> bool:
        """Whether its memory is more nearly contiguous along the depth than along the tiled axis."""
        across, along = (
            min(scattered(self.addresses, var, min(width, var.extent), builder) for width in (2, 7))
            for var in (self.axis, self.depth)
        )
        return along < across


@dataclass(frozen=True)
class Packed:
    """Room for a block of an operand. `copy(span, depths)` fills a part of it.

    `read(start, offset)` is the operand at `start + offset`, where a tile begins at `start`.
    """

    copy: Callable[[Span, Span], Block]
    read: Callable[[Expr, Expr], Expr]


def pack_panels(
    builder: CpuBuilder, operand: Operand, tile: int, span: Span, depths: Span
) -> Packed:
    """Each tile's values for one depth lie together, and the next depth follows them."""
    room = depths.most | 1  # odd, so that one depth of each panel falls in a different cache set
    pointer = builder.scratch(operand.expr.dtype, rounded_up(span.most, tile) * room)

    def address(start: Expr, offset: Expr, depth: Expr) -> Expr:
        panel = affine.times(affine.minus(start, span.start), room)
        return affine.combine((1, panel), (tile, affine.minus(depth, depths.start)), (1, offset))

    lanes = builder.machine.lanes(operand.expr.dtype)
    widths = [width for width in range(min(tile, lanes), 1, -1) if tile % width == 0]
    width = widest(operand.addresses, operand.axis, widths, builder) if widths else 1

    def one_depth(start: Expr, count: int, depth: Expr) -> Block:
        pieces = (affine.plus(lane(min(width, count - k)), k) for k in range(0, count, width))
        return [
            Assign(
                [
                    pointer.store(
                        address(start, p, depth), operand.at(affine.plus(start, p), depth)
                    )
                    for p in pieces
                ]
            )
        ]

    def transposed(depths: Span, start: Expr, count: int) -> Block:
        """Load squares with vectors along the depth. A narrow last tile fills padding that nothing reads."""

        def square(depth: Expr, deep: int) -> Block:
            group = builder.var(ceil_div(count, lanes))
            first = affine.times(group, lanes)

            def element(i: Expr, j: Expr) -> Expr:
                return operand.at(affine.plus(start, affine.plus(first, i)), affine.plus(depth, j))

            height = affine.minus(affine.integer(count), first)
            offsets = affine.plus(first, lane(lanes))
            stores = [
                pointer.store(address(start, offsets, affine.plus(depth, k)), column)
                for k, column in enumerate(
                    turned_square(builder.machine, element, height, deep, lanes)
                )
            ]
            return loop(group, [Assign(stores)])

        return tiles(builder, operand.depth.extent, lanes, depths, square)

    def taps(depths: Span, start: Expr, count: int) -> Block:
        """The taps of a kernel window are unrolled, so that their masks are worked out once per tile."""

        def window(depth: Expr, size: int) -> Block:
            return [
                s for tap in range(size) for s in one_depth(start, count, affine.plus(depth, tap))
            ]

        return tiles(builder, operand.depth.extent, operand.period, depths, window)

    def piece(start: Expr, count: int) -> Block:
        offset, ahead = builder.var(count), builder.pick("prefetch_depths", 8, (0, 2, 4, 8, 16))
        depth = affine.plus(operand.depth, ahead)
        if operand.is_looked_up:  # The lookup is a real load, so it must stay in range.
            depth = affine.smaller(depth, affine.integer(operand.depth.extent - 1))
        later = operand.at(affine.plus(start, offset), depth)
        wanted = [(e.value, e.args[0]) for e in loads(later) if ahead]
        return prefetches(wanted, offset) + one_depth(start, count, operand.depth)

    def copy(span: Span, depths: Span) -> Block:
        panels = partial(tiles, builder, operand.axis.extent, tile, span)
        if tile % lanes == 0 and operand.runs_along_depth(builder):
            return panels(partial(transposed, depths))
        if operand.period > 1:
            return panels(partial(taps, depths))
        return loop(operand.depth, panels(piece), depths.start, depths.stop)

    return Packed(copy, lambda start, offset: pointer.load(address(start, offset, operand.depth)))


def pack_rows(builder: CpuBuilder, operand: Operand, span: Span, depths: Span) -> Packed:
    """Each position's values lie together, as they do in the source."""
    lanes = builder.machine.lanes(operand.expr.dtype)
    pitch = (
        ceil_div(depths.most, lanes) | 1
    ) * lanes  # odd, so that rows fall in different cache sets
    pointer = builder.scratch(operand.expr.dtype, span.most * pitch)

    def address(position: Expr, depth: Expr) -> Expr:
        return affine.combine(
            (pitch, affine.minus(position, span.start)), (1, affine.minus(depth, depths.start))
        )

    def vector(start: Expr, width: int) -> Block:
        depth = affine.plus(start, lane(width))
        return [
            Assign([pointer.store(address(operand.axis, depth), operand.at(operand.axis, depth))])
        ]

    width = widest(
        operand.addresses,
        operand.depth,
        [lanes >> k for k in range(lanes.bit_length() - 1)],
        builder,
    )

    def copy(span: Span, depths: Span) -> Block:
        row = tiles(builder, operand.depth.extent, width, depths, vector)
        return loop(operand.axis, row, span.start, span.stop)

    return Packed(
        copy, lambda start, offset: pointer.load(address(affine.plus(start, offset), operand.depth))
    )


def tabulated(builder: CpuBuilder, operand: Operand, depths: Span) -> Packed:
    """Leave the operand where it lies, as the windows of an image do, and list each depth's offset."""
    table, offset = builder.scratch(INT32, depths.most), operand.depth_offset
    entry = affine.minus(operand.depth, depths.start)
    base = affine.minus(affine.without_mod(operand.expr.args[0]), offset)

    def copy(_: Span, depths: Span) -> Block:
        return loop(
            operand.depth, [Assign([table.store(entry, offset)])], depths.start, depths.stop
        )

    def read(start: Expr, more: Expr) -> Expr:
        own = algebra.substitute(base, {operand.axis: affine.plus(start, more)})
        found = algebra.cast(table.load(entry), INT64)
        return load(operand.expr.value, affine.plus(own, found))

    return Packed(copy, read)
