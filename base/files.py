"""Writes files so that a crash or a full disk leaves the old content whole."""

from __future__ import annotations

import contextlib
import glob
import os
import uuid
from pathlib import Path

import psutil


def partial_files(path: Path) -> list[Path]:
    """The writes to `path` that are under way, or whose process was killed."""
    names = glob.glob(f".{glob.escape(path.name)}.*.partial", root_dir=path.parent)
    return [path.with_name(name) for name in names if name.count(".") == path.name.count(".") + 3]


def _is_abandoned(partial: Path) -> bool:
    try:
        writer = psutil.Process(int(partial.name.split(".")[-2].split("-")[0]))
        # A process that began later only has the writer's number. Its start is known to a second.
        is_another = writer.create_time() > partial.stat().st_mtime + 1
        return bool(is_another or writer.status() == psutil.STATUS_ZOMBIE)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        return True
    except psutil.AccessDenied:
        return False


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one, never a part. `durable` survives a power cut too."""
    for leftover in partial_files(path):
        with contextlib.suppress(OSError):
            if _is_abandoned(leftover):
                leftover.unlink()
    partial = path.with_name(f".{path.name}.{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
