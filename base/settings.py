"""The environment variables that eingrad reads. Each is read when it is needed, and none is written."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

from .errors import ArgumentError


def setting(variable: str, default: int, least: int = 0) -> int:
    """A whole number from the environment."""
    if not (text := os.environ.get(variable)):
        return default
    if not text.isdecimal() or int(text) < least:
        raise ArgumentError(f"{variable} must be a whole number from {least} up, not {text!r}")
    return int(text)


def cache_directory() -> Path:
    return Path(os.environ.get("EINGRAD_CACHE_DIR") or platformdirs.user_cache_path("eingrad"))


def is_verifying() -> bool:
    """Whether the result of each pass is checked, as it is in the tests."""
    return bool(setting("EINGRAD_VERIFY", 0))


def uses_tuning_logs() -> bool:
    return os.environ.get("EINGRAD_TUNING", "").lower() != "off"
