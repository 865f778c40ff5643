"""What the parts of the table of ATen's operators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Table(dict[str, Function]):
    """Functions that take ATen's arguments, by the operator's name, which covers all of its overloads."""

    def implements(self, *names: str) -> Callable[[Function], Function]:
        def register(f: Function) -> Function:
            self.update(dict.fromkeys(names, f))
            return f

        return register
