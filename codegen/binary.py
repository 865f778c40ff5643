"""A compiled kernel, and its form as a file.

Where there is a C compiler to link it, the file is a shared library, which loads at once. Elsewhere
it is LLVM IR, which TVM turns into machine code in the process.
"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .sealed import sealed, unsealed

LIBRARY, LLVM_IR = ".so", ".ll"


@dataclass(eq=False)
class Binary:
    module: Any
    workspace_bytes: int
    family: str
    code: tuple[str, bytes] | None = None  # the suffix and content of the file that it came from

    @cached_property
    def function(self) -> Callable[[int], None]:
        """Takes the address of a table of addresses: the arguments', and then the workspace's."""
        from .tir import ENTRY

        function: Callable[[int], None] = self.module[ENTRY]
        return function

    def source(self) -> str:
        """Only a binary that was just compiled still has it."""
        return str(self.module.inspect_source("ll"))

    def exported(self, link: bool) -> tuple[str, bytes]:
        """A suffix, and the code."""
        library = self._linked() if link else None
        return (LIBRARY, library) if library else (LLVM_IR, self.source().encode())

    def as_file(self, key: str, link: bool) -> tuple[str, bytes]:
        suffix, code = self.exported(link)
        return suffix, sealed(key, code, [self.workspace_bytes, self.family])

    def _linked(self) -> bytes | None:
        if not (linker := shutil.which("cc")):
            return None
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
            self.module.write_to_file(str(code))
            done = subprocess.run(
                [linker, "-shared", "-o", library, code, "-lm"], capture_output=True
            )
            return None if done.returncode else library.read_bytes()
        return None

    @classmethod
    def from_file(cls, key: str, path: Path) -> Binary | None:
        """None if the file is missing, damaged, or cannot be loaded here."""
        from . import build

        if not (content := unsealed(key, path)):
            return None
        code, (workspace_bytes, family) = content
        try:
            return cls(build.load(str(path)), workspace_bytes, family, (path.suffix, code))
        except (OSError, ValueError, TypeError, RuntimeError):
            return None
