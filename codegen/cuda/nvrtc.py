"""Compiles CUDA source to machine code with NVRTC, which needs neither a toolkit nor a driver."""

from __future__ import annotations

import hashlib
from typing import Any

from ...dsl.errors import DeviceError
from ...schedules.machine import Gpu
from ..sealed import kernel_directory, sealed, store, unsealed

INSTALL_HINT = 'run pip install ".[cuda]" in the eingrad checkout'


def machine_code(source: str, gpu: Gpu) -> bytes:
    key = hashlib.sha256(f"{gpu.name}{source}".encode()).hexdigest()[:32]
    path = kernel_directory() / f"{key}.cubin"
    if content := unsealed(key, path):
        return content[0]
    code = _compiled(source, gpu)
    store(path, sealed(key, code, []))
    return code


def _compiled(source: str, gpu: Gpu) -> bytes:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"CUDA needs NVRTC, which is missing; {INSTALL_HINT}") from error

    def read(size_of: Any, get: Any) -> bytes:
        content = bytearray(size_of(program)[1])
        get(program, content)
        return bytes(content)

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture=sm_{gpu.capability}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(
                errors="replace"
            )
            raise DeviceError(f"NVRTC cannot compile a kernel for sm_{gpu.capability}:\n{log}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
