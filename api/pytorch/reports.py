"""Says what the `torch.compile` backend has left to PyTorch, and why."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_GRAPHS = 4096


class Fallback(NamedTuple):
    """A call that runs in PyTorch. `line` is the user's, as in a traceback."""

    operator: str
    reason: str
    line: str


@dataclass
class GraphReport:
    programs: set[int] = field(default_factory=set)
    fallbacks: dict[object, Fallback] = field(default_factory=dict)  # by node


_graphs: deque[GraphReport] = deque(maxlen=_MOST_GRAPHS)


def new_report() -> GraphReport:
    _graphs.append(report := GraphReport())
    return report


@dataclass(frozen=True)
class BackendReport:
    """How many graphs Dynamo has made, how many programs those became, and the calls between them."""

    graphs: int
    programs: int
    fallbacks: list[Fallback]

    def __str__(self) -> str:
        lines = [
            f"graphs: {self.graphs}; programs: {self.programs}; calls left to PyTorch: {len(self.fallbacks)}"
        ]
        for (operator, reason, line), count in Counter(self.fallbacks).most_common():
            lines += [
                f"{count} x {operator}: {reason}",
                *(f"  {text}" for text in line.splitlines()),
            ]
        return "\n".join(lines)


def backend_report(clear: bool = False) -> BackendReport:
    """Report on the graphs that `torch.compile(..., backend="eingrad")` has run. `clear` then forgets them.

    >>> report = eg.backend_report(clear=True)
    >>> print(eg.backend_report())
    graphs: 0; programs: 0; calls left to PyTorch: 0
    """
    graphs = list(_graphs)
    if clear:
        _graphs.clear()
    fallbacks = [fallback for graph in graphs for fallback in graph.fallbacks.values()]
    return BackendReport(len(graphs), sum(len(graph.programs) for graph in graphs), fallbacks)
