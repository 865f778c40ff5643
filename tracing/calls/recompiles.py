"""Warns, once, about a function that is traced again and again."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ...base.origin import Origin, here
from ..tensor import Tensor
from .arguments import Arguments
from .naming import leaves_by_name

_PATIENCE = 16  # traces
_NO_ARGUMENT = ""


class RecompileWarning(UserWarning):
    """Warns that a function keeps being compiled again, and names the argument or state at fault.

    >>> import warnings
    >>> scaled = eg.jit(lambda x, name: x * len(name))
    >>> with warnings.catch_warnings(action="error", category=eg.RecompileWarning):
    ...     for number in range(20):
    ...         y = scaled(eg.ones(2), f"run {number}")
    Traceback (most recent call last):
    eingrad...RecompileWarning: ... its argument name keeps changing; ...
    """


class Recompiles:
    """Counts one function's traces, and what changed from each to the next."""

    def __init__(self, f: Callable[..., Any], name: str) -> None:
        self._f, self._name, self._count = f, name, 0
        self._state = ""
        self._last: dict[str, Hashable] = {}
        self._changes: Counter[str] = Counter()

    def note(self, arguments: Arguments, state: object, pinned_at: Origin | None) -> None:
        """Call this for each new trace, with the name of the `state` that has changed, if any has.

        `pinned_at` is a line that has needed the value of a size.
        """
        self._pinned_at = pinned_at
        self._count += 1
        self._state = f" ({state})" if isinstance(state, str) else ""
        if self._count > _PATIENCE:
            return
        now = dict(self._by_name(arguments))
        if self._count > 1:
            changed = [name for name in now | self._last if now.get(name) != self._last.get(name)]
            self._changes.update(changed or [_NO_ARGUMENT])
        self._last = now
        if self._count == _PATIENCE:
            self._last, origin = {}, here()
            message = f"{self._name} has been compiled {_PATIENCE} times: {self._cause(now)}"
            warnings.warn_explicit(message, RecompileWarning, origin.file, origin.line)

    def _by_name(self, arguments: Arguments) -> Iterator[tuple[str, Hashable]]:
        for name, structure, positions in leaves_by_name(self._f, arguments.structure):
            yield name, (structure, *(arguments.kinds[position] for position in positions))

    def _cause(self, now: dict[str, Any]) -> str:
        ((name, _),) = self._changes.most_common(1)
        if name == _NO_ARGUMENT:
            return (
                "its Python depends on the value of a float argument, or on a global, closure variable or "
                f"attribute{self._state} that keeps changing; pass it as an argument, and use it "
                "only in tensor code"
            )
        if self._pinned_at:
            return (
                f"its argument {name} keeps changing, and this line needs the value of a size; use "
                f"x.shape and tensor code there, or pad to a few sizes{self._pinned_at.quote()}"
            )
        if all(isinstance(kind, tuple) and kind[0] is Tensor for kind in now.get(name, ())[1:]):
            return f"the shape or type of its argument {name} keeps changing"
        return f"its argument {name} keeps changing; pass a number that varies as a float or a 0-d tensor"
