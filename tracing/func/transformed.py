"""Makes a transformed function, and gives the same one again, so that its traces are not lost."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from ...base.errors import ArgumentError
from ...base.forks import fork_safe_lock
from ..function import Function, jit
from ..trace import current_trace
from ..trees import map_leaves

_MOST_KEPT = 32

_kept: OrderedDict[Hashable, Function[Any]] = OrderedDict()
_lock = fork_safe_lock()


def transformed(apply: Callable[..., Any], f: Callable[..., Any], *options: Any) -> Function[Any]:
    """Return the compiled function that runs `apply(f, *options, *args, **kwargs)`."""
    if not callable(f):
        raise ArgumentError(f"expected a function, but got a {type(f).__name__}")

    def made() -> Function[Any]:
        # A partial, and not a closure, so that a deep copy follows a method to its object's copy.
        applied = functools.partial(apply, f, *map_leaves(lambda x: x, options))
        return jit(functools.update_wrapper(applied, f, updated=()))

    if current_trace():
        return made()
    # An entry holds its function, so no other can have that `id`. A method is new at each look-up.
    key = apply, f if isinstance(f, types.MethodType) else id(f), repr(options)
    with _lock:
        function = _kept[key] = _kept.pop(key) if key in _kept else made()
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
    return function


def value_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Take apart what a user's function returned."""
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError("with has_aux=True, the function must return a pair (value, aux)")
    return result[0], result[1]
