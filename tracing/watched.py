"""How eingrad's own objects tell a trace what it depends on. `state/` does the rest."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, Protocol, Self


class Listener(Protocol):
    """Hears, during a trace, what is done with the objects that are `Watched`."""

    def made(self, x: object) -> None: ...

    def read(self, x: Watched, name: str, module: object) -> None:
        """By code in the module of that name."""

    def read_field(self, x: object, name: str) -> None:
        """Of a backing or a view."""

    def will_write(self, x: object, name: str) -> None: ...

    def expect(self, read: Callable[[], object], value: object) -> None: ...

    def reads_later(self, read: Callable[[], object]) -> None: ...


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def assume(read: Callable[[], Any]) -> Any:
    """Return `read()`. In a trace, that trace then serves only calls at which it gives the same."""
    value = read()
    if (listening := listener.get()) is not None:
        listening.expect(read, value)
    return value


def will_write(x: object, name: str) -> None:
    """Announce a write to an attribute. In a trace, each call will then set it as the trace does."""
    if (listening := listener.get()) is not None:
        listening.will_write(x, name)


class Watched:
    """An object that reports its use to a trace, since eingrad's own code is not searched for that.

    A trace depends on the attributes that were read, and on what is inside them. But the class
    itself answers for the insides of those that are private, or among its `_self_guarded`.
    """

    __slots__ = ("__dict__", "__weakref__")
    _self_guarded: ClassVar[tuple[str, ...]] = ()
    _is_plain: ClassVar[bool] = False  # it hides nothing, so a trace for one serves another like it

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        if (listening := listener.get()) is not None:
            listening.made(made)
        return made

    def __getattribute__(self, name: str) -> Any:
        if (listening := listener.get()) is not None:
            listening.read(self, name, sys._getframe(1).f_globals.get("__name__"))
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        will_write(self, name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        will_write(self, name)
        object.__delattr__(self, name)
