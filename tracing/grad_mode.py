"""`no_grad` and its kin, which say whether what is computed passes a gradient on."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

from ..base.errors import ArgumentError
from .trace import current_trace

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

# None while gradients are on. Otherwise, an object that is new for each block that turned them off.
no_grad_block: ContextVar[object] = ContextVar("no_grad_block", default=None)
_outer_blocks: ContextVar[tuple[object, ...]] = ContextVar("outer_blocks", default=())


def is_grad_enabled() -> bool:
    """Tell whether gradients are on, as they are outside `no_grad`.

    >>> eg.is_grad_enabled(), eg.no_grad(eg.is_grad_enabled)()
    (True, False)
    """
    return no_grad_block.get() is None


class GradMode:
    """Turns gradients on or off, for a `with` block or for a function that it decorates."""

    def __init__(self, enabled: bool, is_users: bool = True) -> None:
        if type(enabled) is not bool:
            raise ArgumentError(f"a gradient mode is True or False, not {enabled!r}")
        self._enabled, self._is_users = enabled, is_users

    def __enter__(self) -> None:
        if self._enabled and self._is_users and (trace := current_trace()):
            trace.enables_gradients = True
        _outer_blocks.set((*_outer_blocks.get(), no_grad_block.get()))
        no_grad_block.set(None if self._enabled else object())

    def __exit__(self, *_: object) -> None:
        *outer, last = _outer_blocks.get()
        _outer_blocks.set(tuple(outer))
        no_grad_block.set(last)

    def __call__(self, f: Decorated) -> Decorated:
        mode = GradMode(self._enabled, self._is_users)

        def call(*args: Any, **kwargs: Any) -> Any:
            with mode:
                return f(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            send, sent = mode(f(*args, **kwargs).send), None
            try:
                while True:
                    sent = yield send(sent)
            except StopIteration as stop:
                return stop.value

        wrapper = generate if inspect.isgeneratorfunction(f) else call
        return cast(Decorated, functools.wraps(f, updated=())(wrapper))


# For a transformation's own use. Unlike after `enable_grad`, its caller's `no_grad` holds for the results.
differentiating = GradMode(True, is_users=False)


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(f: Decorated) -> Decorated: ...
def no_grad(f: Decorated | None = None) -> GradMode | Decorated:
    """Make a block, or a decorator, whose results are constants to every gradient.

    >>> w = nn.Parameter([1.0])
    >>> with eg.no_grad():
    ...     (w * 2).requires_grad
    False
    """
    return GradMode(False) if f is None else GradMode(False)(f)


@overload
def enable_grad() -> GradMode: ...
@overload
def enable_grad(f: Decorated) -> Decorated: ...
def enable_grad(f: Decorated | None = None) -> GradMode | Decorated:
    """Make a block, or a decorator, that turns gradients on again inside `no_grad`.

    >>> with eg.no_grad(), eg.enable_grad():
    ...     eg.is_grad_enabled()
    True
    """
    return GradMode(True) if f is None else GradMode(True)(f)


@overload
def inference_mode(mode: bool = True) -> GradMode: ...
@overload
def inference_mode(mode: Decorated) -> Decorated: ...
def inference_mode(mode: bool | Decorated = True) -> GradMode | Decorated:
    """Do as `no_grad` does, unless `mode` is False.

    >>> with eg.inference_mode():
    ...     eg.is_grad_enabled()
    False
    """
    return no_grad(mode) if callable(mode) else GradMode(not mode)


class set_grad_enabled(GradMode):
    """Turn gradients on or off: from now on, or for a `with` block.

    >>> with eg.set_grad_enabled(False):
    ...     eg.is_grad_enabled()
    False
    """

    def __init__(self, mode: bool) -> None:
        super().__init__(mode)
        self._before = no_grad_block.get()
        no_grad_block.set(None if mode else object())

    def __enter__(self) -> None:
        no_grad_block.set(self._before)
        super().__enter__()

    def __call__(self, f: Decorated) -> Decorated:
        no_grad_block.set(self._before)
        return super().__call__(f)
