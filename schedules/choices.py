"""The choices that a schedule makes. One function is both a default rule and a search space."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

Decisions = Mapping[str, int]
Options = Mapping[str, Sequence[int]]  # each choice's values, the default first

# Tuning records hold decisions by name. Raise this when a name comes to mean something else.
SPACE_VERSION = 1


@dataclass
class Choices:
    """Answers from `decisions`, or with the default, and remembers what could have been chosen."""

    decisions: Decisions = field(default_factory=dict)
    options: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the default comes first

    def pick(self, name: str, default: int, others: Iterable[int]) -> int:
        """Every option must give a correct kernel, in any combination with the other choices."""
        options = tuple(dict.fromkeys((int(default), *map(int, others))))
        if len(options) > 1:
            self.options.setdefault(name, options)
        decided = self.decisions.get(name, default)
        return decided if decided in options else default
