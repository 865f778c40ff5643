"""Writes the body of a sum along a row as terms, whose factors either vary along the row or do not.

Those that do not can be applied after the sum, which then need not wait for them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....dsl.ir import algebra
from ....dsl.ir.algebra import apply
from ....dsl.ir.expr import TRUE, Expr, in_order
from ....dsl.ir.operations import Op

_MOST_TERMS = 8


@dataclass(frozen=True)
class Term:
    """The product of all its factors where `condition` holds, and zero elsewhere."""

    constant: tuple[Expr, ...] = ()  # along the row
    varying: tuple[Expr, ...] = ()
    condition: Expr = TRUE

    def __mul__(self, other: Term) -> Term:
        varying = tuple(in_order(self.varying + other.varying))
        condition = algebra.both(self.condition, other.condition)
        return Term(self.constant + other.constant, varying, condition)


def unrounded(e: Expr) -> Expr:
    """`e` without a trip through a half type, which only rounds it."""
    while e.op is Op.CAST and e.args[0].op is Op.CAST and e.args[0].dtype.working is e.dtype:
        if (source := e.args[0].args[0]).dtype is not e.dtype:
            break
        e = source
    return e


def terms_of(e: Expr, column: Expr, is_late: Callable[[Expr], bool]) -> list[Term]:
    """Terms that add up to `e`. A sum is only taken apart if it needs something that comes late."""
    e = unrounded(e)
    if column not in e.free:
        return [Term((e,))]

    def parts(position: int) -> list[Term]:
        return terms_of(e.args[position], column, is_late)

    def times(terms: list[Term], factor: Term) -> list[Term]:
        return [term * factor for term in terms]

    minus, found = Term((algebra.const(-1, e.dtype),)), []
    match e.op:
        case Op.NEG:
            found = times(parts(0), minus)
        case Op.MUL:
            # Two sums are not multiplied out: a variance, for one, would then lose its precision.
            short, long = sorted((parts(0), parts(1)), key=len)
            found = times(long, short[0]) if len(short) == 1 else []
        case Op.DIV if column not in e.args[1].free:
            found = times(parts(0), Term((apply(Op.DIV, 1, e.args[1]),)))
        case Op.ADD | Op.SUB if is_late(e):
            found = parts(0) + (parts(1) if e.op is Op.ADD else times(parts(1), minus))
        case Op.SELECT if algebra.is_const(e.args[2], 0) and is_late(e.args[1]):
            found = times(parts(1), Term(condition=e.args[0]))
        case Op.SELECT if algebra.is_const(e.args[1], 0) and is_late(e.args[2]):
            found = times(parts(2), Term(condition=algebra.negation(e.args[0])))
    return found if 0 < len(found) <= _MOST_TERMS else [Term(varying=(e,))]


def split_exponent(
    e: Expr, column: Expr, is_late: Callable[[Expr], bool]
) -> tuple[Expr, Expr] | None:
    """Split `e` into a score that is not late, plus an offset that is constant along the row."""
    e = unrounded(e)
    if e.op is Op.NEG:
        inner = split_exponent(e.args[0], column, is_late)
        return inner and (apply(Op.NEG, inner[0]), apply(Op.NEG, inner[1]))
    if e.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return None
    a, b = e.args
    if e.op in (Op.MUL, Op.DIV):
        if e.op is Op.MUL and column in b.free:
            a, b = b, a
        if column in b.free or is_late(b) or not (inner := split_exponent(a, column, is_late)):
            return None
        return apply(e.op, inner[0], b), apply(e.op, inner[1], b)

    def side(part: Expr) -> tuple[Expr | None, Expr | None] | None:
        if not is_late(part):
            return part, None
        return split_exponent(part, column, is_late) if column in part.free else (None, part)

    def joined(x: Expr | None, y: Expr | None) -> Expr | None:
        if x and y:
            return apply(e.op, x, y)
        return apply(Op.NEG, y) if y and e.op is Op.SUB else x or y

    if not ((left := side(a)) and (right := side(b))):
        return None
    score, offset = map(joined, left, right)
    return (score, offset) if score and offset else None
