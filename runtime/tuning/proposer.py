"""Holds the search for one kernel. It runs in a worker process, as a batch can take any time."""

from __future__ import annotations

from collections.abc import Sequence

from ...codegen.cache import Request
from ...schedules.choices import Choices
from ...schedules.cpu import schedule
from ...schedules.records import OURS, STOCK, Record, Variant


class Proposer:
    def __init__(self) -> None:
        from ...schedules import search  # noqa: F401  (loads TVM while the other worker starts too)

    def open(self, request: Request, space: str, batch: int) -> bool:
        """False if there is nothing to choose. A kernel whose family has no choices gets TVM's space."""
        from ...codegen.te import has_te_form, te_function
        from ...schedules.search import FamilySearch, Search, StockSearch

        kernel, machine, choices = request.kernel, request.machine, Choices()
        schedule(kernel, machine, choices, dict(request.aliases))
        self._search: Search
        self._space = space if choices.options else STOCK
        if self._space == OURS:
            self._search = FamilySearch(choices.options, machine, batch)
        elif has_te_form(kernel):
            self._search = StockSearch(te_function(kernel), machine, 4 * batch)
        else:
            return False
        return True

    def propose(self, measured: Sequence[Record]) -> list[Variant]:
        self._search.learn([record for record in measured if record.variant.space == self._space])
        return self._search.propose()
