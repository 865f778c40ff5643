"""Stages and copies with their axes in another order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import ZERO, Expr
from ....dsl.ir.lengths import capacities
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Stage, Value, stage_over


def stride_in(access: Expr, var: Expr) -> int:
    """How far a read moves in its tensor's memory with each step of `var`, apart from any division."""
    address = affine.flat_index(access.args, capacities(access.value.shape))
    return affine.magnitude(affine.parts_of(address)[0].get(var, 0))


def by_stride(access: Expr, variables: Sequence[Expr]) -> list[Expr]:
    """The variables in the order in which they lie in the memory of a read, outermost first."""
    return sorted(variables, key=lambda var: -stride_in(access, var))


def proper(variables: Sequence[Expr]) -> list[Expr]:
    """Without those that stand for a loop of one."""
    return [var for var in variables if var.op is Op.VAR]


def reordered(stage: Stage, axes: Sequence[Expr], reduce_axes: Sequence[Expr]) -> Stage:
    """The stage with its variables in this order, and no axes of length one."""
    old = (*axes, *reduce_axes)
    numbered = dict(zip(old, affine.variables(var.extent for var in old), strict=True))
    body, where, domain, zeroed = algebra.substitute_all(
        (*stage.expressions, stage.zeroed), numbered
    )
    names = dict(zip(stage.variables, stage.index_names, strict=False))
    return replace(
        stage,
        shape=tuple(var.extent for var in axes),
        extents=tuple(var.extent for var in reduce_axes),
        body=body,
        where=where,
        domain=domain,
        zeroed=zeroed,
        index_names=tuple(names.get(var, "") for var in old),
    )


def at_subscripts(element: Expr, value: Value, subscripts: Sequence[Expr]) -> Expr:
    """A read of `value`, given the read of other memory that has its element at its own axes."""
    pairs = list(zip(value.axes, subscripts, strict=True))
    # A read outside the value gave zero. An axis of length one is gone, and padding may hold anything.
    inside = algebra.all_of(affine.is_zero(e) for axis, e in pairs if axis is ZERO)
    if element.op is Op.READ and element.args == value.axes and element.value.size > value.size:
        inside = algebra.inside(subscripts, value.shape)
    return algebra.masked(inside, algebra.substitute(element, dict(pairs)))


class Copies:
    """Stores parts of stages in the order that their readers want. Readers share equal ones."""

    def __init__(self) -> None:
        self._made: dict[object, Value] = {}

    def of(self, e: Expr, axes: Sequence[Expr], reader: Stage) -> Expr:
        """A read that gives `e`, from memory that has these axes."""
        stage = stage_over(axes, e, origin=reader.origin, order=reader.order)
        return algebra.read(self._made.setdefault(stage.content, stage), axes)


def with_last(access: Expr, last: Expr, copies: Copies, reader: Stage) -> Expr:
    """The same read, from a copy of the whole tensor in which the subscript with this variable is last."""
    whole = access.value
    if last in access.args[-1].free:
        return access
    order = sorted(zip(whole.axes, access.args, strict=True), key=lambda pair: last in pair[1].free)
    copy = copies.of(whole.element, proper([axis for axis, _ in order]), reader)
    return at_subscripts(copy, whole, access.args)
