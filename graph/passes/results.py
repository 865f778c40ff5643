"""Fits the results of a graph to the memory that the caller provides for them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...dsl.ir.affine import flat_index, without_mod
from ...dsl.ir.lengths import capacities
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Input, Scan, Scatter, Stage, Value, mapped, topological
from ..network import rebuilt
from ..planning.plan import Plan


def drop_final_reshapes(plan: Plan) -> Plan:
    """A result, or a scan's input, is only bytes to the plan, so a reshape of it needs no kernel."""

    def visit(_: Value, value: Value) -> Value:
        return value.with_operands(_unreshaped) if isinstance(value, Scan) else value

    if plan.limits.is_in_kernel:  # there, the axes say how it is cut into tiles
        return plan
    roots = list(map(_unreshaped, rebuilt(plan.computation.roots, visit)))
    return replace(plan, computation=plan.computation.with_roots(roots))


def _unreshaped(root: Value) -> Value:
    if isinstance(root, Stage) and not root.reducer and root.body.op is Op.READ:
        source: Value = root.body.value
        position = without_mod(flat_index(root.body.args, capacities(source.shape)))
        is_whole = source.size == root.size and math.prod(source.shape) == math.prod(root.shape)
        if is_whole and position is flat_index(root.axes, capacities(root.shape)):
            return source
    return root


def copy_shared_values(roots: Sequence[Value]) -> list[Value]:
    """Add a copy wherever a value needs memory that is its own: a result, or a scatter's base."""
    uses = Counter(roots)
    uses.update(operand for value in topological(roots) for operand in value.operands)

    def copy(value: Value, order: int) -> Value:
        return replace(mapped(value, value.element), order=order)

    def own_base(original: Value, value: Value) -> Value:
        if not (isinstance(original, Scatter) and isinstance(value, Scatter)):
            return value
        is_read = any(access.value is value.base for access in value.reads)
        if uses[original.base] == 1 and not is_read and not isinstance(value.base, Input):
            return value
        return replace(value, base=copy(value.base, value.order))

    results: dict[Value, None] = {}
    for root in rebuilt(roots, own_base):
        results[copy(root, root.order) if root in results or isinstance(root, Input) else root] = (
            None
        )
    return list(results)
