"""Differentiates one expression: in reverse, down to its reads, or forward, up from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..ir.algebra import apply, both, cast, const, either, masked, negation, read, select
from ..ir.conditions import as_masked
from ..ir.expr import FALSE, Expr, walk
from ..ir.operations import Op
from ..ir.values import Value


class Adjoint(NamedTuple):
    """`value` where `guard` holds, and exactly zero elsewhere, even if `value` is NaN there."""

    guard: Expr
    value: Expr

    def __add__(self, other: Adjoint) -> Adjoint:  # type: ignore[override]
        if self == other:
            return Adjoint(self.guard, _mul(2, self.value))
        if self.guard is other.guard:
            return Adjoint(self.guard, apply(Op.ADD, self.value, other.value))
        total = apply(Op.ADD, masked(*self), masked(*other))
        return Adjoint(either(self.guard, other.guard), total)


def _mul(a: Expr | float, b: Expr | float) -> Expr:
    return apply(Op.MUL, a, b)


def _square(x: Expr) -> Expr:
    return _mul(x, x)


def _sign(x: Expr) -> Expr:
    one = const(1, x.dtype)
    return select(apply(Op.LT, 0, x), one, masked(apply(Op.LT, x, 0), apply(Op.NEG, one)))


def _winner(g: Expr, loses: Expr, a: Expr, b: Expr) -> Expr:
    """Ties share the gradient evenly."""
    return masked(negation(loses), select(apply(Op.EQ, a, b), _mul(g, 0.5), g))


def _power_base(g: Expr, _: Expr, a: Expr, b: Expr) -> Expr:
    slope = _mul(b, apply(Op.POW, a, apply(Op.SUB, b, 1)))
    return masked(negation(apply(Op.EQ, b, 0)), _mul(g, slope))


def _power_exponent(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    flat = both(apply(Op.EQ, a, 0), apply(Op.LE, 0, b))
    return masked(negation(flat), _mul(g, _mul(y, apply(Op.LOG, a))))


def _angle(g: Expr, side: Expr, other: Expr) -> Expr:
    """The origin, which has no angle, gets zero."""
    radius_squared = apply(Op.ADD, _square(side), _square(other))
    slope = apply(Op.DIV, side, radius_squared)
    return masked(negation(apply(Op.EQ, radius_squared, 0)), _mul(g, slope))


# For each argument: (the result's adjoint, the result, *arguments) -> that argument's adjoint.
# Primitives that are not listed are flat.
_RULES: dict[Op, tuple[Callable[..., Expr], ...]] = {
    Op.ADD: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    Op.SUB: (lambda g, y, a, b: g, lambda g, y, a, b: apply(Op.NEG, g)),
    Op.MUL: (lambda g, y, a, b: _mul(g, b), lambda g, y, a, b: _mul(g, a)),
    Op.DIV: (
        lambda g, y, a, b: apply(Op.DIV, g, b),
        lambda g, y, a, b: apply(Op.NEG, _mul(apply(Op.DIV, g, b), y)),
    ),
    Op.MOD: (
        lambda g, y, a, b: g,
        lambda g, y, a, b: apply(Op.NEG, _mul(g, apply(Op.FLOORDIV, a, b))),
    ),
    Op.MAX: (
        lambda g, y, a, b: _winner(g, apply(Op.LT, a, b), a, b),
        lambda g, y, a, b: _winner(g, apply(Op.LT, b, a), a, b),
    ),
    Op.MIN: (
        lambda g, y, a, b: _winner(g, apply(Op.LT, b, a), a, b),
        lambda g, y, a, b: _winner(g, apply(Op.LT, a, b), a, b),
    ),
    Op.POW: (_power_base, _power_exponent),
    Op.ATAN2: (
        lambda g, y, a, b: _angle(g, b, a),
        lambda g, y, a, b: apply(Op.NEG, _angle(g, a, b)),
    ),
    Op.NEG: (lambda g, y, x: apply(Op.NEG, g),),
    Op.ABS: (lambda g, y, x: _mul(g, _sign(x)),),
    Op.EXP: (lambda g, y, x: _mul(g, y),),
    Op.EXPM1: (lambda g, y, x: _mul(g, apply(Op.ADD, y, 1)),),
    Op.LOG: (lambda g, y, x: apply(Op.DIV, g, x),),
    Op.LOG1P: (lambda g, y, x: apply(Op.DIV, g, apply(Op.ADD, x, 1)),),
    Op.SQRT: (lambda g, y, x: apply(Op.DIV, g, _mul(y, 2)),),
    Op.RSQRT: (lambda g, y, x: _mul(g, _mul(_mul(_square(y), y), -0.5)),),
    Op.TANH: (lambda g, y, x: _mul(g, apply(Op.SUB, 1, _square(y))),),
    Op.SIGMOID: (lambda g, y, x: _mul(g, _mul(y, apply(Op.SUB, 1, y))),),
    Op.ERF: (
        lambda g, y, x: _mul(g, _mul(apply(Op.EXP, apply(Op.NEG, _square(x))), 2 / math.pi**0.5)),
    ),
    Op.SIN: (lambda g, y, x: _mul(g, apply(Op.COS, x)),),
    Op.COS: (lambda g, y, x: apply(Op.NEG, _mul(g, apply(Op.SIN, x))),),
    Op.CAST: (lambda g, y, x: cast(g, x.dtype.working),),
}


def _passes_gradient(node: Expr) -> bool:
    return node.dtype.is_floating_point and (node.op in _RULES or node.op is Op.SELECT)


def differentiable_reads(e: Expr) -> list[Expr]:
    """The reads on which `e` depends smoothly."""
    nodes = walk(e, stop=lambda node: not _passes_gradient(node))
    return [node for node in nodes if node.op is Op.READ and node.dtype.is_floating_point]


def adjoints_of_reads(
    e: Expr, seed: Adjoint, wanted: Callable[[Value], bool], stored: Expr | None = None
) -> dict[Expr, Adjoint]:
    """The adjoint of each read of a wanted tensor. `stored` is a read that gives `e` itself."""
    active: dict[Expr, None] = {}
    for node in walk(e, stop=lambda node: not _passes_gradient(node)):
        if node.op is Op.READ:
            if node.dtype.is_floating_point and wanted(node.value):
                active[node] = None
        elif _passes_gradient(node) and any(arg in active for arg in node.args):
            active[node] = None

    results = _stored_nodes(e, stored)
    adjoints = {e: seed} if e in active else {}
    for node in reversed(active):
        if node.op is Op.READ or node not in adjoints:
            continue
        adjoint = adjoints.pop(node)
        for position, arg in enumerate(node.args):
            if arg not in active:
                continue
            share = _times_partial(adjoint, node, position, results)
            if share.guard is not FALSE:
                adjoints[arg] = adjoints[arg] + share if arg in adjoints else share
    return adjoints


def tangent_of(
    e: Expr, of_reads: Mapping[Expr, Adjoint], stored: Expr | None = None
) -> Adjoint | None:
    """How `e` moves when some of its reads do, if at all. `stored` is a read that gives `e` itself."""
    tangents, results = dict(of_reads), _stored_nodes(e, stored)
    for node in filter(_passes_gradient, walk(e, stop=lambda node: not _passes_gradient(node))):
        shares = [
            _with_mask_as_guard(_times_partial(tangents[arg], node, position, results))
            for position, arg in enumerate(node.args)
            if arg in tangents
        ]
        if not shares:
            continue
        first, last = shares[0], shares[-1]
        if len(shares) == 1:
            guard, value = first
        elif node.op is Op.SELECT:
            guard = either(first.guard, last.guard)
            value = select(node.args[0], first.value, last.value)
        else:
            guard, value = first + last
        if guard is not FALSE:
            tangents[node] = Adjoint(guard, cast(value, node.dtype.working))
    return tangents.get(e)


def _times_partial(
    factor: Adjoint, node: Expr, position: int, results: Mapping[Expr, Expr]
) -> Adjoint:
    """Multiply by the node's derivative for one of its arguments, which is the same in both modes."""
    if node.op is Op.SELECT:
        taken = node.args[0] if position == 1 else negation(node.args[0])
        return Adjoint(both(factor.guard, taken), factor.value)
    rule = _RULES[node.op][position]
    return Adjoint(factor.guard, rule(factor.value, results.get(node, node), *node.args))


def _with_mask_as_guard(share: Adjoint) -> Adjoint:
    """Going forward, the infinite slope comes after the mask, as in `sqrt(max(x, 0))`."""
    choice = as_masked(share.value)
    if choice and choice[2].value == 0:
        return Adjoint(both(share.guard, choice[0]), choice[1])
    return share


def _stored_nodes(e: Expr, stored: Expr | None) -> dict[Expr, Expr]:
    """The nodes that need not be computed again, as the read `stored` gives them."""
    if not stored:
        return {}
    return dict.fromkeys(_used_only_as_branch(e) if e.op is Op.SELECT else [e], stored)


def _used_only_as_branch(choice: Expr) -> list[Expr]:
    """The branches that equal the choice wherever a gradient reaches them."""
    _, a, b = choice.args
    return [branch for branch, other in ((a, b), (b, a)) if branch not in walk(other)]


def element_at(value: Value, indices: tuple[Expr, ...]) -> Expr:
    """A read, in the type that arithmetic runs in."""
    return cast(read(value, indices), value.dtype.working)
