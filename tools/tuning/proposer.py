"""Holds the search for one kernel. It runs in a worker process, as a batch can take any time."""

from __future__ import annotations

from collections.abc import Sequence

from ...codegen.cache import Request
from ...schedules.families import options_of
from ...schedules.machine import Cpu, host
from ...schedules.records import OURS, STOCK, Record, Variant


class Proposer:
    def __init__(self) -> None:
        from ...schedules import search  # noqa: F401  (loads TVM while the other worker starts too)

    def open(self, request: Request, space: str, batch: int) -> bool:
        """False if there is nothing to choose. A CPU kernel with no choices gets TVM's space."""
        from ...codegen.llvm.te import has_te_form, te_function
        from ...schedules.search import FamilySearch, Search, StockSearch

        kernel, machine = request.kernel, request.machine
        options = options_of(kernel, machine, dict(request.aliases))
        self._search: Search
        self._space = space if options else STOCK
        if self._space == OURS:
            self._search = FamilySearch(options, host(), batch)
        elif isinstance(machine, Cpu) and has_te_form(kernel):
            self._search = StockSearch(te_function(kernel), machine, 4 * batch)
        else:
            return False
        return True

    def propose(self, measured: Sequence[Record]) -> list[Variant]:
        self._search.learn([record for record in measured if record.variant.space == self._space])
        return self._search.propose()
