"""Gradients of what a loss does not use. They are zeros, but an optimizer treats them as PyTorch's None."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache, reduce
from operator import or_

from ..dsl.ir import algebra
from ..dsl.ir.expr import Expr, reads, walk
from ..dsl.ir.operations import Op
from ..dsl.ir.values import Bundle, Computed, Input, Scatter, Stage, Value, topological


def reached_from(outputs: Sequence[Value], stop: Collection[Value] = ()) -> set[Value]:
    """All that the outputs read with no `detach` on the way, even if the derivative is zero."""
    reached = set(outputs)
    for value in reversed(topological(outputs)):
        if value in reached and value not in stop:
            reached.update(_passed_to(value))
    return reached


def reached_by_each(outputs: Sequence[Value], sources: Sequence[Value]) -> list[int]:
    """For each output, which of the sources it reaches so, as the bits of a number."""
    bits = {source: 1 << k for k, source in enumerate(sources) if source.dtype.is_floating_point}
    passed_to = cache(_passed_to)
    for value in topological(outputs, stop=lambda value: not passed_to(value)):
        bits[value] = reduce(or_, map(bits.__getitem__, passed_to(value)), bits.get(value, 0))
    return [bits[output] for output in outputs]


def _passed_to(value: Value) -> Sequence[Value]:
    if not (value.dtype.is_floating_point or isinstance(value, Bundle)):
        return ()
    if not isinstance(value, Computed):
        return value.operands
    nodes = walk(value.body, stop=lambda e: e.op is Op.DETACH)
    base = [value.base] if isinstance(value, Scatter) else []
    return [*base, *(node.value for node in nodes if node.op is Op.READ)]


def _is_limit(e: Expr) -> bool:
    """Whether it is a number, and not another gradient."""
    return not e.free and all(isinstance(node.value, Input) for node in reads(e))


def still_unreached(values: Sequence[Value], unreached: Collection[Value]) -> list[int]:
    """The positions of the values that are such gradients, perhaps scaled, clipped or added up."""
    found = set(unreached)

    def follows(e: Expr) -> bool:
        match e.op:
            case Op.READ:
                return e.value in found
            case Op.MUL:
                return any(map(follows, e.args))
            case Op.DIV | Op.CAST | Op.NEG | Op.DETACH:
                return follows(e.args[0])
            case Op.ADD | Op.SUB:
                sides = [side for side in e.args if not algebra.is_const(side, 0)]
                return bool(sides) and all(map(follows, sides))
            case Op.SELECT | Op.MIN | Op.MAX:
                sides = [side for side in e.args[-2:] if not _is_limit(side)]
                return bool(sides) and all(map(follows, sides))
        return False

    for value in topological(values) if found else ():
        has_any = not found.isdisjoint(value.operands)
        if has_any and isinstance(value, Stage) and not value.reducer and follows(value.body):
            zeros = {e: algebra.const(0, e.dtype) for e in value.reads if e.value in found}
            body = algebra.replace(value.body, zeros)
            if body.op is not Op.CONST or not body.value:
                found.add(value)
    return [k for k, value in enumerate(values) if value in found]
