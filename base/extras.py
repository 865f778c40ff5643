"""Packages that only some features need."""

from __future__ import annotations

import importlib
from typing import Any

from .errors import MissingExtraError
from .forks import delaying_forks


@delaying_forks()
def require(module: str, extra: str) -> Any:
    """Import an optional package, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, which cannot be imported; "
            f'run pip install ".[{extra}]" in the eingrad checkout'
        ) from error
