"""Chooses the order of each stage's axes for a target whose vectors must lie along a contiguous one.

Reductions over windows ask for their channels to be last, and products for their cheapest form.
The stages after them follow their operands, so a network of convolutions is turned once on the way
in and once on the way out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from functools import partial

from ....dsl.ir import algebra
from ....dsl.ir.expr import Expr, point_count
from ....dsl.ir.values import Stage, Value
from ...choices import Regions
from .crossing import with_operands_alike
from .groups import across_groups, in_groups
from .merged import merged_axes
from .products import in_best_form
from .storage import Copies, proper, reordered, stride_in
from .windows import (
    LEAST_CHANNELS,
    Layout,
    along_rows,
    as_tall_product,
    before_windows,
    sliding_variables,
    with_channels_last,
    with_last_axis,
)

_LEAST_REUSE = 4  # of an operand's elements, for a copy in another order to be worth trying


class Channels:
    """Gives each stage in turn, operands first, its layout."""

    def __init__(self, order: Sequence[Value], regions: Regions) -> None:
        self._merged = merged_axes(order)
        self._before_windows = before_windows(order)
        self._regions = regions
        self._turned: set[Value] = set()
        self._copies = Copies()

    def element(self, old: Value, stage: Stage, is_fixed: bool) -> Expr | None:
        """A read that gives the stage's element, if its layout is to change."""
        layout = (
            self._as_recorded(old, stage, is_fixed)
            or self._for_images(old, stage)
            or in_best_form(stage, self._copies, partial(self._regions.pick, "form", [old]))
            or self._like_operands(stage, is_fixed)
            or with_operands_alike(stage, self._copies)
        )
        written = stage, proper(stage.axes), proper(stage.reduce_axes)
        if not (layout := across_groups(layout or written, self._copies) or layout):
            own = self._as_read(old, stage, is_fixed) or in_groups(stage)
            return own or (None if is_fixed else _squeezed(stage))
        self._turned.add(turned := reordered(*layout))
        return algebra.read(turned, layout[1])

    def _as_recorded(self, old: Value, stage: Stage, is_fixed: bool) -> Layout | None:
        """A tuning record can name the last axis, by position from 1 up, whatever the rules say."""
        long = [k for k, var in enumerate(stage.axes, 1) if var.capacity >= LEAST_CHANNELS]
        is_open = len(proper(stage.axes)) > 1 and (stage.reducer or not is_fixed)
        if not (chosen := self._regions.pick("last_axis", [old], 0, long if is_open else ())):
            return None
        last = stage.axes[chosen - 1]
        across = [
            e
            for e in stage.reads
            if last in e.free
            and stride_in(e, last) != 1
            and e.value.size * _LEAST_REUSE <= stage.work
        ]
        return with_last_axis(stage, last, across, self._copies)

    def _for_images(self, old: Value, stage: Stage) -> Layout | None:
        """Left as it lies instead, a convolution packs its windows."""
        layout = _image_layout(stage, self._turned, self._copies, old in self._before_windows)
        return layout if layout and self._regions.pick("turned", [old], 1, (0,)) else None

    def _like_operands(self, stage: Stage, is_fixed: bool) -> Layout | None:
        """In the order that most of its operands' bytes have, if one of them was turned."""
        if stage.contraction or self._turned.isdisjoint(stage.operands):
            return None
        # A result turns what it loads, which saves a copy.
        if stage.slides or (is_fixed and not stage.reducer):
            return None
        votes: Counter[Expr] = Counter()
        for access in stage.reads:
            votes.update(
                {var: access.value.size for var in stage.variables if stride_in(access, var) == 1}
            )
        axes = proper(stage.axes)
        last = max(reversed(stage.variables), key=votes.__getitem__, default=None)
        if last not in axes[:-1] or not votes[last]:
            return None
        model = next(access for access in _largest_first(stage) if stride_in(access, last) == 1)
        return stage, _like(model, axes), list(stage.reduce_axes)

    def _as_read(self, old: Value, stage: Stage, is_fixed: bool) -> Expr | None:
        if is_fixed or old not in self._merged:
            return None
        axes = list(stage.axes)
        axes.insert(len(axes) - 2, axes.pop(self._merged[old]))
        if (axes := proper(axes)) == proper(stage.axes):
            return None
        return algebra.read(reordered(stage, axes, stage.reduce_axes), axes)


def _largest_first(stage: Stage) -> list[Expr]:
    return sorted(stage.reads, key=lambda access: -access.value.size)


def _image_layout(
    stage: Stage, turned: Container[Value], copies: Copies, stays_turned: bool
) -> Layout | None:
    """For a reduction over windows, or a product over the channels of what has them last."""
    if sliding := [access for access in _largest_first(stage) if stage.windows(access)]:
        # Behind a stride the weights slide too, over the phases.
        image = max(
            sliding, key=lambda e: point_count(set(stage.axes) & sliding_variables(stage, e))
        )
        has_reuse = stage.contraction and point_count(stage.contraction.rows) >= LEAST_CHANNELS
        return (
            as_tall_product(stage, image, copies, stays_turned)
            or along_rows(stage, image, copies)
            or (None if has_reuse else with_channels_last(stage, image, copies))
        )
    images = [access for access in _largest_first(stage) if access.value in turned]
    if not (images and stage.contraction):
        return None
    runs_along_depth = any(stride_in(images[0], var) == 1 for var in stage.reduce_axes)
    is_right = stage.contraction.columns[-1] in images[0].free
    return as_tall_product(stage, images[0], copies) if runs_along_depth and is_right else None


def _squeezed(stage: Stage) -> Expr | None:
    """Without its axes of length one, if an operand lacks them. The two can then share their loops."""
    axes = tuple(proper(stage.axes))
    if stage.reducer or not axes or axes == stage.axes:
        return None
    sources = (e.value for e in stage.reads if e.args == axes and e.value.size == stage.size)
    if not any(isinstance(source, Stage) for source in sources):
        return None
    return algebra.read(reordered(stage, axes, ()), axes)


def _like(access: Expr, axes: list[Expr]) -> list[Expr]:
    """The axes in the order of the subscripts that use them."""

    def place(var: Expr) -> tuple[int, int]:
        used = [number for number, index in enumerate(access.args) if var in index.free]
        return max(used, default=-1), -stride_in(access, var)

    return sorted(axes, key=place)
