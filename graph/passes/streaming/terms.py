"""Writes the body of a sum along a row as terms, whose factors either vary along the row or do not.

Those that do not can be applied after the sum, which then need not wait for them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....dsl.ir import algebra
from ....dsl.ir.algebra import apply
from ....dsl.ir.expr import TRUE, Expr, in_order, reads, walk
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Value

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


def _opened(e: Expr, is_late: Callable[[Expr], bool]) -> Expr:
    """Only a rounding that hides something late goes. A score keeps its own, as other readers see it."""
    return unrounded(e) if is_late(e) else e


def terms_of(
    e: Expr, column: Expr, is_late: Callable[[Expr], bool], scores: Value | None = None
) -> list[Term]:
    """Terms that add up to `e`. A sum is only taken apart if it needs something that comes late.

    Nor is that of `scores` from their maximum, if a mask may have made both huge for a whole row.
    """
    e = _opened(e, is_late)
    if column not in e.free:
        return [Term((e,))]

    def parts(position: int) -> list[Term]:
        return terms_of(e.args[position], column, is_late, scores)

    def may_be_huge(side: Expr) -> bool:
        others = [access for access in reads(side) if access.value is not scores]
        if is_late(side) or len(others) == len(reads(side)):
            return False
        is_filled = any(node.op is Op.SELECT for node in walk(side))
        return is_filled or any(not access.free <= {column} for access in others)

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
        case Op.ADD | Op.SUB if is_late(e) and not any(map(may_be_huge, e.args)):
            found = parts(0) + (parts(1) if e.op is Op.ADD else times(parts(1), minus))
        case Op.SELECT if algebra.is_const(e.args[2], 0) and is_late(e.args[1]):
            found = times(parts(1), Term(condition=e.args[0]))
        case Op.SELECT if algebra.is_const(e.args[1], 0) and is_late(e.args[2]):
            found = times(parts(2), Term(condition=algebra.negation(e.args[0])))
    return found if 0 < len(found) <= _MOST_TERMS else [Term(varying=(e,))]


def split_exponent(
    e: Expr, column: Expr, is_late: Callable[[Expr], bool]
) -> tuple[Expr, list[Expr]] | None:
    """Split `e` into a score that is not late, plus offsets that are constant along the row.

    They are in the order in which they were added: the first may cancel a huge score, and hide the rest.
    """
    if not is_late(e):
        return e, []
    e = unrounded(e)
    if e.op is Op.NEG:
        inner = split_exponent(e.args[0], column, is_late)
        return inner and (apply(Op.NEG, inner[0]), [apply(Op.NEG, x) for x in inner[1]])
    if e.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return None
    a, b = e.args
    is_swapped = column not in a.free
    a, b = (b, a) if is_swapped else (a, b)
    if column in b.free or not (inner := split_exponent(a, column, is_late)):
        return None
    score, offsets = inner
    if e.op is Op.ADD:
        return score, [*offsets, b]
    if e.op is Op.SUB and is_swapped:
        return apply(Op.NEG, score), [*(apply(Op.NEG, x) for x in offsets), b]
    if e.op is Op.SUB:
        return score, [*offsets, apply(Op.NEG, b)]
    # A scale above 1 could overflow a score that the difference from the maximum had made small.
    shrinks = b.op is Op.CONST and (abs(b.value) <= 1 if e.op is Op.MUL else abs(b.value) >= 1)
    if not shrinks or (e.op is Op.DIV and is_swapped):
        return None
    return apply(e.op, score, b), [apply(e.op, x, b) for x in offsets]
