"""Reductions over sliding windows: subscripts such as `2 * i + k`, with an axis and a reduce axis.

Along such a subscript a vector is short, strided, or masked at the edges. Along the channels it is
none of these, so they become the last axis.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.conditions import is_affine
from ....dsl.ir.expr import TRUE, Expr, Role, in_order, point_count, reads
from ....dsl.ir.lengths import capacities
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Stage, Value
from .storage import Copies, by_stride, proper, stride_in, with_last

# The order of a stage's axes, and of its reduce axes.
Layout = tuple[Stage, list[Expr], list[Expr]]

LEAST_CHANNELS = 8
_FULL_VECTOR = 16
_LEAST_DEPTH = 48  # with fewer terms, turning the result back costs more than is gained
_MOST_WASTE = 4  # times the elements that are read, which a copy may have
_MOST_SHRINKING = 8
_SHORT_ROW = 8
# Terms for each of an image's elements, from which a padded copy costs less than masks.
_PADDED_ALONG_CHANNELS, _PADDED_ALONG_ROWS = 6, 32
_LONG_ROW = 48  # outputs, which fill their vectors as they lie
_CROWDING_STEP = 2048  # bytes; pixels a multiple of this apart share two sets of a first cache


def sliding_variables(stage: Stage, access: Expr) -> set[Expr]:
    return {var for index in stage.windows(access) for var in index.free}


def _factors(stage: Stage, image: Expr) -> tuple[Expr, Expr] | None:
    """Of a convolution's terms: that which reads the image, and that which reads the weights."""
    if stage.reducer is not Reducer.SUM or stage.body.op is not Op.MUL:
        return None
    left, right = sorted(stage.body.args, key=lambda factor: image not in reads(factor))
    is_plain = reads(left) == [image] and len(reads(right)) == 1
    return (left, right) if is_plain and not reads(stage.where, *image.args) else None


def _on_padding(stage: Stage, image: Expr, copies: Copies, inmost: Expr) -> Stage | None:
    """The convolution of a padded copy, whose tiles need no masks."""
    factors = _factors(stage, image)
    if not (factors and (padded := _padded(stage, factors[0], image, copies, inmost))):
        return None
    return replace(stage, body=algebra.apply(Op.MUL, padded[0], factors[1]), zeroed=padded[1])


def along_rows(stage: Stage, image: Expr, copies: Copies) -> Layout | None:
    """A convolution with too few outputs for each pixel to fill a vector, which then runs along a row."""
    axes, sliding = proper(stage.axes), sliding_variables(stage, image)
    channels = [var for var in axes if var not in image.free]
    if point_count(channels) >= LEAST_CHANNELS or not (pixels := [v for v in axes if v in sliding]):
        return None
    row, depths = pixels[-1], proper(stage.reduce_axes)
    is_even = any(affine.coefficient(index, row) == 1 for index in image.args)
    mixes = any(var not in sliding for var in depths)
    is_tap = any(row in e.free for e in stage.reads if e is not image)
    if is_tap or not (is_even and mixes and row.capacity >= _SHORT_ROW):
        return None
    if point_count([var for var in depths if var in sliding]) > point_count(pixels):
        return None  # it is the gradient of the weights
    if stride_in(image, row) == 1 and stage.work < _PADDED_ALONG_ROWS * _reach(image):
        return None
    if not (own := _on_padding(stage, image, copies, row)):
        return None
    others = [var for var in axes if var is not row and var not in channels]
    return own, [*others, *channels, row], depths


def before_windows(order: Sequence[Value]) -> set[Value]:
    """The values whose pixels reach a later window, through stages that are about as large."""
    found: set[Value] = set()
    for stage in (value for value in reversed(order) if isinstance(value, Stage)):
        for access in stage.reads:
            is_passed_on = stage in found and access.value.size <= _MOST_SHRINKING * stage.size
            if is_passed_on or stage.windows(access):
                found.add(access.value)
    return found


def as_tall_product(
    stage: Stage, image: Expr, copies: Copies, stays_turned: bool = False
) -> Layout | None:
    """A contraction whose rows are the axes of the factor that reads `image`, which stays where it lies.

    That factor is stored with its padding, so that no tile needs a mask or a copy of its windows.
    """
    if not (factors := _factors(stage, image)):
        return None
    left, right = factors
    axes = proper(stage.axes)
    rows = by_stride(image, [var for var in axes if var in left.free and var not in right.free])
    columns = [var for var in axes if var not in left.free]
    terms = algebra.conjuncts(stage.where)
    # Behind a stride, each phase has taps of its own. The others are skipped, if it has its own tiles.
    uneven = {var for term in terms if term.free.isdisjoint(rows) for var in term.free}
    if point_count(channels := [var for var in columns if var not in uneven]) >= _FULL_VECTOR:
        columns = channels
    is_shallow = point_count(stage.reduce_axes) < _LEAST_DEPTH and not stays_turned
    if (
        not rows
        or point_count(columns) < LEAST_CHANNELS
        or (is_shallow and image.args[-1].free & set(rows))
    ):
        return None
    # Winograd's method has vectors along the channels of both factors.
    channel = stage.filter.channels[-1] if stage.filter and stage.filter.pays else None
    if (padded := _padded(stage, left, image, copies, channel)) is None:
        return None

    batch = [var for var in axes if var not in rows + columns]
    depths, (weights,) = list(stage.reduce_axes), reads(right)
    (pixels,) = reads(padded[0])
    step = stride_in(pixels, depths[-1]) * pixels.dtype.itemsize
    is_crowded = step > 0 and step % _CROWDING_STEP == 0
    is_along_depth = not channel and _is_contiguous(weights, depths)
    if is_crowded or not (_is_contiguous(weights, columns) or is_along_depth):
        # The image's order, in which the taps that a phase lacks are neighbours
        depths.sort(key=lambda var: (var not in uneven, -stride_in(pixels, var)))
        own = [var for var in (*batch, *depths, *columns) if var in right.free]
        if point_count(own) > _MOST_WASTE * weights.value.size:  # it has windows of its own
            return None
        right = copies.of(right, own, stage)
    body = algebra.apply(Op.MUL, padded[0], right)
    return replace(stage, body=body, zeroed=padded[1]), batch + rows + columns, depths


def _is_contiguous(access: Expr, variables: Sequence[Expr]) -> bool:
    wanted = affine.strides_of([var.capacity for var in variables])
    address = affine.flat_index(access.args, capacities(access.value.shape))
    return wanted == tuple(affine.coefficient(address, var) for var in variables)


def _reach(access: Expr) -> int:
    """At most how many elements a read visits, padding included."""
    visits = (min(index.hi - index.lo + 1, point_count(index.free)) for index in access.args)
    return min(math.prod(visits), point_count(access.free))


def _padded(
    stage: Stage, factor: Expr, image: Expr, copies: Copies, inmost: Expr | None = None
) -> tuple[Expr, Expr] | None:
    """A plain read that gives the factor, and the conjuncts of `where` outside which it gives zero.

    It is contiguous in `inmost`, if that is given.
    """
    solved, places = {}, {}
    for number, index in enumerate(stage.windows(image)):
        terms, _ = affine.split(index)
        first, last = index.ends
        visits = math.prod(var.extent for var in index.free)
        if last - first + 1 == visits == image.value.shape[image.args.index(index)]:
            continue  # it visits each element once, as `size * group + member` does
        unit = next((t for t, c in terms.items() if abs(c) == 1 and t.op is Op.VAR), None)
        if unit is None:
            return None
        place = affine.variable(number, last - first + 1, Role.SPARE)
        places[place] = affine.plus(index, -first)
        # Each of these is an identity, so it does not matter if two windows solve for one variable.
        solved[unit] = affine.combine((1, unit), (terms[unit], affine.minus(place, places[place])))
    element, source = algebra.substitute_all((factor, image), solved)
    variables = by_stride(source, in_order(source.free))
    variables.sort(key=lambda var: inmost in places.get(var, var).free)
    own = {term: algebra.substitute(term, solved) for term in algebra.conjuncts(stage.where)}
    edges = {term: e for term, e in own.items() if is_affine(term) and e.free <= source.free}
    element = algebra.masked(algebra.all_of(edges.values()), element)
    is_in_order = inmost is None or stride_in(image, inmost) == 1
    if is_in_order and element is source and algebra.inside(image.args, image.value.shape) is TRUE:
        return image, TRUE
    if not element.free <= source.free or point_count(variables) > _MOST_WASTE * _reach(image):
        return None
    return algebra.substitute(copies.of(element, variables, stage), places), algebra.all_of(edges)


def with_channels_last(stage: Stage, image: Expr, copies: Copies) -> Layout | None:
    """A reduction with nothing to reuse, such as pooling, with vectors along an axis that doesn't slide."""
    windows = stage.windows(image)
    sliding = sliding_variables(stage, image)
    options = [
        var
        for var in by_stride(image, proper(stage.axes))
        if var in image.free - sliding and var.capacity >= LEAST_CHANNELS
    ]
    if not options:
        return None
    channel = options[-1]
    if stride_in(image, channel) != 1:
        row = max(image.args[-1].free, key=lambda var: var.capacity, default=None)
        is_long = row is None or (
            row.capacity >= _LONG_ROW
            and all(stride_in(e, row) == 1 for e in stage.reads if row in e.free)
        )
        if is_long or len(windows) < 2 or image.args[-1] not in windows:
            return None

    across = [e for e in stage.reads if channel in e.free and stride_in(e, channel) != 1]
    if any(access.value.size > _MOST_WASTE * _reach(access) for access in across):
        return None
    if stage.work >= _PADDED_ALONG_CHANNELS * _reach(image):
        stage = _on_padding(stage, image, copies, channel) or stage
    return with_last_axis(stage, channel, across, copies)


def with_last_axis(stage: Stage, last: Expr, across: Container[Expr], copies: Copies) -> Layout:
    """The reads that run `across` that axis get copies that have it last too."""

    def turned(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node not in across:
            return None
        return with_last(algebra.read(node.value, args), last, copies, stage)

    axes = [var for var in proper(stage.axes) if var is not last]
    return stage.rewritten(turned), [*axes, last], list(stage.reduce_axes)
