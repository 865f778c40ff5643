"""The gradient of a convolution's weights: each part of the tiles adds its blocks to sums of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import TRUE, ZERO, Expr
from ....dsl.ir.filters import PAIR, Filter
from ....dsl.ir.operations import Op
from ...loops import Block, when
from ...nest import Nest
from ...ranges import Span, blocks, nested, tiles
from ..builder import CpuBuilder
from ..vector import vector_loops
from .method import Method, Panel, Planes
from .transforms import OF_PAIR, OF_TAPS, Place, grid_of, points_of

_TILES, _CHANNELS = 256, 64


class OverPixels(Method):
    def __init__(
        self, builder: CpuBuilder, nest: Nest, own: Filter, stops: Mapping[Expr, Expr]
    ) -> None:
        super().__init__(builder, nest, own, stops)
        self._axes = (*own.batch, *own.channels, *(s.tap for s in own.slides), self.column)
        shape = [var.extent for var in self._axes]
        self._sums = builder.scratch(self.dtype, math.prod(shape), self.part, self.part.extent)
        self._address = affine.flat_index(self._axes, shape)

    def most_panels(self) -> int:
        return self.column.extent

    def task(self) -> Block:
        size = self.block_size(_TILES, 1)
        return blocks(self.builder, self.own_tiles, size, self._block, even_if_empty=True)

    def finish(self) -> Block:
        channel = self.filter.channels[-1]
        joining = replace(
            self.nest,
            axes=tuple(var for var in self._axes if var is not channel),
            reduce_axes=() if self.part is ZERO else (self.part,),
            body=self._sums.load(self._address),
            where=TRUE,
            zeroed=TRUE,
        )
        return self.builder.on_all_threads(channel, vector_loops(self.builder, joining))

    def _block(self, span: Span) -> Block:
        *outer, last = self.filter.channels
        height = min(self.builder.pick("channels", _CHANNELS, (32, 48, 96)), last.extent)
        cotangents = self.planes((span.most, self.width), self.panels)
        image, products = self.planes((span.most, height)), self.planes((height, self.width))
        transform = partial(self._transform_cotangents, cotangents, span)
        multiply = partial(self._channels, image, cotangents, products, span)
        return self.each_tile(span, self.each_panel(transform)) + nested(
            outer, TRUE, tiles(self.builder, last.extent, height, Span.of(last), multiply)
        )

    def _transform_cotangents(self, cotangents: Planes, span: Span, panel: Panel) -> Block:
        def element(members: Place) -> Expr:
            positions, exists = self.pixel(members)
            return algebra.masked(exists, algebra.substitute(self.other, panel.at | positions))

        points = points_of(grid_of(PAIR, self.rank, element), OF_PAIR)
        at = affine.minus(self.tile, span.start), panel.column
        return self.stored([panel.column], cotangents.of_panel(panel.number).stores(at, points))

    def _channels(
        self,
        image: Planes,
        cotangents: Planes,
        products: Planes,
        span: Span,
        start: Expr,
        count: int,
    ) -> Block:
        """One block of tiles, for `count` channels from `start` on."""
        row, depth = self.builder.var(count), self.builder.var(span.most)
        channel = {self.filter.channels[-1]: affine.plus(start, row)}
        is_later = affine.less(self.own_tiles.start, span.start)

        def multiply(panel: Panel) -> Block:
            column = panel.column
            body = self.multiplied(
                (image, (depth, row)),
                (cotangents.of_panel(panel.number), (depth, column)),
                (products, (row, column)),
                depths=Span(ZERO, affine.minus(span.stop, span.start), span.most),
            )
            results, doubt = self.results(products, (row, column), OF_TAPS)
            first, later = [doubt], [doubt]
            for taps, result in results.items():
                at = algebra.substitute(self._address, panel.at | channel | self.taps(taps))
                first.append(self._sums.store(at, result))
                later.append(
                    self._sums.store(at, algebra.apply(Op.ADD, self._sums.load(at), result))
                )
            axes = row, column
            return body + when(is_later, self.stored(axes, later), self.stored(axes, first))

        at = affine.minus(self.tile, span.start), row
        points = image.stores(at, self.image_points(channel))
        return self.each_tile(span, self.stored([row], points)) + self.each_panel(multiply)
