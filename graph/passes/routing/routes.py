"""Recognises subscripts such as `[chosen[t], o, d]`, which choose one of a tensor's matrices by data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import ZERO, Expr, reads, walk
from ....dsl.ir.lengths import is_ragged
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Computed, Scatter, Shape, Stage, Value


@dataclass(frozen=True)
class Route:
    """Subscripts that choose a part of a tensor by data, and run over that part."""

    subscripts: tuple[Expr, ...]
    choices: dict[Expr, int]  # the terms that choose, and how many values each has
    choosers: tuple[Expr, ...]  # the variables that the choices depend on
    own: frozenset[Expr]  # the variables that run over the part

    @property
    def groups(self) -> int:
        return math.prod(self.choices.values())

    @property
    def is_inside(self) -> Expr:
        """The condition that the tensor has the chosen part."""
        return algebra.inside(list(self.choices), list(self.choices.values()))

    @property
    def group(self) -> Expr:
        """The number of the chosen part. All choices outside the tensor make one more group."""
        number = affine.flat_index(list(self.choices), list(self.choices.values()))
        return algebra.select(self.is_inside, number, affine.integer(self.groups))

    @property
    def lookups(self) -> set[int]:
        """The tensors that hold the choices, by their `order`, which rewriting leaves as it is."""
        return {access.value.order for access in reads(*self.choices)}

    def rows(self, value: Computed, used: Iterable[Expr]) -> list[Expr]:
        """List the variables that count rows: the choosers, and the used ones that the part ignores."""
        others = set(used) - self.own - {*self.choosers, ZERO}
        return [*self.choosers, *(var for var in value.variables if var in others)]

    def subscripts_in(self, group: Expr) -> tuple[Expr, ...]:
        """Give the subscripts for rows that are known to be of this group."""
        digits = affine.unflatten(group, list(self.choices.values()))
        known = dict(zip(self.choices, digits, strict=True))

        def subscript(e: Expr) -> Expr:
            if e.free.isdisjoint(self.choosers):
                return e
            radix, choice, rest = _split(e, self.choosers)
            return affine.combine((radix, known[choice]), (1, rest))

        return tuple(map(subscript, self.subscripts))


def routed_reads(stage: Stage) -> Iterator[tuple[Expr, Route]]:
    """Yield the reads in a reduction's term that are routed."""
    for access in reads(stage.body) if stage.reducer else ():
        if route := route_of(access.args, access.value.shape):
            yield access, route


def routes_in(value: Value) -> list[Route]:
    """List the routes that a reduction reads by, or the one that a scatter writes by."""
    if isinstance(value, Scatter):
        return [route] if (route := route_of(value.indices, value.shape)) else []
    return [route for _, route in routed_reads(value)] if isinstance(value, Stage) else []


def route_of(subscripts: Sequence[Expr], shape: Shape) -> Route | None:
    """Find how the subscripts choose a matrix, if they do."""
    # The variables are in the order of the lookup's own subscripts, so that all its users sort alike.
    choosers = tuple(e for e in walk(*reads(*subscripts)) if e.op is Op.VAR)
    choices: dict[Expr, int] = {}
    own: set[Expr] = set()
    for subscript, size in zip(subscripts, shape, strict=True):
        rest = subscript
        if not subscript.free.isdisjoint(choosers):
            radix, choice, rest = _split(subscript, choosers)
            if choice in choices or not choice.free.issubset(choosers) or size % radix != 0:
                return None
            choices[choice] = size // radix
        own |= rest.free
    # With only one axis, each row has a vector of its own, and there is nothing to reuse.
    is_routed = (
        not any(map(is_ragged, choices.values()))
        and choices
        and len(own) > 1
        and own.isdisjoint(choosers)
    )
    return Route(tuple(subscripts), choices, choosers, frozenset(own)) if is_routed else None


def _split(subscript: Expr, choosers: Sequence[Expr]) -> tuple[int, Expr, Expr]:
    """Find `(radix, choice, rest)` in a subscript such as `chosen[t] * width + o`."""
    if not subscript.free.issubset(choosers):
        terms, constant = affine.split(subscript)
        parts = ((c, affine.unsaturated(term) or term) for term, c in terms.items())
        if digits := affine.split_digits(affine.combine(*parts, constant=constant)):
            return digits[0], affine.saturated(digits[1]), digits[2]
    return 1, affine.saturated(subscript), ZERO
