"""The choices that passes make. As in a schedule, one rule gives both the default and the search space."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..dsl.ir.fingerprint import fingerprint
from ..dsl.ir.values import Value

_LEAST_WORK = 1 << 12  # nothing smaller is worth a record


class Offer(NamedTuple):
    """A choice for one region, which a graph may have many of."""

    name: str
    options: tuple[int, ...]
    chosen: int
    orders: set[int]  # those of the values in all such regions


Pick = Callable[[str, Sequence[Value], int, Sequence[int]], int]  # such as `Regions.pick`


def is_region(key: str) -> bool:
    """Or else a record's key is a kernel's."""
    return "@" in key


@dataclass(frozen=True)
class Regions:
    """A region is a few values, known by what they compute from operands of which shapes.

    `decisions` has a number for some regions' keys. `offers`, if given, collects what could be chosen.
    """

    decisions: Mapping[str, int]
    offers: dict[str, Offer] | None = None

    @cached_property
    def _beginnings(self) -> set[str]:
        return {key.rpartition(":")[0] for key in self.decisions}

    def pick(self, name: str, values: Sequence[Value], default: int, others: Iterable[int]) -> int:
        """`values` lists operands first. Every option must give the same results, within rounding."""
        if self.offers is None and not self.decisions:
            return default
        beginning = f"{name}@{values[-1].size}"  # spares most regions their digest
        if self.offers is None and beginning not in self._beginnings:
            return default
        options = tuple(dict.fromkeys((int(default), *others)))
        if len(options) == 1 or all(getattr(v, "work", v.size) < _LEAST_WORK for v in values):
            return default
        given = list({x: None for value in values for x in value.operands if x not in values})
        key = f"{beginning}:{fingerprint(given, values)}"
        chosen = self._among(key, options)
        if self.offers is not None:
            offer = self.offers.setdefault(key, Offer(name, options, int(chosen), set()))
            offer.orders.update(value.order for value in values)
        return chosen

    def agrees_with(self, offers: Mapping[str, Offer]) -> bool:
        return all(self._among(key, own.options) == own.chosen for key, own in offers.items())

    def _among(self, key: str, options: Sequence[int]) -> int:
        return (
            decided if (decided := self.decisions.get(key, options[0])) in options else options[0]
        )


DEFAULTS = Regions({})
