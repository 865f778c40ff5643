"""Inverts subscripts over the integers, which turns a scatter into a gather.

Given `j = f(v)`, with each `v` in its range, it finds every `v` that lands on a given `j`, as an
expression in `j` and in free variables, under a guard.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ...base.integers import ceil_div
from . import affine
from .algebra import all_of, inside, replace, substitute
from .expr import ZERO, Expr, Role, in_order, walk
from .lengths import is_ragged, quotient
from .operations import Op


@dataclass(frozen=True)
class Preimage:
    """Each point that lands on the targets appears once as `free` runs and `guard` holds."""

    values: dict[Expr, Expr]
    free: tuple[Expr, ...]
    guard: Expr
    searched: bool  # some subscript had no inverse, so `free` runs over points that miss


def solve(
    variables: Sequence[Expr], subscripts: Sequence[Expr], targets: Sequence[Expr]
) -> Preimage:
    """Solve `subscripts == targets` for `variables`, which may share slots with the targets'."""
    return _solved(tuple(variables), tuple(subscripts), tuple(targets))


@lru_cache(maxsize=1024)  # layers repeat the same reads
def _solved(*problem: tuple[Expr, ...]) -> Preimage:
    return _Solver(*problem).run()


def _is_index_arithmetic(e: Expr) -> bool:
    is_multiple = e.op is Op.MUL and e.args[1].op is Op.SIZE
    return e.op is Op.LINEAR or is_multiple or affine.as_division(e) is not None


class _Solver:
    def __init__(
        self, variables: Sequence[Expr], subscripts: Sequence[Expr], targets: Sequence[Expr]
    ) -> None:
        self._slots = itertools.count()
        self.unknowns: list[Expr] = []
        self.free: list[Expr] = []
        self.guards: list[Expr] = []
        self.searched = False
        self.values = {var: self._unknown(var.extent) for var in variables if var.op is Op.VAR}
        # Each equation is an expression that must be zero.
        self.equations = [
            affine.minus(substitute(subscript, self.values), target)
            for subscript, target in zip(subscripts, targets, strict=True)
        ]

    def run(self) -> Preimage:
        tactics = (
            self._settled,
            self._single_unknown,
            self._mixed_radix,
            self._name_division,
            self._unit_coefficient,
            self._congruence,
            self._enumerate,
        )
        while self.equations:
            for tactic, position in itertools.product(tactics, range(len(self.equations))):
                equation = self.equations.pop(position)
                if tactic(equation):
                    break
                self.equations.insert(position, equation)
        free = tuple(in_order(self.free + self.unknowns))
        return Preimage(self.values, free, all_of(self.guards), self.searched)

    def _unknown(self, extent: int) -> Expr:
        var = affine.variable(next(self._slots), extent, Role.UNKNOWN)
        if var is not ZERO:
            self.unknowns.append(var)
        return var

    def _linear_part(self, equation: Expr) -> tuple[affine.Terms, Expr] | None:
        """`(coefficients, rhs)` if the equation reads `sum(c * unknown) == rhs`."""
        terms = {t: c for t, c in affine.parts_of(equation)[0].items() if t in self.unknowns}
        rhs = affine.minus(affine.linear(terms), equation)
        return (terms, rhs) if rhs.free.isdisjoint(self.unknowns) else None

    def _plain_part(self, equation: Expr) -> tuple[affine.Terms, Expr] | None:
        """The same, if no coefficient is a length."""
        part = self._linear_part(equation)
        return part if part and not any(map(is_ragged, part[0].values())) else None

    def _assign(self, unknown: Expr, value: Expr) -> None:
        self.unknowns.remove(unknown)
        solved = {unknown: value}
        self.values = {var: substitute(e, solved) for var, e in self.values.items()}
        self.equations = [substitute(e, solved) for e in self.equations]
        # Guards were simplified on the strength of this range, so it must be stated.
        self.guards = [substitute(e, solved) for e in self.guards]
        self.guards.append(inside([value], [unknown.extent]))

    def _release(self, unknown: Expr) -> None:
        self.unknowns.remove(unknown)
        self.free.append(unknown)

    def _divided(self, rhs: Expr, divisor: int) -> Expr:
        """`rhs / divisor`, guarded by its being whole."""
        rhs = affine.times(rhs, 1 if divisor > 0 else -1)
        self.guards.append(affine.is_zero(affine.mod(rhs, abs(divisor))))
        return affine.floordiv(rhs, abs(divisor))

    def _settled(self, equation: Expr) -> bool:
        if not equation.free.isdisjoint(self.unknowns):
            return False
        self.guards.append(affine.is_zero(equation))
        return True

    def _single_unknown(self, equation: Expr) -> bool:
        part = self._plain_part(equation)
        if not part or len(part[0]) != 1:
            return False
        ((unknown, c),) = part[0].items()
        self._assign(unknown, self._divided(part[1], c))
        return True

    def _mixed_radix(self, equation: Expr) -> bool:
        """`radix * high + low == rhs` with `low` below the radix is two equations."""
        if not (part := self._linear_part(equation)):
            return False
        lhs, rhs = affine.linear(part[0]), part[1]
        # A reversed digit runs from a negative value up to zero; shifting it leaves no carry.
        shift = -lhs.ends[0]
        if not (digits := affine.split_digits(affine.plus(lhs, shift))):
            return False
        radix, high, low = digits
        rhs = affine.plus(rhs, shift)
        self.equations.append(affine.minus(high, affine.floordiv(rhs, radix)))
        self.equations.append(affine.minus(low, affine.mod(rhs, radix)))
        return True

    def _name_division(self, equation: Expr) -> bool:
        """Replace `x // m` and `x % m` by unknowns `q` and `r`, with `x == m * q + r`."""
        for node in walk(equation, stop=lambda e: not _is_index_arithmetic(e)):
            if (division := affine.as_division(node)) and not node.free.isdisjoint(self.unknowns):
                x, m = division
                if not self._linear_part(x) or x.hi - x.lo > 1 << 32:
                    continue
                first, last = (quotient(end, m) for end in x.ends)
                q = affine.plus(self._unknown(last - first + 1), first)
                r = self._unknown(m)
                named = {affine.floordiv(x, m): q, affine.mod(x, m): r}
                named = {old: new for old, new in named.items() if affine.as_division(old)}
                named[node] = q if node.op is Op.FLOORDIV else r
                self.equations = [replace(e, named) for e in (*self.equations, equation)]
                self.equations.append(affine.combine((1, x), (-m, q), (-1, r)))
                return True
        return False

    def _unit_coefficient(self, equation: Expr) -> bool:
        """Solve for the longest unknown, leaving the short ones to be summed over."""
        if not (part := self._plain_part(equation)):
            return False
        terms = part[0]
        pivot = max(terms, key=lambda u: (u.capacity * abs(terms[u]), abs(terms[u])))
        if abs(terms[pivot]) != 1:
            return False
        self._assign(pivot, affine.combine((1, pivot), (-terms[pivot], equation)))
        return True

    def _congruence(self, equation: Expr) -> bool:
        """In `a * u + b * w == rhs`, only every `a / gcd(a, b)`-th `w` can work: visit just those."""
        if not (part := self._plain_part(equation)):
            return False
        terms, rhs = part
        u, w, *others = sorted(terms, key=lambda t: -t.capacity * abs(terms[t]))
        for other in others:
            self._release(other)
            rhs = affine.combine((1, rhs), (-terms[other], other))
        common = math.gcd(terms[u], terms[w]) * (1 if terms[u] > 0 else -1)
        a, b, rhs = terms[u] // common, terms[w] // common, self._divided(rhs, common)
        first = affine.mod(affine.times(rhs, pow(b, -1, a)), a)
        stride = self._unknown(ceil_div(w.extent, a))
        # `rhs - b * first` is a multiple of `a`; for b = 1 the quotient is simply `rhs // a`.
        whole = affine.floordiv(rhs if b == 1 else affine.combine((1, rhs), (-b, first)), a)
        self._assign(w, affine.combine((a, stride), (1, first)))
        self._assign(u, affine.combine((1, whole), (-b, stride)))
        return True

    def _enumerate(self, equation: Expr) -> bool:
        """Nothing inverts a lookup or a product of indices: run over the unknowns inside it."""
        for term in affine.split(equation)[0]:
            for unknown in in_order(term.free.intersection(self.unknowns) - {term}):
                self._release(unknown)
        self.searched = True
        self.equations.append(equation)
        return True
