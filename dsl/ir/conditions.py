"""Reasoning about conditions: which hold where, what they imply, and which can be dropped."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache

from . import affine
from .algebra import all_of, both, conjuncts, either, negation, rewrite, select
from .expr import FALSE, TRUE, Expr, in_order, reads, walk
from .lengths import Quotient, terms_of
from .operations import Op

# A row states that `sum(coefficient * term) + constant >= 0`.
_Row = tuple[frozenset[tuple[Expr, int]], int]
_MOST_ROWS = 400
_MOST_CASE_SPLITS = 3
LEAST_BLOCK = 16  # values of an index that are worth a test of their own


def is_affine(condition: Expr) -> bool:
    """Whether the condition compares an index with zero, and so can become a loop's bound."""
    return condition.op in (Op.NONNEGATIVE, Op.ZERO)


def is_mask(condition: Expr) -> bool:
    """Whether the condition reads data, and is no bound on a variable, as `j < length[b]` is."""
    is_bound = is_affine(condition) and any(bound_on(var, condition) for var in condition.free)
    return not is_bound and any(access.free for access in reads(condition))


def as_masked(e: Expr) -> tuple[Expr, Expr, Expr] | None:
    """`(condition, value, constant)` if `e` is the value under the condition, and else the constant."""
    if e.op is not Op.SELECT:
        return None
    condition, value, constant = e.args
    if constant.op is not Op.CONST:
        condition, value, constant = negation(condition), constant, value
    if constant.op is not Op.CONST:
        return None
    inner = as_masked(value)
    if inner and inner[2] is constant:
        return both(condition, inner[0]), inner[1], constant
    return condition, value, constant


def granule(e: Expr, var: Expr) -> int:
    """The size of the aligned blocks of `var` within which `e` is constant; 0 if it ignores `var`."""
    size = 0
    for node in walk(e, stop=lambda n: var not in n.free or _divides(n, var)):
        if node is var:
            return 1
        if _divides(node, var):
            terms, offset = affine.split(affine.minus(node.args[0], var))
            size = math.gcd(size, node.args[1].value, offset, *terms.values())
    return size


def _divides(e: Expr, var: Expr) -> bool:
    if e.op is not Op.FLOORDIV or not affine.is_division(e) or var not in e.free:
        return False
    return var not in affine.minus(e.args[0], var).free


def is_blockwise(condition: Expr, variables: Collection[Expr]) -> bool:
    """Whether it uses some of the variables, and changes only from one block of them to the next."""
    used = condition.free.intersection(variables)
    return bool(used) and all(granule(condition, var) % LEAST_BLOCK == 0 for var in used)


def is_skippable(condition: Expr) -> bool:
    """Whether loops can leave out what the condition rules out, with no test of each element."""
    is_bound = is_affine(condition) and not (is_mask(condition) and len(condition.free) > 1)
    return is_bound or any(is_blockwise(condition, [var]) for var in condition.free)


def guards_of(
    root: Expr, outer: Expr = TRUE, stop: Callable[[Expr], bool] | None = None
) -> dict[Expr, Expr]:
    """For each node, the condition under which its value can reach `root`. Arguments come first."""
    nodes = list(walk(root, stop=stop))
    guards = dict.fromkeys(nodes, FALSE)
    guards[root] = outer
    for node in reversed(nodes):
        if stop and stop(node):
            continue
        guard = guards[node]
        for position, arg in enumerate(node.args):
            reached = guard
            if node.op is Op.SELECT and position:
                reached = both(guard, node.args[0] if position == 1 else negation(node.args[0]))
            if guards[arg] is not reached:
                guards[arg] = either(guards[arg], reached)
    return guards


def implies(facts: Expr, claim: Expr) -> bool:
    """True only if `claim` holds wherever `facts` do. False means that no proof was found."""
    known = conjuncts(facts)
    return all(term in known or _refutes(facts, negation(term)) for term in conjuncts(claim))


def _refutes(facts: Expr, condition: Expr) -> bool:
    joint = both(facts, condition)
    if joint is FALSE or facts is TRUE:
        return joint is FALSE
    related = any(term.free & condition.free or not term.free for term in conjuncts(facts))
    return related and impossible(joint)


@lru_cache(maxsize=4096)
def _impossible_rows(rows: frozenset[_Row]) -> bool:
    """Fourier-Motzkin elimination, rounding each row to the integers."""
    pending = set(rows)
    while len(pending) <= _MOST_ROWS:
        if any(not terms and constant < 0 for terms, constant in pending):
            return True
        signs: dict[Expr, list[int]] = {}
        for terms, _ in pending:
            for term, c in terms:
                signs.setdefault(term, [0, 0])[c > 0] += 1
        if not signs:
            break
        target = min(signs, key=lambda term: (math.prod(signs[term]), term.order))
        tables = [(dict(terms), constant) for terms, constant in pending]
        pending = {_row(t, k) for t, k in tables if target not in t}
        for lower, lower_constant in ((t, k) for t, k in tables if t.get(target, 0) > 0):
            for upper, upper_constant in ((t, k) for t, k in tables if t.get(target, 0) < 0):
                a, b = -upper[target], lower[target]
                merged = {t: a * lower.get(t, 0) + b * upper.get(t, 0) for t in lower | upper}
                pending.add(_row(merged, a * lower_constant + b * upper_constant))
    return False


def _row(terms: affine.Terms, constant: int) -> _Row:
    divisor = math.gcd(*terms.values()) or 1
    return frozenset((t, c // divisor) for t, c in terms.items() if c), constant // divisor


def _cases(condition: Expr) -> list[Expr]:
    """The alternatives of a disjunction; nothing for any other condition."""
    if condition.op is Op.OR:
        return list(condition.args)
    if condition.op is Op.NOT and condition.args[0].op is Op.AND:
        return [negation(term) for term in condition.args[0].args]
    if condition.op is Op.NOT and condition.args[0].op is Op.ZERO:
        e = condition.args[0].args[0]
        return [affine.nonnegative(affine.combine((sign, e), constant=-1)) for sign in (1, -1)]
    return []


def impossible(condition: Expr, splits_left: int = _MOST_CASE_SPLITS) -> bool:
    """True only if `condition` never holds."""
    if condition is FALSE:
        return True
    terms = conjuncts(condition)
    if _impossible_rows(_rows_of(term for term in terms if is_affine(term))):
        return True
    for term in terms if splits_left else ():
        if cases := _cases(term):
            rest = all_of(other for other in terms if other is not term)
            return all(impossible(both(rest, case), splits_left - 1) for case in cases)
    return False


def _rows_of(conditions: Iterable[Expr]) -> frozenset[_Row]:
    rows: set[_Row] = set()
    seen: set[Expr] = set()

    def add(terms: affine.Terms, constant: int, equality: bool) -> None:
        rows.add(_row(terms, constant))
        if equality:
            rows.add(_row({term: -c for term, c in terms.items()}, -constant))
        for term in in_order(terms.keys() - seen):
            seen.add(term)
            rows.update((_row({term: 1}, -term.lo), _row({term: -1}, term.hi)))
            for gap in _gaps(term):
                add(*gap, equality=False)
            if affine.is_division(term):
                x, divisor = term.args[0], term.args[1].value
                parts = (
                    (1, x),
                    (-divisor, affine.floordiv(x, divisor)),
                    (-1, affine.mod(x, divisor)),
                )
                add(*_unsimplified(*parts), equality=True)

    for condition in conditions:
        add(*affine.split(condition.args[0]), equality=condition.op is Op.ZERO)
    return frozenset(rows)


def _unsimplified(*parts: tuple[int, Expr]) -> tuple[affine.Terms, int]:
    """The sum of multiples, which `affine.combine` would see through."""
    total, constant = dict[Expr, int](), 0
    for factor, part in parts:
        terms, offset = affine.split(part)
        constant += factor * offset
        for term, c in terms.items():
            total[term] = total.get(term, 0) + factor * c
    return total, constant


def _gaps(term: Expr) -> Iterator[tuple[affine.Terms, int]]:
    """Sums that are never negative, and which tie a term to the lengths that bound it."""
    if term.op is Op.SIZE:
        (atom, *others), _ = terms_of(term.value)[0]
        if isinstance(atom, Quotient) and not others:
            rest = atom.dividend - atom.divisor * term.value
            yield from (affine.split(affine.integer(n)) for n in (rest, atom.divisor - 1 - rest))
    elif term.span:
        for sign, end in zip((1, -1), term.span, strict=True):
            yield _unsimplified((sign, term), (-sign, affine.integer(end)))


def pruned(condition: Expr, facts: Expr = TRUE) -> Expr:
    """`condition` without the conjuncts that the facts and the other conjuncts imply."""
    kept = list(conjuncts(condition))
    if (len(kept) > 1 or facts is not TRUE) and impossible(both(facts, condition)):
        return FALSE
    for term in list(kept):
        if implies(all_of((facts, *(other for other in kept if other is not term))), term):
            kept.remove(term)
    return all_of(kept)


def simplified(e: Expr, facts: Expr = TRUE) -> Expr:
    """`e`, for use only where the facts hold, with every choice that they settle made."""
    if not any(node.op is Op.SELECT for node in walk(e)):
        return e
    guards = guards_of(e, facts)

    def settle(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.SELECT:
            return None
        return select(pruned(args[0], guards[node]), args[1], args[2])

    return rewrite(e, settle)


def eliminate(condition: Expr, gone: Collection[Expr]) -> tuple[Expr, Expr]:
    """Project variables out of a condition.

    Returns `(projected, stuck)`: some value of `gone` meets the condition just where `projected`
    holds and some value meets `stuck`, the part that has no closed form.
    """
    terms = set(conjuncts(condition))
    for var in in_order(gone):
        involved = {term for term in terms if var in term.free}
        bounds = [bound_on(var, term) for term in involved]
        if not all(bound and abs(bound[0]) == 1 for bound in bounds):
            continue
        lower, upper = [affine.integer(0)], [affine.integer(var.extent - 1)]
        for term, (sign, rest) in zip(involved, filter(None, bounds), strict=True):
            limit = affine.times(rest, -sign)
            if sign > 0 or term.op is Op.ZERO:
                lower.append(limit)
            if sign < 0 or term.op is Op.ZERO:
                upper.append(limit)
        met = all_of(affine.nonnegative(affine.minus(b, a)) for a in lower for b in upper)
        terms = (terms - involved) | set(conjuncts(met))
    stuck = {term for term in terms if not term.free.isdisjoint(gone)}
    return pruned(all_of(terms - stuck)), all_of(stuck)


def bound_on(var: Expr, condition: Expr) -> tuple[int, Expr] | None:
    """`(c, rest)` if the condition compares `c * var + rest` with zero, and `rest` has no `var`."""
    if not is_affine(condition):
        return None
    c = affine.coefficient(condition.args[0], var)
    rest = affine.combine((1, condition.args[0]), (-c, var))
    return (c, rest) if c and var not in rest.free else None
