"""A rough cost for a kernel that has not been built, by which to rank candidates."""

from __future__ import annotations

from ...base.integers import rounded_up
from ...dsl.ir import algebra
from ...dsl.ir.expr import Expr, point_count
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.scan_kernel import ScanKernel
from ...graph.passes.layouts.storage import proper, stride_in

# In multiply-adds of a matrix product
_BYTE, _LAUNCH, _LOAD, _GATHER = 2, 100_000, 1.5, 16
_VECTOR = 16


def cost_of(kernel: Kernel) -> float:
    if isinstance(kernel, ScanKernel):
        return sum(sum(map(_step_cost, leaf.steps)) * repeats for leaf, repeats in kernel.leaves())
    traffic = sum(value.nbytes for value in kernel.arguments)
    return _LAUNCH + _BYTE * traffic + sum(map(_step_cost, kernel.steps))


def _step_cost(step: Step) -> float:
    leader = step.leader
    tails = sum(stage.work * algebra.cost(stage.body) for stage in step.stages[1:])
    arithmetic = max(algebra.cost(leader.body), 1)
    if roles := step.contraction:
        columns = point_count(roles.columns)
        return leader.work * arithmetic * rounded_up(columns, _VECTOR) / columns + tails

    def along(var: Expr) -> float:
        strides = (stride_in(access, var) for access in leader.reads if var in access.free)
        each = arithmetic + sum(_LOAD if stride == 1 else _GATHER for stride in strides)
        return each * rounded_up(var.capacity, _VECTOR) / var.capacity

    return leader.work * min(map(along, proper(leader.variables)), default=1) + tails
