"""A run folder: its metrics and its checkpoint."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any

from ..dsl.errors import FileError

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"


def require_unused(folder: Path | None, overwrite: bool) -> None:
    if folder is None or not folder.exists():
        return
    if not folder.is_dir():
        raise FileError(f"{folder} is a file; --out needs a folder")
    if not overwrite and any(folder.iterdir()):
        raise FileError(f"{folder} is not empty; choose another --out, or pass --overwrite")


def new_run(folder: Path | None, stem: str, overwrite: bool) -> Path:
    """Claim the folder, or the first free `runs/STEM-N`. Only a run's own files are ever replaced."""
    for candidate in (
        [folder] if folder else (Path("runs") / f"{stem}-{n}" for n in itertools.count(1))
    ):
        try:
            candidate.mkdir(parents=True, exist_ok=folder is not None)
            (candidate / METRICS).open("w" if overwrite else "x").close()
        except OSError as error:
            if folder or not isinstance(error, FileExistsError):
                raise FileError(f"cannot start a run in {candidate}: {error.strerror}") from error
        else:
            break
    return candidate


def log_metrics(folder: Path, **metrics: Any) -> None:
    with (folder / METRICS).open("a") as file:
        print(json.dumps(metrics), file=file)
