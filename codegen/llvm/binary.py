"""A compiled kernel, and its form as a file.

Where there is a C compiler to link it, the file is a shared library, which loads at once. Elsewhere
it is LLVM IR, which TVM turns into machine code in the process.
"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...base.forks import delaying_forks
from ..sealed import sealed, unsealed

LIBRARY, LLVM_IR = ".so", ".ll"
# A kernel calls into TVM, which it finds as it is loaded. Apple's linker must be told to allow that.
_LINKER_OPTIONS = {"darwin": ["-undefined", "dynamic_lookup"]}


@dataclass(eq=False)
class LlvmBinary:
    module: Any
    workspace_bytes: int
    family: str
    code: tuple[str, bytes] | None = None  # the suffix and content of the file that it came from

    @cached_property
    @delaying_forks()
    def function(self) -> Callable[[int], None]:
        """Takes the address of a table of addresses: the arguments', and then the workspace's."""
        from .loading import from_ir
        from .statements import ENTRY

        module = self.module if self.code else from_ir(self.source().encode())
        function: Callable[[int], None] = module[ENTRY]
        return function

    @delaying_forks()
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

    @delaying_forks()
    def _linked(self) -> bytes | None:
        from .files import object_code

        if not (linker := shutil.which("cc")):
            return None
        with contextlib.suppress(OSError, RuntimeError), tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
            code.write_bytes(object_code(self.module))
            # Names only, as some linkers write them into the library.
            command: list[str | Path] = [
                Path(linker).absolute(),
                "-shared",
                "-o",
                library.name,
                code.name,
                "-lm",
            ]
            command += _LINKER_OPTIONS.get(sys.platform, [])
            done = subprocess.run(command, cwd=folder, capture_output=True)
            return None if done.returncode else library.read_bytes()
        return None

    @classmethod
    @delaying_forks()
    def from_file(cls, key: str, path: Path) -> LlvmBinary | None:
        """None if the file is missing, damaged, or cannot be loaded here."""
        from .loading import from_ir, from_library

        if not (content := unsealed(key, path)):
            return None
        code, (workspace_bytes, family) = content
        try:
            module = from_library(path) if path.suffix == LIBRARY else from_ir(code)
        except (OSError, ValueError, TypeError, RuntimeError):
            return None
        return cls(module, workspace_bytes, family, (path.suffix, code))
