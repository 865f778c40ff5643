"""Which of a call's whole numbers a trace leaves open, and which calls it then serves.

A call's *numbers* are the sizes of its arrays' axes and its int arguments, in order.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from ...base.origin import Origin, here, raised_at
from ...dsl.ir.lengths import (
    Quotient,
    SizeNeeded,
    Symbol,
    as_data,
    evaluated,
    from_data,
    is_ragged,
    least,
    length_of,
    symbols_in,
    terms_of,
)
from ...dsl.ir.verifier import IllFormedError

Traced = TypeVar("Traced")

_MOST_NARROWINGS = 8  # each costs a part of a trace
_MOST_GUARDS = 64  # more come from a loop that counts up to a size


class Source(NamedTuple):
    """A symbol is the number at `position`, divided by `unit`."""

    symbol: Symbol
    position: int
    unit: int = 1


@dataclass(frozen=True)
class Sizing:
    """`numbers` has a length or a plain int for each of a call's."""

    numbers: tuple[int, ...]
    sources: tuple[Source, ...]
    # What the trace has assumed: each length is not negative, or with False, is not zero; and where.
    guards: dict[tuple[int, bool], Origin] = field(default_factory=dict)

    @classmethod
    def of(cls, numbers: Sequence[int], ranges: Sequence[tuple[Sequence[int], int, int]]) -> Sizing:
        """With a symbol for each `(positions, least, most)`."""
        own, sources = list(numbers), []
        for k, (positions, lo, hi) in enumerate(ranges):
            sources.append(Source(Symbol(k, lo, hi), positions[0]))
            for position in positions:
                own[position] = length_of(sources[-1].symbol)
        return cls(tuple(own), tuple(sources))

    def as_data(self) -> dict[str, Any]:
        """In a form that JSON can hold."""
        guards = [(as_data(length), is_bound) for length, is_bound in self.guards]
        return {
            "numbers": list(map(as_data, self.numbers)),
            "sources": self.sources,
            "guards": guards,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Sizing:
        return cls(
            tuple(map(from_data, data["numbers"])),
            tuple(Source(Symbol(*symbol), *rest) for symbol, *rest in data["sources"]),
            {(from_data(length), is_bound): Origin() for length, is_bound in data["guards"]},
        )

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(source.symbol for source in self.sources)

    def positions_of(self, symbols: set[Symbol]) -> list[int]:
        return [k for k, number in enumerate(self.numbers) if symbols & symbols_in(number)]

    @cached_property
    def bound(self) -> Callable[[tuple[int, ...]], list[int] | None]:
        """`values_for`, with a memory of recent calls."""
        return lru_cache(maxsize=1024)(self.values_for)

    def values_for(self, numbers: Sequence[int]) -> list[int] | None:
        """The symbols' values in a call with these numbers, if it is served."""
        values = []
        for symbol, position, unit in self.sources:
            if not symbol.lo <= (value := numbers[position] // unit) <= symbol.hi:
                return None
            values.append(value)
        for own, number in zip(self.numbers, numbers, strict=True):
            if own is not number and evaluated(own, values) != number:
                return None
        for length, is_bound in self.guards:
            value = evaluated(length, values)
            if value < 0 if is_bound else value == 0:
                return None
        return values

    def substituted(self, symbol: Symbol, value: int) -> Sizing:
        """With a plain number, or a length of the other symbols, in place of a symbol."""
        kept = [source for source in self.sources if source.symbol != symbol]
        sources = [s._replace(symbol=s.symbol._replace(number=k)) for k, s in enumerate(kept)]
        values = [length_of(source.symbol) for source in sources]
        values.insert(symbol.number, 0)
        values[symbol.number] = evaluated(value, values)
        return Sizing(tuple(evaluated(n, values) for n in self.numbers), tuple(sources))

    def with_range(self, symbol: Symbol, lo: int, hi: int, unit: int = 1) -> Sizing:
        """With `unit` times a symbol of this range in its place."""
        if lo == hi:
            return self.substituted(symbol, lo * unit)
        sources = list(self.sources)
        old, new = sources[symbol.number], Symbol(symbol.number, lo, hi)
        sources[symbol.number] = Source(new, old.position, old.unit * unit)
        values = [length_of(source.symbol) for source in sources]
        values[symbol.number] *= unit
        return Sizing(tuple(evaluated(n, values) for n in self.numbers), tuple(sources))


class Refined(BaseException):
    """The trace has learnt something that its lengths should have said from the start."""

    def __init__(self, sizing: Sizing) -> None:
        self.sizing = sizing


class Guards:
    """The witness of one trace. Its answers are those of this call, and go into the sizing."""

    def __init__(self, sizing: Sizing, numbers: Sequence[int], may_narrow: bool) -> None:
        self.sizing = replace(sizing, guards={})
        self.values = [numbers[source.position] // source.unit for source in sizing.sources]
        self._may_narrow = may_narrow

    def value_of(self, length: int) -> int:
        return evaluated(length, self.values)  # type: ignore[no-any-return]

    def is_nonnegative(self, length: int) -> bool:
        holds = self.value_of(length) >= 0
        bound = length if holds else -1 - length
        if self._may_narrow and _is_monotonic(bound):
            raise Refined(self._narrowed(bound))
        self._assume(bound, True)
        return holds

    def is_zero(self, length: int) -> bool:
        if self.value_of(length) == 0:
            raise Refined(self._solved(length))
        self._assume(length, False)
        return False

    def _assume(self, length: int, is_bound: bool) -> None:
        if (length, is_bound) not in self.sizing.guards:
            self.sizing.guards[length, is_bound] = here()
        if len(self.sizing.guards) > _MOST_GUARDS:
            raise SizeNeeded(length)

    def _narrowed(self, bound: int) -> Sizing:
        """A range settles a bound for the algebra too, and takes no more memory than it may need."""
        (symbol,) = symbols_in(bound)
        value = self.values[symbol.number]

        def fails(other: int) -> bool:
            return evaluated(bound, {symbol.number: other}) < 0  # type: ignore[no-any-return]

        below = bisect_left(range(value, symbol.lo - 1, -1), True, key=fails)
        above = bisect_left(range(value, symbol.hi + 1), True, key=fails)
        return self.sizing.with_range(symbol, value - below + 1, value + above - 1)

    def _solved(self, zero: int) -> Sizing:
        """Make `zero` vanish: one size follows from others, or is a multiple of some number."""
        terms = terms_of(zero)
        for (symbol, *others), c in (term for term in reversed(terms) if term[0]):
            if isinstance(symbol, Symbol) and not others and abs(c) == 1:
                value = length_of(symbol) - c * zero
                if is_ragged(value) and symbol not in symbols_in(value) and least(value) >= 0:
                    return self.sizing.substituted(symbol, value)
        quotients = (a for monomial, _ in terms for a in monomial if isinstance(a, Quotient))
        unit = math.lcm(*(q.divisor for q in quotients if not is_ragged(q.divisor)))
        for symbol in sorted(symbols_in(zero)) if unit > 1 else ():
            if self.values[symbol.number] % unit == 0:
                lo, hi = -(-symbol.lo // unit), symbol.hi // unit
                return self.sizing.with_range(symbol, lo, hi, unit)
        raise SizeNeeded(zero)


class Pin(NamedTuple):
    """A line has needed the values of the numbers at these positions, or has failed without them."""

    origin: Origin
    positions: list[int]


def traced_with(
    sizing: Sizing,
    numbers: Sequence[int],
    trace: Callable[[Guards], Traced],
    on_pin: Callable[[Pin], object],
    narrowings: int = _MOST_NARROWINGS,
) -> Traced | None:
    """Trace, and again with all that each attempt has learnt, until one succeeds or no size is open."""
    while sizing.sources:
        guards = Guards(sizing, numbers, may_narrow=(narrowings := narrowings - 1) >= 0)
        try:
            return trace(guards)
        except Refined as refined:
            sizing = refined.sizing
        except SizeNeeded as needed:
            if (symbol := max(symbols_in(needed.length))) not in sizing.symbols:
                raise  # it is an outer trace's
            on_pin(Pin(needed.origin, sizing.positions_of({symbol})))
            sizing = sizing.substituted(symbol, guards.values[symbol.number])
        except IllFormedError:
            raise
        except Exception as error:
            # If the fault is the function's own, the trace for the exact shapes will show it.
            on_pin(Pin(raised_at(error), sizing.positions_of(set(sizing.symbols))))
            break
    return None


def _is_monotonic(length: Any) -> bool:
    """Whether it has one symbol, and only grows or only shrinks with that."""
    monomials = [monomial for monomial, _ in terms_of(length) if monomial]
    if len(monomials) != 1 or len(monomials[0]) != 1:
        return False
    atom = monomials[0][0]
    return isinstance(atom, Symbol) or (
        not is_ragged(atom.divisor) and _is_monotonic(atom.dividend)
    )
