"""Holds the search for one kernel. It runs in a worker process, as a batch can take any time."""

from __future__ import annotations

from collections.abc import Sequence

from ...codegen.backends import backend_for
from ...codegen.cache import Request
from ...schedules.choices import Options
from ...schedules.machine import host
from ...schedules.records import OURS, STOCK, Record, Variant


class Proposer:
    def __init__(self) -> None:
        from ...schedules import search  # noqa: F401  (loads TVM while the other worker starts too)

    def open(self, request: Request, space: str, batch: int) -> Options | None:
        """Start on a kernel, and give our space for it; None if there is nothing to choose.

        One with no choices gets TVM's space.
        """
        from ...schedules.search import FamilySearch, Search

        backend = backend_for(request.machine)
        options = backend.search_space(request.kernel, dict(request.aliases))
        self._space = space if options else STOCK
        if self._space == OURS:
            self._search: Search = FamilySearch(options, host(), batch)
        elif stock := backend.stock_search(request.kernel, 4 * batch):
            self._search = stock
        else:
            return None
        return options if self._space == OURS else {}

    def propose(self, measured: Sequence[Record]) -> list[Variant]:
        self._search.learn([record for record in measured if record.variant.space == self._space])
        return self._search.propose()
