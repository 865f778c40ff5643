"""Products whose last axis makes poor columns: both operands have it, or it fills no vector.

With another axis last they are batches of ordinary matrix products, and the result is turned back.
"""

from __future__ import annotations

from dataclasses import replace

from ....dsl.ir import algebra
from ....dsl.ir.contraction import Contraction, find_contraction
from ....dsl.ir.expr import TRUE, Expr, point_count
from ....dsl.ir.values import Stage
from .storage import Copies, proper, stride_in
from .windows import LEAST_CHANNELS, Layout

_LEAST_SIDE = 16  # of the matrices, for the product to outweigh the turning


def as_wide_product(stage: Stage, copies: Copies) -> Layout | None:
    """With batch, rows and columns in that order, if that gives the product whole vectors of columns."""
    if stage.where is not TRUE or stage.domain is not TRUE:
        return None
    is_wide = stage.contraction and point_count(stage.contraction.columns) >= LEAST_CHANNELS
    if is_wide or point_count(stage.reduce_axes) < _LEAST_SIDE or not (roles := _best_roles(stage)):
        return None
    order = [*roles.batch, *roles.rows, *stage.reduce_axes, *roles.columns]
    apart = {
        access: copies.of(access, [var for var in order if var in access.free], stage)
        for access in stage.reads
        if _is_interleaved(stage, access, roles)
    }
    turned = replace(stage, body=algebra.replace(stage.body, apart))
    return turned, [*roles.batch, *roles.rows, *roles.columns], list(stage.reduce_axes)


def _best_roles(stage: Stage) -> Contraction | None:
    """Preferably with columns that lie side by side in an operand."""
    axes, options = proper(stage.axes), []
    for last in reversed(axes[:-1]):
        order = [*(var for var in axes if var is not last), last]
        roles = find_contraction(order, stage.reduce_axes, stage.reads, _LEAST_SIDE)
        if roles and point_count(roles.columns) >= _LEAST_SIDE:
            options.append(roles)
    return max(
        options,
        key=lambda roles: any(stride_in(e, roles.columns[-1]) == 1 for e in stage.reads),
        default=None,
    )


def _is_interleaved(stage: Stage, access: Expr, roles: Contraction) -> bool:
    """Whether an operand's matrices share lines of the cache, so that each would use little of one."""
    own = access.free.difference(roles.batch)
    return (
        not own.isdisjoint(stage.reduce_axes)
        and any(stride_in(access, var) == 1 for var in roles.batch)
        and all(stride_in(access, var) >= LEAST_CHANNELS for var in own)
    )
