"""Compiled kernels, kept in memory while they are in use and on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from ..dsl.files import cache_directory, write_atomically
from ..dsl.kernel import Kernel
from ..schedules.machine import Machine, host, thread_count
from ..schedules.records import DEFAULT, Variant
from .binary import LIBRARY, LLVM_IR, Binary


@dataclass(frozen=True)
class Request:
    """Everything that a kernel's code depends on."""

    kernel: Kernel
    machine: Machine
    variant: Variant = DEFAULT
    aliases: tuple[tuple[int, int], ...] = ()  # (output, input) argument numbers that share memory

    @cached_property
    def key(self) -> str:
        parts = (self.kernel.key, self.machine, self.variant, self.aliases, _compiler_digest())
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def _compiler_digest() -> str:
    """Changes with TVM's version, and with any edit to the code that generates kernels."""
    from .. import dsl, schedules
    from . import build

    digest = hashlib.sha256(build.VERSION.encode())
    for module in (dsl, schedules, build):
        for path in sorted(Path(str(module.__file__)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_in_use: weakref.WeakValueDictionary[str, Binary] = weakref.WeakValueDictionary()
_in_use_lock = threading.Lock()
_progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def compile_progress(report: Callable[[int, int], None]) -> Iterator[None]:
    """Call `report(done, total)` as each program's kernels are compiled."""
    token = _progress.set(report)
    try:
        yield
    finally:
        _progress.reset(token)


def binaries(requests: Sequence[Request]) -> list[Binary]:
    """Compile each distinct kernel once, on all cores."""
    with _in_use_lock:
        found = {r.key: binary for r in requests if (binary := _in_use.get(r.key))}
    missing = {request.key: request for request in requests if request.key not in found}

    def prepare(request: Request) -> Binary:
        binary = _from_disk(request) or _stored(request)
        if request.machine == host():
            _ = binary.function
        return binary

    if missing:
        pool, report = ThreadPoolExecutor(min(thread_count(), len(missing))), _progress.get()
        try:
            futures = {pool.submit(prepare, request): key for key, request in missing.items()}
            for done, future in enumerate(as_completed(futures), 1):
                found[futures[future]] = future.result()
                if report:
                    report(done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
        with _in_use_lock:
            _in_use.update(found)
    return [found[request.key] for request in requests]


def kernel_directory() -> Path:
    return cache_directory() / "kernels"


def _from_disk(request: Request) -> Binary | None:
    paths = (kernel_directory() / f"{request.key}{suffix}" for suffix in (LIBRARY, LLVM_IR))
    return next(filter(None, (Binary.from_file(request.key, path) for path in paths)), None)


def compiled(request: Request) -> Binary:
    """Compile afresh, and keep nothing."""
    from . import build

    if request.variant.trace:
        return Binary(
            build.build_stock(request.kernel, request.machine, request.variant.trace), 0, "stock"
        )
    decisions, aliases = dict(request.variant.decisions), dict(request.aliases)
    module, loops = build.build(request.kernel, request.machine, decisions, aliases)
    return Binary(module, loops.workspace_bytes, loops.family)


def compiled_or_default(request: Request) -> Binary:
    """A bad record must not stop a program."""
    try:
        return compiled(request)
    except Exception:
        if request.variant == DEFAULT:
            raise
        return compiled(replace(request, variant=DEFAULT))


def _stored(request: Request) -> Binary:
    binary = compiled_or_default(request)
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next run time
        kernel_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        suffix, content = binary.as_file(request.key, link=request.machine == host())
        path = kernel_directory() / f"{request.key}{suffix}"
        write_atomically(path, content, durable=False)
        # The library takes a fraction of the memory that LLVM would hold on to.
        return (suffix == LIBRARY and Binary.from_file(request.key, path)) or binary
    return binary
