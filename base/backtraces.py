"""Takes half a second out of TVM's import, by doing that part on another core beforehand.

The import raises a C++ error, and catches it. The first such error indexes the symbols of every library
in the process, PyTorch's among them, while it holds Python's lock.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import importlib.util
from functools import cache
from pathlib import Path

from .forks import delaying_forks


@cache
def prepare_for_tvm() -> None:
    """Returns at once. The thread runs none of the user's code, so `threading` need not count it."""
    _thread.start_new_thread(_take_backtrace, ())


@delaying_forks()
def _take_backtrace() -> None:
    # To import tvm_ffi would import PyTorch. Where its library has another name, TVM just takes longer.
    if (package := importlib.util.find_spec("tvm_ffi")) and package.origin:
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(str(Path(package.origin).with_name("lib") / "libtvm_ffi.so"))
            library.TVMFFIBacktrace(None, 0, None, 1)
