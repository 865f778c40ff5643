"""Chooses how each stage lies in memory. A program's inputs and results keep their layouts."""

from __future__ import annotations

from dataclasses import replace

from ....dsl.ir import algebra
from ....dsl.ir.expr import Expr
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Computed, Scatter, Stage, Value, mapped, topological
from ...planning.plan import Plan
from .channels import Channels
from .matrices import Matrices
from .storage import at_subscripts


def choose_layouts(plan: Plan) -> Plan:
    if plan.limits.is_in_kernel:
        return plan
    roots = plan.computation.roots
    order = topological(roots)
    layouts = Matrices(order) if plan.limits.has_tensor_cores else Channels(order, plan.regions)
    # Whatever is not read through subscripts must be as it was given.
    fixed = {*roots, *(v.base for v in order if isinstance(v, Scatter))}
    fixed.update(v for value in order if not isinstance(value, Computed) for v in value.operands)
    elements: dict[Value, Expr] = {}  # each old value at its own axes, as a read of a new one
    new: dict[Value, Value] = {}  # in the old layout

    def redirected(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.READ:
            return None
        if node.value not in elements:
            return algebra.read(new[node.value], args)
        return at_subscripts(elements[node.value], node.value, args)

    for old in order:
        if isinstance(old, Computed) and not elements.keys().isdisjoint(old.operands):
            value: Value = old.rewritten(redirected)
            if isinstance(value, Scatter):
                value = replace(value, base=new[value.base])
        else:
            value = old.with_operands(new.__getitem__)
        new[old] = value
        if not isinstance(value, Stage) or value.sweep or not value.work:
            continue
        if element := layouts.element(old, value, is_fixed=old in fixed):
            elements[old] = element
            new[old] = replace(mapped(old, element), order=old.order)
    return replace(plan, computation=plan.computation.with_roots([new[root] for root in roots]))
