"""What the method's two directions share: tiles of pixels, panels of columns, and the threads' tasks."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from ....base.integers import ceil_div
from ....dsl.ir import affine, algebra
from ....dsl.ir.contraction import Contraction
from ....dsl.ir.expr import TRUE, ZERO, Expr, make, point_count
from ....dsl.ir.filters import POINTS, TAPS, Filter
from ....dsl.ir.operations import Op, Reducer
from ...loops import (
    CACHE_LINE,
    Block,
    Pointer,
    Store,
    flattened,
    lane,
    let,
    live_points,
    loop,
    share,
)
from ...nest import Nest
from ...ranges import Span, nested, tiles
from ..builder import CpuBuilder
from ..product import Product
from ..product_loops import product_loops
from ..vector import vector_loops
from .transforms import OF_IMAGE, Grid, Matrix, Place, grid_of, points_of, results_of


@dataclass(frozen=True)
class Planes:
    """Scratch with an array of one shape for each point, which are `pitch` elements apart."""

    pointer: Pointer
    shape: Sequence[int]
    pitch: int
    count: int

    def of_panel(self, number: Expr) -> Planes:
        start = affine.combine((1, self.pointer.start), (self.count * self.pitch, number))
        return replace(self, pointer=replace(self.pointer, start=start))

    def load(self, point: Expr, indices: Sequence[Expr]) -> Expr:
        return self.pointer.load(self._address(point, indices))

    def store(self, point: Expr, indices: Sequence[Expr], value: Expr) -> Store:
        return self.pointer.store(self._address(point, indices), value)

    def stores(self, indices: Sequence[Expr], points: Iterable[Expr]) -> list[Store]:
        return [self.store(affine.integer(k), indices, e) for k, e in enumerate(points)]

    def _address(self, point: Expr, indices: Sequence[Expr]) -> Expr:
        return affine.combine((self.pitch, point), (1, affine.flat_index(indices, self.shape)))


@dataclass(frozen=True)
class Panel:
    """The columns of one register tile. `at` gives the filter's own in terms of `column`."""

    number: Expr  # within its task
    column: Expr
    at: dict[Expr, Expr]


class Method(ABC):
    """A task has a `part` of the tiles and a group of panels, and transforms what it needs for itself."""

    def __init__(
        self, builder: CpuBuilder, nest: Nest, own: Filter, stops: Mapping[Expr, Expr]
    ) -> None:
        self.builder, self.filter, self._stops = builder, own, stops
        self.dtype, self.rank = nest.body.dtype, len(own.slides)
        self.column, renamed = flattened(builder, own.columns)
        last_tap = affine.integer(TAPS - 1)
        renamed |= {s.tap: affine.minus(last_tap, s.tap) for s in own.slides if s.gap < 0}
        self.nest = nest.substituted(renamed)
        self.image, self.other = algebra.substitute_all((own.image, own.other), renamed)

        self._pairs = {s.position: builder.var(s.most_pairs) for s in own.slides}
        counts = dict(stops) | {s.position: s.pairs(stops[s.position]) for s in own.slides}
        digits = {self._pairs.get(var, var): count for var, count in counts.items()}
        self.tile, self._digits, count = live_points(builder, digits)

        machine = builder.machine
        self.width = min(machine.lanes(self.dtype) * machine.registers // 8, self.column.extent)
        parts, self.panels = self._split()
        self.part = builder.var(parts)
        self._group = builder.var(ceil_div(self.column.extent, self.panels * self.width))
        self.own_tiles = Span(*share(count, self.part, parts), ceil_div(self.tile.extent, parts))

        # A task's doubts are zeros until it meets something that the method would get wrong.
        self.doubts = builder.local(self.dtype, self.width)
        self._all_doubts = builder.local(self.dtype, 1)

    @abstractmethod
    def task(self) -> Block: ...

    @abstractmethod
    def most_panels(self) -> int:
        """That a task may have."""

    def finish(self) -> Block:
        """What is left to do if all the tasks have succeeded."""
        return []

    def loops(self) -> Block:
        builder = self.builder
        task, digits = flattened(builder, (*self.filter.batch, self.part, self._group))
        verdict = builder.scratch(self.dtype, 1, task, task.extent)
        body = self.cleared(self.doubts) + self.task() + self.summed(self.doubts, verdict)
        return builder.on_all_threads(task, let(digits, body)) + self._sum(
            verdict.load(ZERO), task, self._all_doubts
        )

    @property
    def has_succeeded(self) -> Expr:
        return algebra.apply(Op.EQ, self._all_doubts.load(ZERO), 0)

    def _split(self) -> tuple[int, int]:
        """Into how many parts to cut the tiles, and how many panels make a group."""
        own, threads, columns = self.filter, self.builder.threads, self.column.extent

        def time(split: tuple[int, int]) -> int:
            parts, width = split[0], min(split[1] * self.width, columns)
            tasks = point_count(own.batch) * parts * ceil_div(columns, width)
            return ceil_div(tasks, threads) * own.cost(ceil_div(own.tiles, parts), width)

        divisors = [count for count in range(1, threads + 1) if threads % count == 0]
        most = min(max(self.most_panels(), 1), ceil_div(columns, self.width))
        splits = list(itertools.product(divisors, range(1, most + 1)))
        parts = self.builder.pick("parts", min(splits, key=time)[0], divisors)
        return min((split for split in splits if split[0] == parts), key=time)

    def block_size(self, default: int, unit: int) -> int:
        """How many tiles to take at a time."""
        wanted = self.builder.pick("tiles", default, (default // 2, default * 2))
        most = self.own_tiles.most
        return min(ceil_div(most, ceil_div(most, wanted) * unit) * unit, most)

    def planes(self, shape: Sequence[int], panels: int = 1) -> Planes:
        line, count = CACHE_LINE // self.dtype.itemsize, self.filter.points
        pitch = (ceil_div(math.prod(shape), line) | 1) * line  # so each starts in another cache set
        return Planes(self.builder.scratch(self.dtype, panels * count * pitch), shape, pitch, count)

    def pixel(self, members: Place) -> tuple[dict[Expr, Expr], Expr]:
        """The positions of one of the tile's pixels, and whether it exists. If not, they are another's."""
        at, exists = {}, TRUE
        for slide, member in zip(self.filter.slides, members, strict=True):
            first = slide.first_of(self._pairs[slide.position])
            own = affine.plus(first, member * abs(slide.gap))
            is_inside = affine.less(own, self._stops[slide.position]) if member else TRUE
            at[slide.position] = algebra.select(is_inside, own, first)
            exists = algebra.both(exists, is_inside)
        return at, exists

    def taps(self, numbers: Iterable[int]) -> dict[Expr, Expr]:
        return {s.tap: affine.integer(k) for s, k in zip(self.filter.slides, numbers, strict=True)}

    def image_points(self, at: dict[Expr, Expr]) -> list[Expr]:
        def element(place: Place) -> Expr:
            """The first pixel's window has all but the last, which ends the second's."""
            positions, _ = self.pixel(tuple(k // TAPS for k in place))
            taps = self.taps(min(k, TAPS - 1) for k in place)
            return algebra.substitute(self.image, at | positions | taps)

        return points_of(grid_of(POINTS, self.rank, element), OF_IMAGE)

    def multiplied(
        self,
        left: tuple[Planes, Sequence[Expr]],
        right: tuple[Planes, Sequence[Expr]],
        products: tuple[Planes, Sequence[Expr]],
        rows: Span | None = None,
        depths: Span | None = None,
    ) -> Block:
        """A matrix product for each point. Each of its matrices comes with its subscripts."""
        point, result = self.builder.var(self.filter.points), make(Op.RESULT, (), self.dtype)
        row, column = products[1]
        body = algebra.apply(Op.MUL, *(own.load(point, at) for own, at in (left, right)))
        store = products[0].store(point, (row, column), result)
        summed = tuple(right[1][:-1])
        nest = Nest((row, column), (store,), TRUE, Reducer.SUM, summed, body, result=result)
        product = Product(self.builder, nest, Contraction((), (row,), (column,)))
        return loop(point, product_loops(product, rows, depths=depths))

    def results(self, products: Planes, at: Sequence[Expr], matrix: Matrix) -> tuple[Grid, Store]:
        """With the store that makes a doubt of any that is not finite."""
        points = [products.load(affine.integer(k), at) for k in range(products.count)]
        results = results_of(points, self.rank, matrix)
        total = reduce(partial(algebra.apply, Op.ADD), results.values())
        doubt = algebra.apply(Op.FMA, total, 0, self.doubts.load(at[-1]))
        return results, self.doubts.store(at[-1], doubt)

    def each_tile(self, span: Span, body: Block) -> Block:
        return loop(self.tile, let(self._digits, body), span.start, span.stop)

    def each_panel(self, body: Callable[[Panel], Block]) -> Block:
        size = self.panels * self.width
        first = affine.times(self._group, size)

        def panel(start: Expr, width: int) -> Block:
            number = affine.floordiv(affine.minus(start, first), self.width)
            column = self.builder.var(width)
            return body(Panel(number, column, {self.column: affine.plus(start, column)}))

        own = Span(first, affine.plus(first, size), size)
        return tiles(self.builder, self.column.extent, self.width, own, panel)

    def stored(self, axes: Sequence[Expr], stores: Sequence[Store]) -> Block:
        """One vector along the last axis at a time, as a tile's values fill the registers."""
        *outer, last = axes

        def vector(start: Expr, width: int) -> Block:
            at = {last: affine.plus(start, lane(width))}
            return Nest((), tuple(stores)).substituted(at).finish()

        lanes = self.builder.machine.lanes(self.dtype)
        return nested(outer, TRUE, tiles(self.builder, last.extent, lanes, Span.of(last), vector))

    def cleared(self, row: Pointer) -> Block:
        column = self.builder.var(self.width)
        return self.stored([column], [row.store(column, algebra.const(0, self.dtype))])

    def summed(self, row: Pointer, total: Pointer) -> Block:
        column = self.builder.var(self.width)
        return self._sum(row.load(column), column, total)

    def _sum(self, term: Expr, var: Expr, total: Pointer) -> Block:
        result, terms = make(Op.RESULT, (), self.dtype), () if var is ZERO else (var,)
        nest = Nest((), (total.store(ZERO, result),), TRUE, Reducer.SUM, terms, term, result=result)
        with self.builder.untuned():
            return vector_loops(self.builder, nest)
