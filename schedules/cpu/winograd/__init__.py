"""Winograd's F(2, 3): transform both factors of a filter, multiply them point by point, and transform back.

Each output still depends on its own window alone. But the method would turn an infinity into NaN, and
let rounding errors through a weight of zero. Where it meets either, the plain product runs after it.
"""

from __future__ import annotations

from collections.abc import Callable

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import ZERO, Expr
from ....dsl.ir.filters import Filter, find_filter
from ...loops import Block, when
from ...nest import Nest, loads
from ...ranges import split_limits
from ..builder import CpuBuilder, scattered
from .over_channels import OverChannels
from .over_pixels import OverPixels


def by_winograd(builder: CpuBuilder, nest: Nest, plain: Callable[[], Block]) -> Block | None:
    """The nest on all threads, if the method applies and pays."""
    own = nest.is_dot and find_filter(nest.axes, nest.reduce_axes, nest.body)
    if not (own and _has_vectors(builder, own) and (stops := _stops(nest, own))):
        return None
    read = {access.value for access in loads(*nest.expressions)}
    if not own.sums_pixels and any(store.buffer in read for store in nest.stores):
        return None  # the plain product would find its operand overwritten
    if not builder.pick("winograd", own.pays, (0, 1)):
        return None
    label, builder.label = builder.label, builder.label + "winograd."
    method = (OverPixels if own.sums_pixels else OverChannels)(builder, nest, own, stops)
    attempt, builder.label = method.loops(), label
    with builder.untuned():
        return attempt + when(method.has_succeeded, method.finish(), plain())


def _has_vectors(builder: CpuBuilder, own: Filter) -> bool:
    lanes = builder.machine.lanes(own.image.dtype)
    return not any(
        scattered([e.args[0] for e in loads(factor)], var, min(lanes, var.extent), builder)
        for factor, var in ((own.image, own.channels[-1]), (own.other, own.columns[-1]))
    )


def _stops(nest: Nest, own: Filter) -> dict[Expr, Expr] | None:
    """Where each axis of pixels ends in this call, if no other condition needs heeding."""
    whole = rest = nest.where if own.sums_pixels else nest.domain
    stops = {}
    for var in own.pixels:
        span, rest = split_limits(rest, var, set(nest.variables) - {var})
        stops[var] = affine.larger(span.stop, ZERO)
    limits = set(algebra.conjuncts(whole)).difference(algebra.conjuncts(rest))
    terms = algebra.conjuncts(algebra.both(nest.where, nest.domain))
    return stops if limits.union(nest.zeroed_terms).issuperset(terms) else None
