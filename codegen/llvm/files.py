"""TVM hands LLVM's code in and out only by path. These paths are on no disk, which could be full."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import threading
from typing import IO, Any

import tvm

_MOST_OBJECT_BYTES = 64 << 20  # hundreds of times the largest kernel


def _path_of(file: IO[bytes]) -> str:
    return f"{'/proc/self/fd' if sys.platform == 'linux' else '/dev/fd'}/{file.fileno()}"


def parsed(ir: bytes) -> Any:
    """A module from LLVM IR. It goes through a pipe, where no limit on the size of files applies."""

    def send() -> None:
        with contextlib.suppress(BrokenPipeError), open(inlet, "wb") as file:
            file.write(ir)

    outlet, inlet = os.pipe()
    sender = threading.Thread(target=send)
    sender.start()
    try:
        with open(outlet, "rb") as file:
            return tvm.get_global_func("ffi.Module.load_from_file.ll")(_path_of(file), "ll")
    finally:
        sender.join()


def object_code(module: Any) -> bytes:
    """LLVM ends the process if a write fails, so this raises `OSError` wherever one might."""
    with _scratch_file() as file:
        file.truncate(_MOST_OBJECT_BYTES)  # refused if files may not be so large
        file.truncate(0)
        module.write_to_file(_path_of(file), "o")
        file.seek(0)
        return file.read()


def _scratch_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("kernel"), "w+b")
    if shutil.disk_usage(tempfile.gettempdir()).free < _MOST_OBJECT_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return tempfile.TemporaryFile()
