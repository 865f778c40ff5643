"""Writes files so that a crash or a full disk leaves the old content whole."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

Chunk = bytes | memoryview

_PARTIAL = re.compile(r"\..+\.\d+-[0-9a-f]{32}\.partial")


def partial_files(path: Path) -> list[Path]:
    """The writes to `path` that are under way, or whose process was killed."""
    names = glob.glob(f".{glob.escape(path.name)}.*.partial", root_dir=path.parent)
    return [path.with_name(name) for name in names if name.count(".") == path.name.count(".") + 3]


def _partial_files_in(folder: Path) -> list[Path]:
    """Likewise, the writes to any file of a folder."""
    return [path for path in folder.glob(".*.partial") if _PARTIAL.fullmatch(path.name)]


def _partial_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}-{uuid.uuid4().hex}.partial")


def _remove_abandoned(partials: Iterable[Path]) -> None:
    for leftover in partials:
        with contextlib.suppress(OSError):
            if _is_abandoned(leftover):
                leftover.unlink()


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


def write_atomically(path: Path, content: bytes | Iterable[Chunk], durable: bool = True) -> None:
    """Readers see the old file or the new one, never a part. `durable` survives a power cut too."""
    _remove_abandoned(partial_files(path))
    _replace(path, content, durable)


def write_to_cache(path: Path, content: bytes) -> None:
    """Likewise, with no search for what a kill has left: a cache is large, and is trimmed anyway."""
    _replace(path, content, durable=False)


def _replace(path: Path, content: bytes | Iterable[Chunk], durable: bool) -> None:
    partial = _partial_for(path)
    try:
        _write(partial, content, durable)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_together(
    folder: Path, contents: Mapping[str, bytes | Iterable[Chunk]], outdated: Iterable[str] = ()
) -> None:
    """Write some files of a folder and remove the `outdated` others: all of that, or on an error none.

    The last of `contents` is the one that a reader starts from. It is away while the others change
    places, so that not even a kill in that instant leaves a mixture that can be read.
    """
    removed = [folder / name for name in outdated if name not in contents]
    removed = [path for path in removed if os.path.lexists(path)]
    paths = [folder / name for name in contents]
    if in_the_way := [path for path in (*paths, *removed) if path.is_dir()]:
        raise IsADirectoryError(errno.EISDIR, f"{in_the_way[0].name} is a folder")
    changed = [path for path in paths if not _holds(path, contents[path.name])]
    is_one_move = len(changed) <= 1 and not removed
    new = {path: _partial_for(path) for path in (changed if is_one_move else paths)}
    replaced = [] if is_one_move else [path for path in reversed(paths) if os.path.lexists(path)]
    old = {path: _partial_for(path) for path in (*replaced, *removed)}
    try:
        for path, partial in new.items():
            _write(partial, contents[path.name], durable=True)
        _move_all([*old.items(), *((partial, path) for path, partial in new.items())])
    finally:
        for partial in new.values():
            partial.unlink(missing_ok=True)
    for partial in old.values():
        partial.unlink()
    _remove_abandoned(_partial_files_in(folder))


def _holds(path: Path, content: object) -> bool:
    return isinstance(content, bytes) and path.is_file() and path.read_bytes() == content


def _move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


def _write(path: Path, content: bytes | Iterable[Chunk], durable: bool) -> None:
    with path.open("wb") as file:
        for chunk in [content] if isinstance(content, bytes) else content:
            file.write(chunk)
        if durable:
            file.flush()
            os.fsync(file.fileno())
