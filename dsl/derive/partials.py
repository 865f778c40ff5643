"""Reverse-mode differentiation of one expression, down to its reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..ir.algebra import apply, both, cast, const, either, masked, negation, read, select
from ..ir.expr import FALSE, Expr, walk
from ..ir.values import Value


class Adjoint(NamedTuple):
    """`value` where `guard` holds, and exactly zero elsewhere, even if `value` is NaN there."""

    guard: Expr
    value: Expr

    def __add__(self, other: Adjoint) -> Adjoint:  # type: ignore[override]
        if self == other:
            return Adjoint(self.guard, _mul(2, self.value))
        if self.guard is other.guard:
            return Adjoint(self.guard, apply("add", self.value, other.value))
        total = apply("add", masked(*self), masked(*other))
        return Adjoint(either(self.guard, other.guard), total)


def _mul(a: Expr | float, b: Expr | float) -> Expr:
    return apply("mul", a, b)


def _square(x: Expr) -> Expr:
    return _mul(x, x)


def _sign(x: Expr) -> Expr:
    one = const(1, x.dtype)
    return select(apply("lt", 0, x), one, masked(apply("lt", x, 0), apply("neg", one)))


def _winner(g: Expr, loses: Expr, a: Expr, b: Expr) -> Expr:
    """Ties share the gradient evenly."""
    return masked(negation(loses), select(apply("eq", a, b), _mul(g, 0.5), g))


def _power_base(g: Expr, _: Expr, a: Expr, b: Expr) -> Expr:
    slope = _mul(b, apply("pow", a, apply("sub", b, 1)))
    return masked(negation(apply("eq", b, 0)), _mul(g, slope))


def _power_exponent(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    flat = both(apply("eq", a, 0), apply("le", 0, b))
    return masked(negation(flat), _mul(g, _mul(y, apply("log", a))))


def _angle(g: Expr, side: Expr, other: Expr) -> Expr:
    """The origin, which has no angle, gets zero."""
    radius_squared = apply("add", _square(side), _square(other))
    slope = apply("div", side, radius_squared)
    return masked(negation(apply("eq", radius_squared, 0)), _mul(g, slope))


# For each argument: (the result's adjoint, the result, *arguments) -> that argument's adjoint.
# Primitives that are not listed are flat.
_RULES: dict[str, tuple[Callable[..., Expr], ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: apply("neg", g)),
    "mul": (lambda g, y, a, b: _mul(g, b), lambda g, y, a, b: _mul(g, a)),
    "div": (
        lambda g, y, a, b: apply("div", g, b),
        lambda g, y, a, b: apply("neg", _mul(apply("div", g, b), y)),
    ),
    "mod": (
        lambda g, y, a, b: g,
        lambda g, y, a, b: apply("neg", _mul(g, apply("floordiv", a, b))),
    ),
    "max": (
        lambda g, y, a, b: _winner(g, apply("lt", a, b), a, b),
        lambda g, y, a, b: _winner(g, apply("lt", b, a), a, b),
    ),
    "min": (
        lambda g, y, a, b: _winner(g, apply("lt", b, a), a, b),
        lambda g, y, a, b: _winner(g, apply("lt", a, b), a, b),
    ),
    "pow": (_power_base, _power_exponent),
    "atan2": (
        lambda g, y, a, b: _angle(g, b, a),
        lambda g, y, a, b: apply("neg", _angle(g, a, b)),
    ),
    "neg": (lambda g, y, x: apply("neg", g),),
    "abs": (lambda g, y, x: _mul(g, _sign(x)),),
    "exp": (lambda g, y, x: _mul(g, y),),
    "expm1": (lambda g, y, x: _mul(g, apply("add", y, 1)),),
    "log": (lambda g, y, x: apply("div", g, x),),
    "log1p": (lambda g, y, x: apply("div", g, apply("add", x, 1)),),
    "sqrt": (lambda g, y, x: apply("div", g, _mul(y, 2)),),
    "rsqrt": (lambda g, y, x: _mul(g, _mul(_mul(_square(y), y), -0.5)),),
    "tanh": (lambda g, y, x: _mul(g, apply("sub", 1, _square(y))),),
    "sigmoid": (lambda g, y, x: _mul(g, _mul(y, apply("sub", 1, y))),),
    "erf": (
        lambda g, y, x: _mul(g, _mul(apply("exp", apply("neg", _square(x))), 2 / math.pi**0.5)),
    ),
    "sin": (lambda g, y, x: _mul(g, apply("cos", x)),),
    "cos": (lambda g, y, x: apply("neg", _mul(g, apply("sin", x))),),
    "cast": (lambda g, y, x: cast(g, x.dtype.working),),
}


def _passes_gradient(node: Expr) -> bool:
    return node.dtype.is_floating_point and (node.op in _RULES or node.op == "select")


def differentiable_reads(e: Expr) -> list[Expr]:
    """The reads on which `e` depends smoothly."""
    nodes = walk(e, stop=lambda node: not _passes_gradient(node))
    return [node for node in nodes if node.op == "read" and node.dtype.is_floating_point]


def adjoints_of_reads(
    e: Expr, seed: Adjoint, wanted: Callable[[Value], bool], stored: Expr | None = None
) -> dict[Expr, Adjoint]:
    """The adjoint of each read of a wanted tensor. `stored` is a read that gives `e` itself."""
    active: dict[Expr, None] = {}
    for node in walk(e, stop=lambda node: not _passes_gradient(node)):
        if node.op == "read":
            if node.dtype.is_floating_point and wanted(node.value):
                active[node] = None
        elif _passes_gradient(node) and any(arg in active for arg in node.args):
            active[node] = None

    results = {e: stored} if stored else {}
    if stored and e.op == "select":
        results = dict.fromkeys(_used_only_as_branch(e), stored)
    adjoints = {e: seed} if e in active else {}
    for node in reversed(active):
        if node.op == "read" or node not in adjoints:
            continue
        guard, g = adjoints.pop(node)
        for position, arg in enumerate(node.args):
            if arg not in active:
                continue
            if node.op == "select":
                taken = node.args[0] if position == 1 else negation(node.args[0])
                share = Adjoint(both(guard, taken), g)
            else:
                rule = _RULES[node.op][position]
                share = Adjoint(guard, rule(g, results.get(node, node), *node.args))
            if share.guard is not FALSE:
                adjoints[arg] = adjoints[arg] + share if arg in adjoints else share
    return adjoints


def _used_only_as_branch(choice: Expr) -> list[Expr]:
    """The branches that equal the choice wherever a gradient reaches them."""
    _, a, b = choice.args
    return [branch for branch, other in ((a, b), (b, a)) if branch not in walk(other)]


def element_at(value: Value, indices: tuple[Expr, ...]) -> Expr:
    """A read, in the type that arithmetic runs in."""
    return cast(read(value, indices), value.dtype.working)
