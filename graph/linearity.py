"""Tells from their form whether some values are linear in others."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from ..dsl.ir.expr import Expr, walk
from ..dsl.ir.operations import Op, Reducer
from ..dsl.ir.values import Computed, Scan, Value
from .dependence import dependents, dependents_in_step

# For each operation, the sets of its arguments in which it is linear.
_LINEAR_IN: dict[Op, list[set[int]]] = {
    Op.ADD: [{0, 1}],
    Op.SUB: [{0, 1}],
    Op.NEG: [{0}],
    Op.CAST: [{0}],
    Op.MUL: [{0}, {1}],
    Op.DIV: [{0}],
    Op.SELECT: [{1, 2}],
}


def is_linear(roots: Sequence[Value], sources: Iterable[Value]) -> bool:
    """Whether the roots only add the sources up, scale them and move them about."""
    return _all_linear(dependents(roots, sources))


def _all_linear(moving: set[Value]) -> bool:
    for value in moving:
        if isinstance(value, Scan) and not _all_linear(dependents_in_step(value, moving)):
            return False
        if isinstance(value, Computed) and not (
            value.reducer in (Reducer.NONE, Reducer.SUM) and _has_linear_terms(value, moving)
        ):
            return False
    return True


def _has_linear_terms(value: Computed, moving: Container[Value]) -> bool:
    nodes: set[Expr] = set()
    for node in walk(*value.expressions):
        positions = {k for k, arg in enumerate(node.args) if arg in nodes}
        if positions or (node.op is Op.READ and node.value in moving):
            is_allowed = not positions or any(map(positions.issubset, _LINEAR_IN.get(node.op, ())))
            if not (is_allowed and node.dtype.is_floating_point):
                return False
            nodes.add(node)
    return True
