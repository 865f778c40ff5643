"""Sets up TVM's pool of threads, and makes it safe to fork."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
from typing import Any

from ..schedules.machine import thread_count

_THREAD_LOCAL_SEGMENT = 7


class _Segment(ctypes.Structure):
    """Elf64_Phdr."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("kind", "flags")),
        *(
            (name, ctypes.c_uint64)
            for name in ("offset", "address", "physical", "stored", "size", "alignment")
        ),
    )


class _Library(ctypes.Structure):
    """dl_phdr_info."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("segments", ctypes.POINTER(_Segment)),
        ("count", ctypes.c_uint16),
        *((name, ctypes.c_uint64) for name in ("loads", "unloads", "module")),
        ("thread_locals", ctypes.c_void_p),
    )


def set_up() -> None:
    # Left alone, TVM takes half of the CPUs, and pins threads to CPUs that the process may not use.
    os.environ.update(TVM_NUM_THREADS=str(thread_count()), TVM_BIND_THREADS="0")
    os.register_at_fork(after_in_child=_in_child)


def _in_child() -> None:
    """It has the pool but not its threads, and would wait for them forever."""
    os.environ.update(TVM_NUM_THREADS="1")  # with which a kernel runs where it is called
    if sys.platform == "linux":
        atexit.register(_forget_pool)


def _forget_pool() -> None:
    """The pool is a thread-local, whose destructor waits for its threads as the process exits.

    TVM has no call that drops it. Its thread-locals all begin as zeros, so this puts them back.
    """

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def visit(found: Any, *_: object) -> int:
        library = found.contents
        if library.name.endswith(b"/libtvm_runtime.so") and library.thread_locals:
            for segment in library.segments[: library.count]:
                if segment.kind == _THREAD_LOCAL_SEGMENT and not segment.stored:
                    ctypes.memset(library.thread_locals, 0, segment.size)
        return 0

    ctypes.CDLL(None).dl_iterate_phdr(visit, None)
