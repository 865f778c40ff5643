"""Recognises a sum of products over windows of three taps, which Winograd's method shortens.

That is a convolution with no stride, or the gradient of its image or of its weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import affine, algebra
from .dtypes import FLOAT32, FLOAT64
from .expr import ZERO, Expr, point_count, walk
from .operations import Op

TAPS, PAIR, POINTS = 3, 2, 4  # a pair of positions takes 4 products in place of 6
_MOST_SLIDES = 2  # a third would make the transformed operands too large for a cache
_LEAST_CHANNELS = 16
# In multiply-adds: what a transform takes for one point of a tile's channel, and of a weight.
_PIXEL_COST, _WEIGHT_COST = 11, 40
_LEAST_GAIN, _LEAST_WORK = 1.12, 1 << 24


class Slide(NamedTuple):
    """The image depends on these two only through `position + gap * tap`."""

    position: Expr
    tap: Expr
    gap: int

    def pairs(self, length: Expr) -> Expr:
        """How many it takes to cover so many positions. The two of a pair are a gap apart."""
        gap = abs(self.gap)
        rest = affine.smaller(affine.mod(length, PAIR * gap), affine.integer(gap))
        return affine.combine((gap, affine.floordiv(length, PAIR * gap)), (1, rest))

    @property
    def most_pairs(self) -> int:
        return self.pairs(affine.integer(self.position.capacity)).hi

    def first_of(self, pair: Expr) -> Expr:
        gap = abs(self.gap)
        return affine.combine((PAIR * gap, affine.floordiv(pair, gap)), (1, affine.mod(pair, gap)))


@dataclass(frozen=True)
class Filter:
    """The variables by role. Each slide's position is among the `pixels`, and its tap is in no group.

    If it `sums_pixels`, then `other` is a cotangent, and the result has the taps and `channels`.
    If not, `other` is the weights, and those are summed over.
    """

    image: Expr
    other: Expr
    slides: tuple[Slide, ...]
    sums_pixels: bool
    batch: tuple[Expr, ...]
    pixels: tuple[Expr, ...]
    channels: tuple[Expr, ...]
    columns: tuple[Expr, ...]

    @property
    def points(self) -> int:
        return int(POINTS ** len(self.slides))

    @property
    def tiles(self) -> int:
        """A tile has a pair of positions along each slide."""
        pairs = {slide.position: slide.most_pairs for slide in self.slides}
        return math.prod(pairs.get(var, var.capacity) for var in self.pixels)

    def cost(self, tiles: int, columns: int) -> int:
        """Of the method, for so many tiles and columns."""
        channels = point_count(self.channels)
        products = (tiles + _WEIGHT_COST) * channels * columns
        return self.points * (products + _PIXEL_COST * tiles * (channels + columns))

    @property
    def pays(self) -> bool:
        taps = (slide.tap for slide in self.slides)
        work = point_count((*self.pixels, *taps, *self.channels, *self.columns))
        own = self.cost(self.tiles, point_count(self.columns))
        is_wide = min(self.channels[-1].capacity, self.columns[-1].capacity) >= _LEAST_CHANNELS
        return (
            is_wide and work >= _LEAST_GAIN * own and work * point_count(self.batch) >= _LEAST_WORK
        )


def find_filter(axes: Sequence[Expr], reduce_axes: Sequence[Expr], term: Expr) -> Filter | None:
    """For a sum of `term`, whose factors read tensors or load from memory."""
    if term.op is not Op.MUL or term.dtype not in (FLOAT32, FLOAT64):
        return None
    axes, depths = ([var for var in own if var.op is Op.VAR] for own in (axes, reduce_axes))
    for image, other in (term.args, term.args[::-1]):
        rows = [var for var in axes if var not in other.free]
        columns = tuple(var for var in axes if var not in image.free)
        batch = tuple(var for var in axes if var in image.free & other.free)
        if not (columns and image.free.issuperset([*rows, *depths])):
            continue
        for pixels, others in ((rows, depths), (depths, rows)):
            slides = tuple(_slides(image, pixels, others))[-_MOST_SLIDES:]
            rest = (var for var in others if all(var is not slide.tap for slide in slides))
            channels = tuple(sorted(rest, key=lambda var: var.capacity))
            if slides and channels:
                roles = batch, tuple(pixels), channels, columns
                return Filter(image, other, slides, pixels is depths, *roles)
    return None


def _slides(image: Expr, positions: Sequence[Expr], taps: Sequence[Expr]) -> Iterator[Slide]:
    accesses = (node for node in walk(image) if node.op in (Op.READ, Op.LOAD))
    indices = [index for access in accesses for index in access.args if index.op is Op.LINEAR]
    left = [var for var in taps if var.extent == TAPS]
    for position in (var for var in positions if var.capacity > TAPS):
        index = next((e for e in indices if position in e.free), ZERO)
        if not (step := affine.coefficient(index, position)):
            continue
        for tap in left:
            gap, rest = divmod(affine.coefficient(index, tap), step)
            slid = {position: affine.combine((1, position), (gap, tap)), tap: ZERO}
            is_near = not rest and 0 < abs(gap) < position.capacity
            if is_near and algebra.substitute(image, slid) is image:
                yield Slide(position, tap, gap)
                left.remove(tap)
                break
