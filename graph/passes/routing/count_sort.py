"""A stable counting sort, written as stages and scatters so that every back end can run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....base.integers import ceil_div
from ....dsl.ir import affine, algebra
from ....dsl.ir.algebra import cast, const, read
from ....dsl.ir.dtypes import INT32, INT64
from ....dsl.ir.expr import TRUE, ZERO, Expr, Role
from ....dsl.ir.lengths import capacity
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Scatter, Stage, Value, filled, stage_over

_BLOCK = 64  # so many items are compared in pairs, and so many counts are added up at once


def spare(slot: int, extent: int) -> Expr:
    """Make a variable that is none of a stage's own."""
    return affine.variable(slot, extent, Role.SPARE)


def _index(table: Value, at: Sequence[Expr], most: int) -> Expr:
    """Read an index. The clamp changes nothing, but proves that reads at it need no mask."""
    found = cast(read(table, at), INT64)
    return affine.smaller(affine.larger(found, ZERO), affine.integer(most))


class CountSort:
    """Lays items out by group, in tiles of `height` rows. Each group starts on a tile of its own.

    Args:
        keys: Each item's group, an int32 from 0 up to `groups`.
    """

    def __init__(self, keys: Stage, groups: int, height: int) -> None:
        self.items, self.height = keys.shape[0], height
        self.tiles = (self.items + min(groups, keys.size) * (height - 1)) // height
        # The variables for a stage that has a sorted row for each item.
        self.tile, self.offset = spare(0, self.tiles), spare(1, height)
        self.row = affine.combine((height, self.tile), (1, self.offset))
        self._keys, self._groups = keys, groups
        self._details: dict[str, Any] = {"origin": keys.origin, "order": keys.order}

        (item,), block_size = keys.axes, min(_BLOCK, keys.size)
        blocks, key = ceil_div(self.items, block_size), _index(keys, [item], groups - 1)
        block = affine.floordiv(item, block_size)
        counts = self._scattered((blocks, groups), (block, key), const(1, INT32), "block_counts")
        some_block, group = counts.axes
        self._sizes = self._sum([group], counts.element, [some_block], name="group_sizes")

        # One more entry than there are groups, so that the last is the number of tiles in use.
        group = spare(0, groups + 1)
        needed = affine.ceildiv(self.size_of(group), height)
        self._first_tiles = self._earlier(self._sum([group], cast(needed, INT32)), "first_tiles")

        # An item's rank in its group counts the earlier blocks, and then the earlier items of its own.
        own_block, offset, other = spare(0, blocks), spare(1, block_size), spare(2, block_size)
        own_key, other_key = (
            read(keys, [affine.combine((block_size, own_block), (1, k))]) for k in (offset, other)
        )
        is_alike = cast(algebra.apply(Op.EQ, own_key, other_key), INT32)
        ranks = self._sum([own_block, offset], is_alike, [other], affine.less(other, offset))
        row = affine.combine(
            (1, self.start_of(key)),
            (1, cast(read(self._earlier(counts), [block, key]), INT64)),
            (1, cast(read(ranks, [block, affine.mod(item, block_size)]), INT64)),
        )
        self.rows = self._sum([item], cast(row, INT32), name="sorted_row")

        shape = (self.tiles * height,)
        self._items = self._scattered(shape, (self.row_of(item),), cast(item, INT32), "sorted_item")

    def row_of(self, item: Expr) -> Expr:
        return _index(self.rows, [item], self.tiles * self.height - 1)

    def item_in(self, row: Expr) -> Expr:
        """The item that a row holds. Rows of padding hold item 0."""
        return _index(self._items, [row], self.items - 1)

    def group_of(self, tile: Expr) -> Expr:
        first = self.item_in(affine.times(tile, self.height))
        return _index(self._keys, [first], self._groups - 1)

    def size_of(self, group: Expr) -> Expr:
        return _index(self._sizes, [group], self.items)

    def start_of(self, group: Expr) -> Expr:
        """The first row of a group."""
        return affine.times(_index(self._first_tiles, [group], self.tiles), self.height)

    def is_used(self, tile: Expr) -> Expr:
        """The condition that a tile holds any item. There is room for the worst case."""
        used = _index(self._first_tiles, [affine.integer(self._groups)], self.tiles)
        return affine.less(tile, used)

    def _sum(
        self,
        axes: Sequence[Expr],
        term: Expr,
        over: Sequence[Expr] = (),
        where: Expr = TRUE,
        name: str = "",
    ) -> Stage:
        return stage_over(axes, term, Reducer.SUM, over, where, name=name, **self._details)

    def _scattered(
        self, shape: tuple[int, ...], indices: tuple[Expr, ...], term: Expr, name: str
    ) -> Scatter:
        """Add a term for each item into zeros."""
        return Scatter(
            shape=shape,
            dtype=INT32,
            base=filled(shape, 0, INT32, **self._details),
            extents=(self.items,),
            indices=indices,
            body=term,
            reducer=Reducer.SUM,
            name=name,
            **self._details,
        )

    def _earlier(self, counts: Value, name: str = "") -> Stage:
        """Sum what comes before each element along the first axis, in linear time."""
        (own, *rest), length = counts.axes, counts.shape[0]
        offset = spare(0, min(capacity(length), _BLOCK))

        def member(block: Expr) -> Expr:
            return read(counts, [affine.combine((_BLOCK, block), (1, offset)), *rest])

        block, is_earlier = (
            affine.floordiv(own, _BLOCK),
            affine.less(offset, affine.mod(own, _BLOCK)),
        )
        within = self._sum(counts.axes, member(block), [offset], is_earlier, name)
        if capacity(length) <= _BLOCK:
            return within
        each_block = spare(1, ceil_div(length, _BLOCK))
        before = self._earlier(self._sum([each_block, *rest], member(each_block), [offset]))
        total = algebra.apply(Op.ADD, within.element, read(before, [block, *rest]))
        within.name = ""
        return self._sum(counts.axes, total, name=name)
