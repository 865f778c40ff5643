"""Stores the costly factors that use an index as a number, such as `sin(k * x[b, i])` or `cos(k * n)`.

A product is recognised by what it reads. No read shows that such a factor varies with `k`, so it would be
computed anew for every term.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....dsl.ir import algebra
from ....dsl.ir.expr import Expr, in_order, point_count, reads
from ....dsl.ir.values import Computed, Stage, Value, stage_over, topological
from ...network import replaced
from ..simplify import merge_equal_values
from .network import factors_of, is_plain_read, variables_in

_LEAST_COST = 8  # instructions
_LEAST_REUSE = 8
# A table may be this many times the size of the largest tensor around it, or else small.
_MOST_GROWTH, _SMALL = 16, 1 << 20


def with_tables(roots: Sequence[Value]) -> list[Value]:
    new: dict[Value, Value] = {}
    for stage in topological(roots):
        if isinstance(stage, Stage) and stage.reducer and not stage.sweep:
            factors = factors_of(stage.body, opens=False)
            if tables := {e: stored_for(stage, e) for e in factors if _is_worth_a_table(e, stage)}:
                new[stage] = replace(stage, body=algebra.replace(stage.body, tables))
    return merge_equal_values(replaced(roots, new)) if new else list(roots)


def _is_worth_a_table(factor: Expr, stage: Stage) -> bool:
    size, accesses = point_count(factor.free), reads(factor)
    if size * _LEAST_REUSE > stage.work or factor.free <= variables_in(accesses):
        return False
    largest = max(value.size for value in (stage, *stage.operands))
    return (
        size <= max(_MOST_GROWTH * largest, _SMALL)
        and algebra.cost(factor) >= _LEAST_COST
        and all(map(is_plain_read, accesses))  # or else it may rely on the stage's guard
    )


def stored_for(user: Computed, e: Expr) -> Expr:
    """A read of a new stage, which holds that part of its user for each value of its variables."""
    axes = in_order(e.free)
    table = stage_over(axes, e, origin=user.origin, order=user.order, scope=user.scope)
    return algebra.read(table, axes)
