"""A digest of all that generates kernels, so that the cache serves none that other code made."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable

import numpy as np

from .. import base, dsl, schedules
from ..base.forks import delaying_forks
from .backends import load_compiler


def _contents(folder: Traversable) -> Iterator[tuple[str, bytes]]:
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.is_file():
            yield item.name, item.read_bytes()
        elif item.is_dir() and item.name != "__pycache__":
            yield from _contents(item)


def files_digest(packages: Iterable[str]) -> str:
    """Of every file, be it source, bytecode that was installed in its place, or a header."""
    digest = hashlib.sha256()
    try:
        for package in packages:
            contents = list(_contents(files(package)))
            if not any(name.startswith("__init__.") for name, _ in contents):
                raise FileNotFoundError(package)
            for name, content in contents:
                digest.update(f"{name!a} {len(content)} ".encode() + content)
    except OSError:  # the code cannot be read, as in a frozen application, so nothing is reused
        return uuid.uuid4().hex
    return digest.hexdigest()


_COMPILER = base.__name__, dsl.__name__, schedules.__name__, __package__
_FILES_AT_IMPORT = files_digest(_COMPILER)


@cache
@delaying_forks()
def compiler_digest(kind: str) -> str:
    """Digest the files twice over, as eingrad may be upgraded between its import and its first kernel."""
    import tvm
    import tvm_ffi

    load_compiler(kind)
    llvm = tvm.target.codegen.llvm_version_major()
    versions = tvm.__version__, tvm_ffi.__version__, llvm, np.__version__
    return hashlib.sha256(
        repr((_FILES_AT_IMPORT, files_digest(_COMPILER), versions)).encode()
    ).hexdigest()
