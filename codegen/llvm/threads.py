"""The pool of threads that kernels run on.

It is not TVM's. That one belongs to the calling thread, so each Python thread gets workers of its
own, and shares them with the user's TVM code. It takes half of the CPUs and hangs in a forked child,
unless it is configured, which changes it for that code too and pins threads to CPUs.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import tvm

from ...base.forks import fork_safe_lock
from ...base.settings import setting
from ...schedules.machine import host, thread_count
from .borrowing import parallel_for
from .files import parsed

_DEFAULT_SPINS = 300_000


def _pool_module() -> Any:
    # An empty module has the lines that say which machine the code is for.
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(str(host().tvm_target()), "pool")
    code = files(__package__).joinpath("pool.ll").read_bytes()
    return parsed(str(empty.inspect_source("ll")).encode() + code)


class _Pool:
    def __init__(self) -> None:
        self._lock, self._is_child, self._launcher = fork_safe_lock(), False, 0
        self._forget_workers: Callable[[], None] = lambda: None
        os.register_at_fork(after_in_child=self._in_child)

    def launcher(self) -> int:
        """The address of the function that starts a parallel loop. The first call makes the threads."""
        with self._lock:
            if not self._launcher:
                spins = setting("TVM_THREAD_POOL_SPIN_COUNT", _DEFAULT_SPINS)
                module = _pool_module()
                # Never freed: the workers are still in its code while Python shuts down.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
                self._forget_workers = module["forget_workers"]
                threads = 1 if self._is_child else thread_count()
                self._launcher = module["start"](threads, spins, ctypes.addressof(parallel_for))
            return self._launcher

    def _in_child(self) -> None:
        self._is_child = True
        self._forget_workers()


launcher = _Pool().launcher
