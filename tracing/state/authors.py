"""Whose code a function or a class is. Only the user's is followed into its globals."""

from __future__ import annotations

import functools
import sys
from enum import Enum, auto
from types import FunctionType, ModuleType


class Author(Enum):
    USER = auto()
    EINGRAD = auto()
    OTHER = auto()  # Python's own library, or a package that knows nothing of eingrad


def package_of(x: object) -> str:
    """Name the top-level package of a function, a class or a module."""
    if isinstance(x, FunctionType):
        return str(x.__globals__.get("__name__")).partition(".")[0]
    return str(x.__name__ if isinstance(x, ModuleType) else x.__module__).partition(".")[0]


def author_of(x: object) -> Author:
    return _author_of_package(package_of(x), len(sys.modules))


def author_of_module(name: object) -> Author:
    return _author_of_package(str(name).partition(".")[0], len(sys.modules))


@functools.lru_cache(maxsize=256)
def _author_of_package(package: str, imported: int) -> Author:
    """An answer holds until something more is `imported`."""
    if package == "eingrad":
        return Author.EINGRAD
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    is_installed = "-packages" in file and package != "__main__"
    if is_installed:
        return Author.USER if _uses_eingrad(package) else Author.OTHER
    # A user's own `code.py` or `types.py` can shadow Python's.
    is_pythons = package in sys.stdlib_module_names and (
        not file or file == "None" or file.startswith(sys.base_prefix)
    )
    return Author.OTHER if is_pythons else Author.USER


def _uses_eingrad(package: str) -> bool:
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    for module in modules:
        for name, x in list(getattr(module, "__dict__", {}).items()):
            # Dynamo leaves such imports in the modules that it traces.
            if str(name).startswith("__"):
                continue
            # By type alone, since a lazy module or a proxy would run code to answer anything else.
            if type(x) is ModuleType:
                home = x.__name__
            else:
                home = x.__module__ if type(x) in (type, FunctionType) else type(x).__module__
            if str(home).partition(".")[0] == "eingrad":
                return True
    return False
