"""Recognises a contraction from its index pattern, whatever arithmetic it does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .expr import Expr, point_count, walk
from .operations import Op

LEAST_REUSE = 4


@dataclass(frozen=True)
class Contraction:
    """Output axes by role: one operand ignores the `rows`, and another ignores the `columns`."""

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]


def find_contraction(
    axes: Sequence[Expr],
    reduce_axes: Sequence[Expr],
    accesses: Sequence[Expr],
    least_rows: int = LEAST_REUSE,
) -> Contraction | None:
    """The roles of `axes`, if a tile of outputs could reuse each element that it reads."""
    axes = [axis for axis in axes if axis.op is Op.VAR]
    streamed = [access for access in accesses if not access.free.isdisjoint(reduce_axes)]
    if len(axes) < 2:
        return None
    right = frozenset().union(*(a.free for a in streamed if axes[-1] in a.free))
    rows = tuple(axis for axis in axes if axis not in right)
    left = frozenset().union(*(a.free for a in streamed if not a.free.isdisjoint(rows)))
    columns: tuple[Expr, ...] = ()
    for axis in reversed(axes):
        if axis in left or axis not in right:
            break
        columns = (axis, *columns)
    if not (left and columns) or point_count(rows) < least_rows:
        return None
    return Contraction(tuple(a for a in axes if a not in rows + columns), rows, columns)


def find_routing(roles: Contraction, accesses: Sequence[Expr]) -> tuple[Expr, list[Expr]] | None:
    """Find a batch axis that the left operand runs along, and the right only looks up; and its lookups.

    In `x[g, r, d] * w[group[g], o, d]` it is `g`. Neighbours that look up the same can be one product.
    """
    left, right = (
        [access for access in accesses if not access.free.isdisjoint(axes)]
        for axes in (roles.rows, roles.columns)
    )
    for axis in roles.batch:
        lookups = [access for access in accesses if access.free == {axis}]
        nodes = set(walk(*right, stop=lookups.__contains__))
        used = [lookup for lookup in lookups if lookup in nodes]
        if used and axis not in nodes and axis in walk(*left, stop=lookups.__contains__):
            return axis, used
    return None
