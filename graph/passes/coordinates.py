"""Stores the subscripts that come from an index by way of floats, as a resampling's do.

To convert a float takes many instructions in each lane, and every row would do it again.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...dsl.ir.expr import Expr, point_count, reads, walk
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Computed, Value, topological
from ..network import replaced
from .products.tables import stored_for
from .simplify import merge_equal_values

_LEAST_REUSE = 64
_MOST_ENTRIES = 1 << 16  # so that the table stays in the cache


def store_coordinates(roots: Sequence[Value]) -> list[Value]:
    new: dict[Value, Value] = {}
    for value in topological(roots):
        if not isinstance(value, Computed) or getattr(value, "sweep", None):
            continue
        if found := [e for e in walk(*value.expressions) if _is_coordinate(e, value)]:
            new[value] = _with_tables(value, found)
    return merge_equal_values(replaced(roots, new)) if new else list(roots)


def _with_tables(value: Computed, coordinates: Sequence[Expr]) -> Computed:
    tables = {e: stored_for(value, e) for e in coordinates}
    return value.rewritten(lambda e, _: tables.get(e))


def _is_coordinate(e: Expr, user: Computed) -> bool:
    if not (e.op is Op.CAST and e.dtype.is_integer and e.args[0].dtype.is_floating_point):
        return False
    size = point_count(e.free)
    return 1 < size <= min(_MOST_ENTRIES, user.work // _LEAST_REUSE) and not reads(e)
