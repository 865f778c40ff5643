"""Runs eingrad's CUDA path with no GPU: a stand-in driver, and the generated source compiled by g++.

All of the product runs as it is, down to NVIDIA's Python bindings. Only NVRTC and cuBLASLt are replaced.
"""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import uuid
from functools import cache
from pathlib import Path

from eingrad.base.settings import cache_directory
from eingrad.codegen.cuda import nvrtc
from eingrad.tools.tuning.bench import Bench

HERE = Path(__file__).parent
SANITIZERS = [
    "-g",
    "-fsanitize=address,undefined",
    "-fno-sanitize=shift",
    "-fno-sanitize-recover=all",
]


def toolkit():
    """The folder of NVIDIA's wheels, with nvcc and cuda.h, or None."""
    spec = importlib.util.find_spec("nvidia")
    folders = (Path(folder, "cu13") for folder in (spec.submodule_search_locations if spec else ()))
    return next((folder for folder in folders if (folder / "bin/nvcc").exists()), None)


def why_not():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulator needs Linux on x86-64"
    if not shutil.which("g++"):
        return "the emulator and nvcc need g++"
    return None if toolkit() else "NVIDIA's wheels from the test extra are not installed"


def sanitized_environment():
    """For a new process in which every kernel runs under the address and behaviour sanitizers."""
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


@cache
def _folder():
    folder = cache_directory() / "emulator"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _shared_library(arguments, source=""):
    ours = "".join(path.read_text() for path in sorted(HERE.glob("*.[ch]*")))
    library = (
        _folder() / f"{hashlib.sha256(f'{ours}{arguments}{source}'.encode()).hexdigest()[:32]}.so"
    )
    if not library.exists():
        partial = library.with_name(uuid.uuid4().hex)
        done = subprocess.run(
            ["g++", "-std=c++17", "-shared", "-fPIC", "-w", *map(str, arguments), "-o", partial],
            input=source,
            capture_output=True,
            text=True,
            env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
        )
        assert done.returncode == 0, done.stderr[:4000]
        partial.replace(library)
    return library


def machine_code(source, gpu):
    """In place of a cubin, the path of a library."""
    flags = ["-O1", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]
    flags += ["-mno-mmx"]  # g++ leaves those registers in use, and the next x87 `fmod` gives NaN
    flags += SANITIZERS if "libasan" in os.environ.get("LD_PRELOAD", "") else ["-nostdlib"]
    arguments = [*flags, "-include", HERE / "cuda_on_cpu.h", "-x", "c++", "-", "-lm", "-lgcc"]
    return bytes(_shared_library(arguments, source)) + b"\0"


class Emulator:
    """The attributes are the `emulator_` variables of `driver.cc`."""

    def __init__(self, library):
        object.__setattr__(
            self, "_variable", lambda name: ctypes.c_longlong.in_dll(library, f"emulator_{name}")
        )

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._variable(name).value = value


@cache
def install():
    """From now on, this process has a GPU."""
    import tvm  # noqa: F401  (or it would take the stand-in for a whole driver as it loads)

    sources = HERE / "driver.cc", HERE / "threads.cc"
    library = _shared_library(
        ["-O2", "-I", toolkit() / "include", "-Wl,-soname,libcuda.so.1", *sources]
    )
    nvrtc.machine_code = machine_code
    emulator = Emulator(ctypes.CDLL(library, ctypes.RTLD_GLOBAL))
    options = ["-O2", "-I", toolkit() / "include", "-Wl,-soname,libcublasLt.so.13"]
    ctypes.CDLL(_shared_library([*options, HERE / "cublaslt.cc"]))
    return emulator


class EmulatedBench(Bench):
    """For the tuner's worker process."""

    def __init__(self):
        super().__init__()
        install()
