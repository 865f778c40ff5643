"""Lets one thread fork while others trace, compile or run.

A child has only the thread that forked, so whatever another thread held would stay held for ever.
Our own locks are freed in the child. Those of TVM, LLVM and the import system cannot be, so a fork
waits until no other thread can be holding one.
"""

from __future__ import annotations

# These two take a lock before a fork, and the hook that was registered last runs first. So ours
# waits while their locks are still free for the threads that it waits for.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock, which a child finds free if another thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


_entrance = threading.RLock()  # held by a fork, so that work that keeps coming cannot starve it
_delaying: dict[int, threading.Lock] = {}  # each is held until its thread is done


@contextmanager
def delaying_forks() -> Iterator[None]:
    """A fork in another thread waits for this. So run no user's code inside, nor wait for ours."""
    thread, done = threading.get_ident(), threading.Lock()
    if thread in _delaying:
        yield
        return
    with done:
        try:
            with _entrance:
                _delaying[thread] = done
            yield
        finally:
            _delaying.pop(thread, None)


def _before_fork() -> None:
    _entrance.acquire()
    for thread, done in _delaying.copy().items():
        if thread != threading.get_ident():
            with done:
                pass


def _in_child() -> None:
    _entrance.release()
    _delaying.clear()
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Until Python 3.12, each has one lock for all instances."""
    for name, module in sys.modules.copy().items():
        if name.startswith(("eingrad.", "networkx.classes.")):
            for kind in vars(module).values():
                for member in vars(kind).values() if issubclass(type(kind), type) else ():
                    if type(member) is cached_property:
                        vars(member)["lock"] = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=_entrance.release, after_in_child=_in_child
)
