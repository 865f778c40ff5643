"""Finds, reads and writes the files of Hugging Face's model folders, with no PyTorch."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import FileError, first_line
from ..base.extras import require
from ..base.files import Chunk, write_together

Source = str | os.PathLike[str]
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


def file_of(source: Source, name: str) -> Path:
    """Find a file in a folder, or download it from the hub's model of that name."""
    if Path(source).is_dir():
        if not Path(source, name).is_file():
            raise FileError(f"{source} has no {name}")
        return Path(source, name)
    hub = require("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(str(source), name))
    except Exception as error:  # of the hub, or of its HTTP library
        reason = first_line(error)
        raise FileError(
            f"{source} is not a folder, and the hub did not give its {name}: {reason}"
        ) from error


def optional_file(source: Source, name: str) -> Path | None:
    """Likewise, for a file that a model need not have."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    # The config or the tokenizer was just fetched, so the cache is up to date, and it also remembers
    # what is absent. With no network, asking the hub for that would take many retries.
    known = require("huggingface_hub", "pretrained").try_to_load_from_cache(str(source), name)
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return file_of(source, name)
    except FileError as error:
        absent = require("huggingface_hub.errors", "pretrained").EntryNotFoundError
        if isinstance(error.__cause__, absent):
            return None
        raise


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise FileError(f"{path} is damaged") from error
    if not isinstance(content, dict):
        raise FileError(f"{path} is damaged")
    return content


def read_config(source: Source) -> dict[str, Any]:
    return read_json(file_of(source, CONFIG))


def read_generation_config(source: Source) -> dict[str, Any]:
    path = optional_file(source, GENERATION_CONFIG)
    return read_json(path) if path else {}


def as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2, default=float).encode()


def save(
    folder: Source, contents: Mapping[str, bytes | Iterable[Chunk]], outdated: Iterable[str]
) -> None:
    """Write all of these files and remove the `outdated` others, or else change nothing."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_together(Path(folder), contents, outdated)
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from error
