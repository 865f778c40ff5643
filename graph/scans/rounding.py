"""Keeps the gradients inside a step in float32, where its inputs are in a half type and its carries are not.

A sum that has been rounded is no longer the sum of its shares, so a backward scan that rounded them could
not be cut into tiles. They are rounded once, after the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...dsl.ir import algebra
from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Scope, Stage, Value, topological


def unrounded(gradients: Sequence[Value], step: Scope) -> list[Value]:
    """The step's gradients, each in its working type if it was only rounded from that."""
    new: dict[Value, Value] = {}
    wide: dict[Value, Value] = {}

    def widened(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        source = node.args[0] if node.op is Op.CAST else node
        if source.op is Op.READ and source.value in wide and node.dtype is source.dtype.working:
            return algebra.read(wide[source.value], args[0].args)
        return algebra.read(new.get(node.value, node.value), args) if node.op is Op.READ else None

    for value in topological(gradients, stop=lambda v: not v.is_inside(step)):
        if not value.is_inside(step):
            continue
        # A product takes its factors as they were, since half types make it faster.
        if not (isinstance(value, Stage) and value.may_recompute) or value.contraction:
            new[value] = value.with_operands(lambda operand: new.get(operand, operand))
            continue
        new[value] = stage = value.rewritten(widened)
        if not value.reducer and value.dtype.working is not value.dtype:
            body = value.body
            body = body.args[0] if body.op is Op.CAST else body
            body = algebra.rewrite(algebra.cast(body, value.dtype.working), widened)
            wide[value] = replace(stage, body=body, dtype=body.dtype)
    return [wide.get(gradient, new.get(gradient, gradient)) for gradient in gradients]
