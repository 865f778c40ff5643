"""Compiled kernels, kept in memory while they are in use and on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from ..base.contexts import set_to
from ..base.forks import delaying_forks, fork_safe_lock
from ..dsl.ir.expr import collector_paused
from ..dsl.ir.kernel import Kernel
from ..schedules.machine import Machine, thread_count
from ..schedules.records import DEFAULT, Variant
from .backend import Backend, Binary
from .backends import backend_for
from .identity import compiler_digest

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Request:
    """Everything that a kernel's code depends on."""

    kernel: Kernel
    machine: Machine
    variant: Variant = DEFAULT
    aliases: tuple[tuple[int, int], ...] = ()  # (output, input) argument numbers that share memory
    shifted: Kernel | None = None  # what to compile in its place, as `Job` has it
    is_pinned: bool = False  # the variant is a user's, and no record's

    @property
    def code(self) -> Kernel:
        return self.shifted or self.kernel

    @cached_property
    def key(self) -> str:
        compiler = compiler_digest(self.machine.kind)
        parts = self.code.key, self.machine, self.variant, self.aliases, compiler
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


_in_use: weakref.WeakValueDictionary[str, Binary] = weakref.WeakValueDictionary()
_in_use_lock = fork_safe_lock()
_given_up: set[str] = set()  # the keys of requests whose variant cannot be built
_progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)


def compile_progress(report: Callable[[int, int], None]) -> contextlib.AbstractContextManager[None]:
    """Call `report(done, total)` as each program's kernels are compiled.

    A kernel that is read from the cache on disk counts, and one that is already in use does not.

    >>> with eg.compile_progress(lambda done, total: print(f"{done} of {total}")):
    ...     program = eg.jit(lambda x: x * 1.375).compile(eg.ones(7))
    1 of 1
    """
    return set_to(_progress, report)


def on_all_cores(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Do the work for each item in a pool of threads, and report it to `compile_progress`."""
    # One more than there are cores, as each waits now and then for the linker or for Python's lock.
    pool, report = ThreadPoolExecutor(thread_count() + 1), _progress.get()
    try:
        futures = [pool.submit(work, item) for item in items]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            if report:
                report(done, len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def as_built(request: Request) -> Request:
    """What `binaries` builds for it. A bad record must not stop a program, so that may be the default."""
    return replace(request, variant=DEFAULT) if request.key in _given_up else request


@collector_paused()
def binaries(requests: Sequence[Request]) -> list[Binary]:
    """Compile each distinct kernel once, on all cores."""
    requests = list(map(as_built, requests))
    # The longest to compile go first, so that no core is left with one at the end.
    by_key = {r.key: r for r in sorted(requests, key=lambda r: -len(r.kernel.stages))}
    found = _in_use_or(by_key, lambda key: _prepared(by_key[key]))
    if failed := by_key.keys() - found.keys():
        _given_up.update(failed)
        return binaries(requests)
    return [found[request.key] for request in requests]


def cached_binaries(keys: Sequence[str], machine: Machine) -> list[Binary] | None:
    """Those of these requests, if each is in use or on the disk."""
    found = _in_use_or(dict.fromkeys(keys), backend_for(machine).fetch)
    return [found[key] for key in keys] if found.keys() >= set(keys) else None


def _in_use_or(keys: Collection[str], get: Callable[[str], Binary | None]) -> dict[str, Binary]:
    """The binaries that are in use, and those that `get`, on all cores, has for the other keys."""
    with _in_use_lock:
        found = {key: binary for key in keys if (binary := _in_use.get(key))}
    missing = [key for key in keys if key not in found]
    others = zip(missing, on_all_cores(get, missing), strict=True)
    found.update({key: binary for key, binary in others if binary})
    with _in_use_lock:
        _in_use.update(found)
    return found


def _prepared(request: Request) -> Binary | None:
    """Fetch it from the disk, or compile and store it. Gives None if its variant is of no use."""
    backend = backend_for(request.machine)
    try:
        binary: Binary | None = backend.fetch(request.key)
        if not binary and _is_applicable(request):
            binary = backend.store(compiled(request), request.key)
    except Exception:  # whatever a bad record makes TVM raise
        if request.variant == DEFAULT:
            raise
        return None
    return binary


def _is_applicable(request: Request) -> bool:
    """A schedule passes over decisions that it does not offer, and some must be left."""
    backend, variant = backend_for(request.machine), request.variant
    if variant.trace or not variant.decisions:
        return backend.has_stock_space or not variant.trace
    options = backend.search_space(request.kernel, dict(request.aliases))
    return any(choice in options.get(name, ()) for name, choice in variant.decisions)


@delaying_forks()
def compiled(request: Request) -> Binary:
    """Compile afresh, and keep nothing."""
    backend: Backend[Binary] = backend_for(request.machine)
    return backend.compile(request.code, request.variant, dict(request.aliases), request.key)
