"""The files of the kernel cache: code, and then a line that describes it and proves it whole."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from ..dsl.files import cache_directory, write_atomically

_TRAILER = b"\n; eingrad "  # a comment to LLVM, and past the end to a linker


def kernel_directory() -> Path:
    return cache_directory() / "kernels"


def sealed(key: str, code: bytes, details: list[Any]) -> bytes:
    return code + _TRAILER + json.dumps([*details, _checksum(key, details, code)]).encode()


def unsealed(key: str, path: Path) -> tuple[bytes, list[Any]] | None:
    """The code and its details; None if the file is missing, damaged, or sealed for another key."""
    try:
        code, _, trailer = path.read_bytes().rpartition(_TRAILER)
        *details, checksum = json.loads(trailer)
    except (OSError, ValueError, TypeError):
        return None
    return (code, details) if checksum == _checksum(key, details, code) else None


def store(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next run time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, content, durable=False)


def _checksum(key: str, details: list[Any], code: bytes) -> str:
    return hashlib.sha256(f"{key}{json.dumps(details)}".encode() + code).hexdigest()
