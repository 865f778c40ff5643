"""`checkpoint`: a function whose intermediates are computed again for the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..base.errors import ArgumentError
from ..dsl.ir.values import Checkpoint, new_scope
from .function import jit

Params = ParamSpec("Params")
Result = TypeVar("Result")


def checkpoint(f: Callable[Params, Result]) -> Callable[Params, Result]:
    """Make a function like `f` that keeps only what it reads, and runs again for the backward pass.

    The second run has the same random draws, and none of the first one's writes. Outside `jit`, `f` is
    compiled, as if it were under `jit` itself.

    >>> block = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4))
    >>> eg.checkpoint(block)(eg.ones(2, 4)).sum().backward()
    >>> block[0].weight.grad.shape
    (64, 4)
    """
    if not callable(f):
        raise ArgumentError(f"checkpoint takes a function, not a {type(f).__name__}")

    @functools.wraps(f, updated=())
    def checkpointed(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        result: Result = _recomputed(f, *args, **kwargs)
        return result

    return checkpointed


@jit
def _recomputed(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with new_scope(Checkpoint):
        return f(*args, **kwargs)
