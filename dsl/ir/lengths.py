"""Sizes that are only known when a program runs, as polynomials in those of its arguments.

A `Length` stands where an int would. `==` says whether two are equal in every call. A comparison that
its range does not settle goes to the `witness`, and any other use of its value raises `SizeNeeded`, so
code that has never heard of lengths cannot be wrong about one.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, Protocol, cast

from ...base.origin import here


class Symbol(NamedTuple):
    """One of the numbers that each call supplies, and the range that a program serves."""

    number: int
    lo: int
    hi: int

    def __repr__(self) -> str:
        return f"size{self.number}"


class Quotient(NamedTuple):
    """`dividend // divisor`, for a positive divisor."""

    dividend: int
    divisor: int
    lo: int
    hi: int

    def __repr__(self) -> str:
        return f"(({self.dividend}) // ({self.divisor}))"


Monomial = tuple[Symbol | Quotient, ...]


class SizeNeeded(BaseException):
    """The work cannot go on until `length` is a plain number.

    It is no `Exception`, so that a user's handler lets it pass.
    """

    def __init__(self, length: int) -> None:
        self.length, self.origin = length, here()


class Witness(Protocol):
    """Knows the sizes of the call that is being traced, and keeps other calls to its answers."""

    def value_of(self, length: int) -> int: ...
    def is_nonnegative(self, length: int) -> bool: ...
    def is_zero(self, length: int) -> bool: ...


witness: ContextVar[Witness | None] = ContextVar("witness", default=None)


class Length:
    """A sum of multiples of monomials, which is not constant. Shapes are typed as if it were an int."""

    __slots__ = ("_hash", "hi", "lo", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)  # the leading term is first
        self.lo, self.hi = _bounds(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Length and self.terms == other.terms)

    def __repr__(self) -> str:
        parts = (
            " * ".join(map(repr, ((c,) if c != 1 or not monomial else ()) + monomial))
            for monomial, c in self.terms
        )
        return " + ".join(parts).replace("+ -", "- ")

    def __format__(self, _: str) -> str:
        return repr(self)

    def __index__(self) -> NoReturn:
        raise SizeNeeded(cast(int, self))

    def __bool__(self) -> bool:
        return not are_equal(cast(int, self), 0)

    def __add__(self, other: Any) -> Any:
        return _sum(self, other, 1) if _is_extent(other) else NotImplemented

    def __sub__(self, other: Any) -> Any:
        return _sum(self, other, -1) if _is_extent(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return _sum(other, self, -1) if _is_extent(other) else NotImplemented

    def __neg__(self) -> Any:
        return _sum(0, self, -1)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __mul__(self, other: Any) -> Any:
        return _product(self, other) if _is_extent(other) else other * self.__index__()

    def __floordiv__(self, other: Any) -> Any:
        return _divided(self, other) if _is_extent(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _divided(other, self) if _is_extent(other) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __ge__(self, other: Any) -> bool:
        return _is_nonnegative(self - other)

    def __gt__(self, other: Any) -> bool:
        return _is_nonnegative(self - other - 1)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    __radd__, __rmul__ = __add__, __mul__


def is_ragged(extent: object) -> bool:
    """Whether it is a `Length`, and not a plain number."""
    return type(extent) is Length


def has_ragged_rows(shape: Sequence[int]) -> bool:
    """Whether a stride changes with the sizes, if the elements lie end to end."""
    return any(map(is_ragged, [extent for extent in shape if extent != 1][1:]))


def _is_extent(x: object) -> bool:
    return type(x) in (int, Length, bool)


def least(extent: Any) -> int:
    return extent.lo if type(extent) is Length else extent


def capacity(extent: Any) -> int:
    """The most that it can be. Memory is laid out for this, and costs are judged by it."""
    return extent.hi if type(extent) is Length else extent


def capacities(extents: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(capacity, extents))


def _is_nonnegative(extent: int) -> bool:
    if least(extent) >= 0 or capacity(extent) < 0:
        return least(extent) >= 0
    return _witness_of(extent).is_nonnegative(extent)


def are_equal(a: int, b: int) -> bool:
    """Whether they are equal in this call, and so in each that the trace serves."""
    gap = a - b
    if least(gap) > 0 or capacity(gap) < 0 or not is_ragged(gap):
        return gap == 0
    return _witness_of(gap).is_zero(gap)


def assumed(extents: Sequence[int]) -> bool:
    """Whether none is negative in this call. Only if so are other calls kept to that."""
    holds = all((_witness_of(n).value_of(n) if is_ragged(n) else n) >= 0 for n in extents)
    return holds and all(map(_is_nonnegative, extents))


def _witness_of(length: int) -> Witness:
    if (found := witness.get()) is None:
        raise SizeNeeded(length)
    return found


def terms_of(extent: Any) -> tuple[tuple[Monomial, int], ...]:
    return extent.terms if type(extent) is Length else (((), extent),) if extent else ()


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), list(map(repr, monomial))


def polynomial(terms: Mapping[Monomial, int]) -> int:
    """The sum of the monomials' multiples."""
    kept = sorted(((m, c) for m, c in terms.items() if c), key=lambda t: _rank(t[0]), reverse=True)
    if not (kept and kept[0][0]):
        return kept[0][1] if kept else 0
    return cast(int, _interned(tuple(kept)))


_interned = lru_cache(maxsize=4096)(Length)


def length_of(atom: Symbol | Quotient) -> int:
    return atom.lo if atom.lo == atom.hi else polynomial({(atom,): 1})


def _monomial(atoms: Iterable[Symbol | Quotient]) -> Monomial:
    return tuple(sorted(atoms, key=repr, reverse=True))


@lru_cache(maxsize=4096)
def _sum(a: Any, b: Any, sign: int) -> int:
    total = defaultdict(int, terms_of(a))
    for monomial, c in terms_of(b):
        total[monomial] += sign * c
    return polynomial(total)


@lru_cache(maxsize=4096)
def _product(a: Any, b: Any) -> int:
    total: dict[Monomial, int] = defaultdict(int)
    for (m, c), (n, d) in itertools.product(terms_of(a), terms_of(b)):
        total[_monomial(m + n)] += c * d
    return polynomial(total)


@lru_cache(maxsize=4096)
def multiples_and_rest(number: int, divisor: int) -> tuple[int, int]:
    """`(q, r)` with `number = divisor * q + r`, where `q` takes every term that it can."""
    if not (is_ragged(number) or is_ragged(divisor)):
        return divmod(number, divisor)
    lead, factor = terms_of(divisor)[0]
    for monomial, c in terms_of(number):
        if Counter(lead) <= Counter(monomial) and (c % factor == 0 or not monomial) and c // factor:
            left = _monomial((Counter(monomial) - Counter(lead)).elements())
            part = polynomial({left: c // factor})
            q, r = multiples_and_rest(number - part * divisor, divisor)
            return part + q, r
    return 0, number


def content_of(extent: int) -> tuple[int, int]:
    """`(c, p)` with `extent = c * p`, where the leading term of `p` is as small and as positive as can be."""
    terms = terms_of(extent)
    if not is_ragged(extent):
        return extent, 1
    c = math.gcd(*(c for _, c in terms)) * (1 if terms[0][1] > 0 else -1)
    return c, multiples_and_rest(extent, c)[0]


def gcd(a: int, b: int) -> int:
    """A common divisor, and the greatest if both are plain numbers."""
    if not (is_ragged(a) or is_ragged(b)):
        return math.gcd(a, b)
    (c, p), (d, q) = content_of(a), content_of(b)
    if a == 0 or b == 0:
        return math.gcd(c, d) * p * q
    shared = (x for x, y in ((p, q), (q, p)) if multiples_and_rest(y, x)[1] == 0)
    return math.gcd(c, d) * next(shared, 1)


def _divided(number: Any, divisor: Any) -> int:
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    return quotient(-number, -divisor) if divisor < 0 else quotient(number, divisor)


@lru_cache(maxsize=4096)
def quotient(number: int, divisor: int) -> int:
    """`number // divisor`, for a divisor that is positive wherever the result is used."""
    q, r = multiples_and_rest(number, divisor)
    for carry in (0, -1, least(r) // max(least(divisor), 1)):
        if least(r - carry * divisor) >= 0 > capacity(r - (carry + 1) * divisor):
            return q + carry
    if is_ragged(r) and not is_ragged(divisor):
        (lead, c), *_ = terms = terms_of(r)
        offset = dict(terms).get((), 0)
        if c < 0:
            return q - quotient(divisor - 1 - r, divisor)
        if (common := gcd(content_of(r - offset)[0], divisor)) > 1:
            return q + quotient(multiples_and_rest(r, common)[0], divisor // common)
        if isinstance(inner := lead[0], Quotient) and r - offset == length_of(inner):
            return q + quotient(inner.dividend + offset * inner.divisor, inner.divisor * divisor)
    ends = itertools.product((least(r), capacity(r)), (least(divisor), capacity(divisor)))
    corners = [a // max(b, 1) for a, b in ends]
    return q + length_of(Quotient(r, divisor, min(corners), max(corners)))


def _bounds(terms: Sequence[tuple[Monomial, int]]) -> tuple[int, int]:
    # With each atom counted from its least value, terms such as those of `b * t - b` stop cancelling.
    shifted: dict[Monomial, int] = defaultdict(int)
    for monomial, c in terms:
        for kept in itertools.product((False, True), repeat=len(monomial)):
            factor = math.prod(a.lo for a, stays in zip(monomial, kept, strict=True) if not stays)
            shifted[tuple(itertools.compress(monomial, kept))] += c * factor
    start = shifted.pop((), 0)
    reaches = [c * math.prod(a.hi - a.lo for a in monomial) for monomial, c in shifted.items()]
    lo, hi = (start + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    for monomial, c in terms:
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, Quotient) and not is_ragged(d := atom.divisor):
            # `d` times a quotient is its dividend, less a remainder.
            scaled = d * polynomial({m: k for m, k in terms if m != monomial}) + c * atom.dividend
            lo = max(lo, -((max(c * (d - 1), 0) - least(scaled)) // d))
            return lo, min(hi, (capacity(scaled) - min(c * (d - 1), 0)) // d)
    return lo, hi


def fits_an_index(extent: int) -> bool:
    """Whether a kernel can work it out with no part of it wrapping around."""
    terms = terms_of(extent)
    most = sum(abs(c) * math.prod(max(-a.lo, a.hi) for a in monomial) for monomial, c in terms)
    quotients = (a for monomial, _ in terms for a in monomial if isinstance(a, Quotient))
    return most < 1 << 60 and all(fits_an_index(n) for q in quotients for n in q[:2])


def as_data(extent: int) -> Any:
    """In a form that JSON can hold."""
    if not is_ragged(extent):
        return extent

    def atom(x: Symbol | Quotient) -> list[Any]:
        return list(map(as_data, x))

    return [[c, *map(atom, monomial)] for monomial, c in terms_of(extent)]


def from_data(data: Any) -> int:
    """The inverse of `as_data`."""
    if isinstance(data, int):
        return data

    def atom(fields: Sequence[Any]) -> Symbol | Quotient:
        return Symbol(*fields) if len(fields) == 3 else Quotient(*map(from_data, fields))

    return polynomial({tuple(map(atom, atoms)): c for c, *atoms in data})


def evaluated(extent: Any, sizes: Sequence[Any] | Mapping[int, Any]) -> Any:
    """What it is if the symbols have these values, which may be anything that has arithmetic."""
    if type(extent) is not Length:
        return extent
    total: Any = 0
    for monomial, c in extent.terms:
        term: Any = c
        for atom in monomial:
            if type(atom) is Symbol:
                term = term * sizes[atom.number]
            else:
                assert isinstance(atom, Quotient)
                term = term * (evaluated(atom.dividend, sizes) // evaluated(atom.divisor, sizes))
        total = total + term
    return total


def symbols_in(*extents: int) -> set[Symbol]:
    atoms = {atom for extent in extents for monomial, _ in terms_of(extent) for atom in monomial}
    inner = (symbols_in(a.dividend, a.divisor) for a in atoms if isinstance(a, Quotient))
    return {atom for atom in atoms if isinstance(atom, Symbol)}.union(*inner)
