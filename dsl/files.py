"""Where eingrad keeps its files, and how it writes them."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    return Path(os.environ.get("EINGRAD_CACHE_DIR") or platformdirs.user_cache_path("eingrad"))


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one, never a part. `durable` survives a power cut too."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
