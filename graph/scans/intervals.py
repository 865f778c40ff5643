"""Bounds what a float can be, whatever the inputs are: a gate that `sigmoid` made is at most 1."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from ...dsl.ir.primitives import MEANING
from ...dsl.ir.values import Stage

Interval = tuple[float, float]

_ANY = -math.inf, math.inf
_RISING = (
    Op.EXP,
    Op.LOG1P,
    Op.SQRT,
    Op.TANH,
    Op.SIGMOID,
    Op.ADD,
    Op.MAX,
    Op.MIN,
)  # in each argument
_MOST_DEPTH = 48


def largest_magnitude(root: Expr) -> float:
    """A bound on its absolute value, NaN apart, which rounding may pass by a little."""

    @cache
    def interval(e: Expr, depth: int, fact: tuple[Expr, Interval] | None = None) -> Interval:
        if fact and e is fact[0]:
            return fact[1]
        if e.op is Op.CONST:
            return float(e.value), float(e.value)
        if depth > _MOST_DEPTH or not e.dtype.is_floating_point:
            return _ANY if e.dtype.is_floating_point else (e.lo, e.hi)
        if e.op is Op.READ:
            if not isinstance(e.value, Stage) or e.value.reducer:
                return _ANY
            low, high = interval(e.value.body, depth + 1)
            return min(low, 0), max(high, 0)  # A read outside it gives zero.
        facts = _facts_of_branches(e) or [fact] * len(e.args)
        args = [interval(arg, depth + 1, fact) for arg, fact in zip(e.args, facts, strict=True)]
        low, high = _applied(e, args)
        return -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high

    with np.errstate(all="ignore"):
        return max(map(abs, interval(root, 0)))


def _facts_of_branches(e: Expr) -> list[tuple[Expr, Interval] | None] | None:
    """For a choice by `x < number` or its mirror: what each of its arguments may assume of `x`."""
    if e.op is not Op.SELECT or e.args[0].op is not Op.LT:
        return None
    a, b = e.args[0].args
    if b.op is Op.CONST:
        return [None, (a, (-math.inf, b.value)), (a, (b.value, math.inf))]
    if a.op is Op.CONST:
        return [None, (b, (a.value, math.inf)), (b, (-math.inf, a.value))]
    return None


def _applied(e: Expr, args: list[Interval]) -> Interval:
    (low, high), last = args[0], args[-1]
    match e.op:
        case Op.CAST | Op.DETACH:
            return low, high
        case Op.NEG:
            return -high, -low
        case Op.ABS:
            return 0, max(-low, high)
        case Op.SUB:
            return low - last[1], high - last[0]
        case Op.MUL:
            corners = [a * b if a and b else 0 for a in args[0] for b in last]
            return min(corners), max(corners)
        case Op.DIV if last[0] > 0:
            return min(low / last[0], low / last[1], 0), max(high / last[0], high / last[1], 0)
        case Op.SELECT:
            return min(args[1][0], last[0]), max(args[1][1], last[1])
        case op if op in _RISING:
            lows, highs = (map(np.float64, ends) for ends in zip(*args, strict=True))
            return float(MEANING[op](*lows)), float(MEANING[op](*highs))
    return _ANY
