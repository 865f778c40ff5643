"""The files of the kernel cache: code, and then a line that describes it and proves it whole."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ..base.files import write_to_cache
from ..base.settings import cache_directory, setting

_TRAILER = b"\n; eingrad "  # a comment to LLVM, and past the end to a linker
_DEFAULT_MIB = 512
_SLACK = 16  # trimming leaves this part of the limit free, so that it is seldom needed
_room: dict[Path, int] = {}  # the bytes that this process may add before it looks again


def kernel_directory() -> Path:
    return cache_directory() / "kernels"


def sealed(key: str, code: bytes, details: list[Any]) -> bytes:
    return code + _TRAILER + json.dumps([*details, _checksum(key, details, code)]).encode()


def _is_private(folder: Path) -> bool:
    """What is in it will be run, so nobody else may be able to write there."""
    status = folder.stat()
    if status.st_uid != os.getuid():
        return False
    if status.st_mode & 0o077:
        # Someone may have written to it already.
        if status.st_mode & 0o022:
            for path in folder.iterdir():
                if path.lstat().st_uid != os.getuid():
                    path.unlink()
        folder.chmod(0o700)
    return True


def unsealed(key: str, path: Path) -> tuple[bytes, list[Any]] | None:
    """The code and its details; None if the file is missing, damaged, or sealed for another key."""
    try:
        if not _is_private(path.parent):
            return None
        code, _, trailer = path.read_bytes().rpartition(_TRAILER)
        *details, checksum = json.loads(trailer)
    except (OSError, ValueError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that what is in use is the last to go
    return (code, details) if checksum == _checksum(key, details, code) else None


def store(path: Path, content: bytes) -> None:
    limit = setting("EINGRAD_CACHE_MIB", _DEFAULT_MIB) << 20
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next run time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent):
            return
        write_to_cache(path, content)
        _room[path.parent] = _room.get(path.parent, 0) - len(content)
        if _room[path.parent] < 0:
            _room[path.parent] = limit // _SLACK
            _trim(path.parent, limit - limit // _SLACK)


def _trim(folder: Path, kept_bytes: int) -> None:
    """Delete what was used longest ago. Other processes may be doing the same."""
    files = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        if (kept_bytes := kept_bytes - size) < 0:
            path.unlink(missing_ok=True)


def _checksum(key: str, details: list[Any], code: bytes) -> str:
    return hashlib.sha256(f"{key}{json.dumps(details)}".encode() + code).hexdigest()
