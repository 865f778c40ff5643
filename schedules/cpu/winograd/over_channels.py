"""A convolution, or its image's gradient: the weights are transformed once, and the image block by block."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import ZERO, point_count
from ....dsl.ir.filters import TAPS
from ....dsl.ir.operations import Op
from ...loops import Assign, Block, Pointer, when
from ...ranges import Span, blocks
from .method import Method, Panel, Planes
from .transforms import OF_PAIR, OF_TAPS, grid_of, points_of

_MOST_ZEROS = 1 / 32  # of the weights. More are taken to be a mask.
_TILES, _TILE_ROWS = 48, 6


class OverChannels(Method):
    def most_panels(self) -> int:
        """Every block reads all of their weights, which should not come from further than the last cache."""
        each = self.filter.points * point_count(self.filter.channels) * self.width
        return 4 * self.builder.machine.l2_bytes // (each * self.dtype.itemsize)

    def task(self) -> Block:
        builder, shape = self.builder, [var.extent for var in self.filter.channels]
        weights = self.planes((*shape, self.width), self.panels)
        zeros, count = builder.local(self.dtype, self.width), builder.local(self.dtype, 1)
        most = _MOST_ZEROS * TAPS**self.rank * math.prod(shape) * self.panels * self.width
        size = self.block_size(_TILES, _TILE_ROWS)
        return [
            *self.cleared(zeros),
            *self.each_panel(partial(self._transform_weights, weights, zeros)),
            *self.summed(zeros, count),
            *when(
                algebra.apply(Op.LT, count.load(ZERO), most),
                blocks(builder, self.own_tiles, size, partial(self._block, weights)),
                [Assign([self.doubts.store(ZERO, algebra.const(math.nan, self.dtype))])],
            ),
        ]

    def _transform_weights(self, weights: Planes, zeros: Pointer, panel: Panel) -> Block:
        axes = (*self.filter.channels, panel.column)
        taps = grid_of(
            TAPS, self.rank, lambda k: algebra.substitute(self.other, panel.at | self.taps(k))
        )
        count = zeros.load(panel.column)
        for weight in taps.values():
            is_zero = algebra.apply(Op.EQ, weight, 0)
            count = algebra.select(is_zero, algebra.apply(Op.ADD, count, 1), count)
        stores = weights.of_panel(panel.number).stores(axes, points_of(taps, OF_TAPS))
        return self.stored(axes, [*stores, zeros.store(panel.column, count)])

    def _block(self, weights: Planes, span: Span) -> Block:
        channels, row = self.filter.channels, self.builder.var(span.most)
        image = self.planes((span.most, *(var.extent for var in channels)))
        products = self.planes((span.most, self.width))
        tile = affine.minus(self.tile, span.start)

        def multiply(panel: Panel) -> Block:
            column = panel.column
            body = self.multiplied(
                (image, (row, *channels)),
                (weights.of_panel(panel.number), (*channels, column)),
                (products, (row, column)),
                rows=Span(ZERO, affine.minus(span.stop, span.start), span.most),
            )
            results, doubt = self.results(products, (tile, column), OF_PAIR)
            stores = [
                replace(store, valid=algebra.both(store.valid, exists))
                for members, result in results.items()
                for positions, exists in [self.pixel(members)]
                for store in self.nest.substituted(panel.at | positions).stores_given(result)
            ]
            return body + self.each_tile(span, self.stored([column], [*stores, doubt]))

        points = image.stores((tile, *channels), self.image_points({}))
        return self.each_tile(span, self.stored(channels, points)) + self.each_panel(multiply)
