"""Compiles CUDA source to machine code with NVRTC, which needs neither a toolkit nor a driver."""

from __future__ import annotations

import hashlib
from functools import cache

from ...base.errors import DeviceError
from ...base.forks import delaying_forks
from ...schedules.cuda.gpu import Gpu
from ..sealed import kernel_directory, sealed, store, unsealed

INSTALL_HINT = 'run pip install ".[cuda]" in the eingrad checkout'


@delaying_forks()
def machine_code(source: str, gpu: Gpu) -> bytes:
    parts = source, _options(gpu), _release(gpu)
    key = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    path = kernel_directory() / f"{key}.cubin"
    if content := unsealed(key, path):
        return content[0]
    code = _compiled(source, gpu)
    store(path, sealed(key, code, []))
    return code


def _options(gpu: Gpu) -> list[bytes]:
    return [f"--gpu-architecture=sm_{gpu.capability}".encode(), b"--std=c++17"]


@cache
def _release(gpu: Gpu) -> bytes:
    """NVRTC tells only two parts of its version, but writes all of it at the top of any PTX."""
    return _compiled("", gpu, "PTX")


def _compiled(source: str, gpu: Gpu, form: str = "CUBIN") -> bytes:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"CUDA needs NVRTC, which is missing; {INSTALL_HINT}") from error

    def read(what: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return bytes(content)

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = _options(gpu)
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = read("ProgramLog").decode(errors="replace")
            raise DeviceError(f"NVRTC cannot compile a kernel for sm_{gpu.capability}:\n{log}")
        return read(form)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
