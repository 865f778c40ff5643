"""Compiled kernels, kept in memory while they are in use and on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..dsl.files import cache_directory, write_atomically
from ..dsl.kernel import Kernel
from ..schedules.machine import Machine, thread_count
from ..schedules.records import DEFAULT, Variant

_HEADER = "; eingrad "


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


@dataclass(eq=False)
class Binary:
    module: Any
    workspace_bytes: int
    family: str

    @cached_property
    def function(self) -> Callable[[int], None]:
        """Takes the address of a table of addresses: the arguments', and then the workspace's."""
        from . import build

        function: Callable[[int], None] = build.entry_of(self.module)
        return function

    def source(self) -> str:
        return str(self.module.inspect_source("ll"))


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


def binaries(requests: Sequence[Request], runnable: bool = True) -> list[Binary]:
    """Compile each distinct kernel once, on all cores."""
    with _in_use_lock:
        found = {r.key: binary for r in requests if (binary := _in_use.get(r.key))}
    missing = {request.key: request for request in requests if request.key not in found}

    def prepare(request: Request) -> Binary:
        binary = _from_disk(request) or _stored(request)
        if runnable:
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


def _path(request: Request) -> Path:
    return kernel_directory() / f"{request.key}.ll"


def _checksum(key: str, details: Any, code: str) -> str:
    return hashlib.sha256(f"{key}{details}{code}".encode()).hexdigest()


def _from_disk(request: Request) -> Binary | None:
    """None if the file is missing or damaged; it is then simply compiled again."""
    from . import build

    try:
        header, _, code = _path(request).read_text().partition("\n")
        *details, checksum = json.loads(header.removeprefix(_HEADER))
        if checksum != _checksum(request.key, details, code):
            return None
        return Binary(build.load(os.fspath(_path(request))), *details)
    except (OSError, ValueError, TypeError, RuntimeError):
        return None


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


def _stored(request: Request) -> Binary:
    try:
        binary = compiled(request)
    except Exception:
        if request.variant == DEFAULT:
            raise
        binary = compiled(replace(request, variant=DEFAULT))  # a bad record must not stop a program
    details, code = [binary.workspace_bytes, binary.family], binary.source()
    header = json.dumps([*details, _checksum(request.key, details, code)])
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next run time
        kernel_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(_path(request), f"{_HEADER}{header}\n{code}".encode(), durable=False)
    return binary
