"""A compiled kernel, and its form as a file.

Where there is a C compiler to link it, the file is a shared library, which loads at once. Elsewhere
it is LLVM IR, which TVM turns into machine code in the process.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...base.errors import FileError, first_line
from ...base.forks import delaying_forks
from ..sealed import unsealed

LIBRARY, LLVM_IR = ".so", ".ll"
# A kernel calls into TVM, which it finds as it is loaded. Apple's linker must be told to allow that.
# The C library is found in the same way, and to read it would take GNU's linker half of its time.
_LINKER_OPTIONS = {"darwin": ["-undefined", "dynamic_lookup"], "linux": ["-nostdlib", "-lgcc"]}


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

    @property
    def has_source(self) -> bool:
        return self.code is None

    @delaying_forks()
    def source(self) -> str:
        return str(self.module.inspect_source("ll"))

    def exported(self, link: bool) -> tuple[str, bytes]:
        """The suffix and content of its file: a library if it can be linked, and otherwise IR."""
        library = self._linked() if link else None
        return (LIBRARY, library) if library else (LLVM_IR, self.source().encode())

    @delaying_forks()
    def _linked(self) -> bytes | None:
        from .files import object_code

        if not (linker := shutil.which("cc")):
            return None
        with contextlib.suppress(OSError, RuntimeError), tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
            code.write_bytes(object_code(self.module))
            # Names only, as some linkers write them into the library.
            command = [os.path.abspath(linker), "-shared", "-o", library.name, code.name, "-lm"]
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

    @classmethod
    @delaying_forks()
    def from_saved(cls, suffix: str, code: bytes) -> LlvmBinary:
        """Load what `exported` gave, in this process or another."""
        from .loading import from_ir, from_library

        if suffix == LLVM_IR:
            return cls(from_ir(code), 0, "saved", (suffix, code))
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"kernel{LIBRARY}")
                path.write_bytes(code)
                return cls(from_library(path), 0, "saved", (suffix, code))
        except (OSError, RuntimeError) as error:
            raise FileError(
                f"cannot load a saved program's code ({first_line(error)}); "
                "set TMPDIR to a folder that has room, and from which programs may run"
            ) from error
