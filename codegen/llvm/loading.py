"""Brings a kernel's code into the process, and has its parallel loops run on our threads."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import tvm_ffi

from . import threads
from .files import parsed

# The variable through which TVM's code starts a parallel loop. TVM points it at its own pool.
_LAUNCHER = b"__TVMBackendParallelLaunch"

_system = ctypes.CDLL(None)
_system.dlopen.restype = _system.dlsym.restype = ctypes.c_void_p


def from_library(path: Path) -> Any:
    # By default it would stay mapped for good, and memory would grow with every new shape.
    module = tvm_ffi.load_module(path, keep_module_alive=False)
    library = ctypes.c_void_p(_system.dlopen(bytes(path), os.RTLD_LAZY | os.RTLD_NOLOAD))
    variable = _system.dlsym(library, _LAUNCHER)
    _system.dlclose(library)
    if variable:
        ctypes.c_void_p.from_address(variable).value = threads.launcher()
    return module


def from_ir(ir: bytes) -> Any:
    def definition(_: object) -> bytes:
        return b"@launcher = internal global ptr inttoptr (i64 %d to ptr)" % threads.launcher()

    ir = re.sub(rb"(?m)^@%s = .*" % _LAUNCHER, definition, ir)
    return parsed(ir.replace(b"@" + _LAUNCHER, b"@launcher"))
