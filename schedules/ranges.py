"""Turns conditions into loop bounds, and ranges into tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ..base.integers import ceil_div
from ..dsl.ir import affine, algebra
from ..dsl.ir.conditions import bound_on, granule, is_affine, is_blockwise
from ..dsl.ir.expr import FALSE, TRUE, ZERO, Expr, in_order, walk
from ..dsl.ir.operations import Op
from .loops import Block, Builder, lane_of, loop, when

SPARE_ROOM = 4  # a capacity is mostly up to so many times its length
_MOST_FLAGS = 16  # that are worth testing to rule out a few loops


@dataclass(frozen=True)
class Span:
    """The values from `start` up to `stop`; there are never more than `most`."""

    start: Expr
    stop: Expr
    most: int

    @classmethod
    def of(cls, var: Expr) -> Span:
        return cls(ZERO, affine.integer(var.extent), var.extent)

    def __and__(self, other: Span) -> Span:
        start, stop = affine.larger(self.start, other.start), affine.smaller(self.stop, other.stop)
        return Span(start, stop, min(self.most, other.most))

    def rounded_to(self, size: int) -> Span:
        """The whole tiles of that size which it meets."""
        first, stop = affine.floordiv(self.start, size), affine.ceildiv(self.stop, size)
        return Span(affine.times(first, size), affine.times(stop, size), self.most + 2 * size)


def _inequalities(condition: Expr) -> Iterator[Expr]:
    """Expressions that are not negative where an affine condition holds."""
    yield condition.args[0]
    if condition.op is Op.ZERO:
        yield affine.times(condition.args[0], -1)


def relaxed(
    condition: Expr,
    inner: Collection[Expr],
    keep: Expr | None = None,
    most_flags: int = _MOST_FLAGS,
) -> Expr:
    """A condition without `inner` or lanes that holds if, for any values of theirs, this one does.

    `keep` survives only where it appears as a term of its own. A blockwise mask is tested in each
    block that `inner` runs over, if those are at most `most_flags`.
    """
    results = []
    for term in algebra.conjuncts(condition):
        if is_affine(term):
            results += [
                affine.nonnegative(_extreme(e, inner, keep, max)) for e in _inequalities(term)
            ]
        elif not _is_hidden(term, inner, keep):
            results.append(term)
        elif keep not in term.free and lane_of(term) is None:
            results.append(_in_some_block(term, inner, most_flags))
    return algebra.all_of(results)


def _in_some_block(term: Expr, inner: Collection[Expr], most: int) -> Expr:
    """Whether the term holds in any block of the inner variables, or true if they have too many."""
    if not is_blockwise(term, inner):
        return TRUE
    used = in_order(term.free.intersection(inner))
    starts = [range(0, var.extent, granule(term, var)) for var in used]
    if math.prod(map(len, starts)) > most:
        return TRUE
    corners = (
        dict(zip(used, map(affine.integer, at), strict=True)) for at in itertools.product(*starts)
    )
    return reduce(algebra.either, (algebra.substitute(term, corner) for corner in corners))


def split_blockwise(condition: Expr, variables: Collection[Expr]) -> tuple[Expr, Expr]:
    """The conjuncts that `live_blocks` can test once for a block of the variables, and the others."""
    terms = algebra.conjuncts(condition)
    flags = [term for term in terms if is_blockwise(term, variables)]
    return algebra.all_of(flags), algebra.all_of(term for term in terms if term not in flags)


def live_blocks(
    builder: Builder,
    var: Expr,
    span: Span,
    flags: Expr,
    body: Callable[[Span], Block],
    inner: Collection[Expr] = (),
) -> Block:
    """`body` for the span's share of each block of `var` in which the flags may hold."""
    if not (size := granule(flags, var)):
        return when(relaxed(flags, inner), body(span))
    block = builder.var(ceil_div(var.extent, size))
    start = affine.times(block, size)
    live = when(
        relaxed(algebra.substitute(flags, {var: start}), inner),
        body(span & Span(start, affine.plus(start, size), size)),
    )
    return loop(block, live, affine.floordiv(span.start, size), affine.ceildiv(span.stop, size))


def strengthened(condition: Expr, inner: Collection[Expr]) -> Expr:
    """An affine condition without `inner` that holds only if this one does for all of their values."""
    if condition is FALSE:
        return FALSE
    inequalities = (e for term in algebra.conjuncts(condition) for e in _inequalities(term))
    return algebra.all_of(affine.nonnegative(_extreme(e, inner, None, min)) for e in inequalities)


def _is_hidden(e: Expr, inner: Collection[Expr], keep: Expr | None) -> bool:
    if e is keep:
        return False
    return keep in e.free or not e.free.isdisjoint(inner) or lane_of(e) is not None


def _extreme(
    e: Expr, inner: Collection[Expr], keep: Expr | None, pick: Callable[[int, int], int]
) -> Expr:
    terms, constant = affine.split(e)
    for term in [term for term in terms if _is_hidden(term, inner, keep)]:
        c = terms.pop(term)
        constant += pick(c * term.lo, c * term.hi)
    return affine.linear(terms, constant)


def span_of(var: Expr, condition: Expr, inner: Collection[Expr] = ()) -> Span:
    """A range of `var` outside which the condition fails, whatever the inner variables are."""
    start, stop = ZERO, affine.integer(var.extent)
    outer = TRUE
    for term in algebra.conjuncts(relaxed(condition, inner, keep=var)):
        bound = bound_on(var, term) if var in term.free else None
        if bound is None:
            outer = outer if var in term.free else algebra.both(outer, term)
        elif bound[0] > 0:
            start = affine.larger(start, affine.ceildiv(affine.times(bound[1], -1), bound[0]))
        else:
            stop = affine.smaller(stop, affine.plus(affine.floordiv(bound[1], -bound[0]), 1))
    return Span(start, algebra.select(outer, stop, ZERO), var.extent)


def is_limit(term: Expr, var: Expr) -> bool:
    """Whether it stops `var` at a number that holds for a whole call, such as a length."""
    bound = bound_on(var, term)
    sources = [node for node in walk(term) if node.op in (Op.READ, Op.LOAD)]
    return bool(bound and bound[0] == -1 and sources) and not any(node.free for node in sources)


def split_limits(condition: Expr, var: Expr, others: Collection[Expr]) -> tuple[Span, Expr]:
    """The values of `var` that limits leave, whatever the `others` are; and the rest of the condition."""
    terms = set(algebra.conjuncts(condition))
    limits = {term for term in terms if is_limit(term, var) and term.free.isdisjoint(others)}
    return span_of(var, algebra.all_of(limits)), algebra.all_of(terms - limits)


def nested(
    variables: Sequence[Expr], condition: Expr, body: Block, inner: Collection[Expr] = ()
) -> Block:
    """Loops around `body`, outermost first, that skip what the condition rules out."""
    for depth in reversed(range(len(variables))):
        span = span_of(variables[depth], condition, {*variables[depth + 1 :], *inner})
        body = loop(variables[depth], body, span.start, span.stop)
    return body


def tiles(
    builder: Builder, extent: int, size: int, span: Span, body: Callable[[Expr, int], Block]
) -> Block:
    """`body(start, width)` for each tile that meets the span. Only the last tile can be narrower."""
    whole, rest = divmod(extent, size)
    result: Block = []
    if whole:
        tile = builder.var(whole)
        first, stop = affine.floordiv(span.start, size), affine.ceildiv(span.stop, size)
        result += loop(tile, body(affine.times(tile, size), size), first, stop)
    if rest:
        start = affine.integer(whole * size)
        meets = algebra.both(
            affine.less(start, span.stop), affine.less(span.start, affine.integer(extent))
        )
        result += when(meets, body(start, rest))
    return result


def blocks(
    builder: Builder,
    span: Span,
    size: int,
    body: Callable[[Span], Block],
    even_if_empty: bool = False,
) -> Block:
    """`body` for each stretch of at most `size` values of the span."""
    if span.most <= size:
        return body(span)
    block = builder.var(ceil_div(span.most, size))
    start = affine.combine((1, span.start), (size, block))
    stretch = Span(start, affine.smaller(affine.plus(start, size), span.stop), size)
    count = affine.ceildiv(affine.minus(span.stop, span.start), size)
    return loop(
        block,
        body(stretch),
        stop=affine.larger(count, affine.integer(1)) if even_if_empty else count,
    )
