"""What eingrad does to the process that it is in, and what that process may do to it."""

import gc
import os
import platform
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest
import tvm_ffi
from support import run_python

import eingrad as eg
from eingrad.codegen.backends import backend_for
from eingrad.codegen.cache import compiled
from eingrad.dsl.ir.kernel import Kernel
from eingrad.schedules.machine import Cpu

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
# TVM would spend seconds on importing PyTorch. The product is large enough to use every thread.
START = """
import os, sys, numpy as np
sys.modules["torch"] = None
import eingrad as eg
def is_right(n):
    a = np.arange(n * n, dtype="f").reshape(n, n) % 3
    return np.array_equal(eg.matmul(a, a).numpy(), np.einsum("ik,kj", a, a))
"""


def run(code, cache, **variables):
    own = {"EINGRAD_CACHE_DIR": str(cache), "EINGRAD_NUM_THREADS": "2"}
    # Under a limit on the size of files, Python would leave bytecode that is cut short.
    return run_python("-B", "-c", START + code, env=os.environ | own | variables)


FORKS = """
import itertools, signal, threading, time
def repeat(work):
    for k in itertools.count():
        assert stop.is_set() or work(k)
        if stop.is_set():
            return done.append(work)
def child(k):
    signal.alarm(120)
    sys.exit(not (is_right(200) and is_right(9 + k)))
stop, done, statuses = threading.Event(), [], []
works = [lambda k: is_right(30 + 2 * k), lambda k: is_right(31 + 2 * k), lambda k: is_right(200)]
threads = [threading.Thread(target=repeat, args=(work,)) for work in works]
[thread.start() for thread in threads]
children = []
for k in range(int(os.environ["FORKS"])):
    time.sleep(0.02 * (1 + k % 5))  # the first comes while TVM is being imported
    children.append(os.fork() or child(k))
    if len(children) > 3:
        statuses.append(os.waitpid(children.pop(0), 0)[1])
stop.set()
[thread.join() for thread in threads]
print({*statuses, *(os.waitpid(pid, 0)[1] for pid in children)}, len(done))
"""


@pytest.mark.bulk
@pytest.mark.parametrize("count", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_forks_while_other_threads_import_compile_and_run(count, tmp_path):
    assert run(FORKS, tmp_path, FORKS=str(count)) == "{0} 3\n"


def test_a_fork_while_another_thread_traces(interpreted):
    inside, forked, parent = threading.Event(), threading.Event(), os.getpid()
    key = Kernel.key
    assert isinstance(key, cached_property)

    @eg.jit
    def doubled(x):
        with getattr(key, "lock", threading.Lock()):  # as when it computes that, until Python 3.12
            if os.getpid() == parent:
                inside.set()
                forked.wait()
        return x * 2

    x = np.ones(1, "f")
    tracer = threading.Thread(target=doubled, args=(x,))
    tracer.start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(not (gc.isenabled() and doubled(x).item() == 2))
        finally:
            os._exit(1)
    forked.set()
    tracer.join()
    assert os.waitpid(child, 0)[1] == 0


FULL_DISK = """
import resource, tempfile
saved = os.path.join(os.environ["EINGRAD_CACHE_DIR"], "saved")
program = eg.jit(lambda x: x + 1).compile(np.ones(1, "f"))
program.save(saved)
def error_of(f):
    try:
        f(saved)
    except eg.Error as error:
        return type(error).__name__
_, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
for n, limit in enumerate((0, 1000, 8000, 20_000, 1 << 20), 150):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    assert is_right(n)
    if limit <= 1000:
        assert error_of(program.save) == error_of(eg.load) == "FileError"
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
tempfile.tempdir = saved  # no folder at all
assert is_right(155) and error_of(eg.load) == "FileError"
tempfile.tempdir = None
print(eg.load(saved)(np.ones(1, "f")).item())
"""


@pytest.mark.bulk
def test_a_full_disk_only_costs_time_and_damages_nothing(tmp_path):
    assert run(FULL_DISK, tmp_path) == "2.0\n"
    assert not list(tmp_path.rglob("*.partial"))
    assert run("print(all(map(is_right, range(150, 156))))", tmp_path) == "True\n"


SETTINGS = """
import ctypes, itertools
def environment():
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    return list(itertools.takewhile(bool, entries))
def threads():
    return len(os.listdir("/proc/self/task"))
import time, tvm
before, cpus = threads(), os.sched_getaffinity(0)
assert is_right(200) and eg.jit(eg.relu).compile(np.ones(9, "f"), target="nvidia/nvidia-a100").source()
time.sleep(0.1)  # a thread that has been joined is listed a moment longer
given = open("/proc/self/environ", "rb").read().split(b"\\0")[:-1]
print(threads() - before, set(environment()) ^ set(given), os.sched_getaffinity(0) == cpus)
print(tvm.runtime.num_threads())
"""


@on_linux
@pytest.mark.parametrize("form", ["library", "LLVM IR"])
def test_our_threads_and_tvm_s_settings_leave_each_other_alone(form, tmp_path):
    variables = {"TVM_NUM_THREADS": "1", "EINGRAD_NUM_THREADS": "3", "LC_ALL": "C.UTF-8"}
    variables |= {} if form == "library" else {"PATH": ""}
    assert run(SETTINGS, tmp_path, **variables) == "2 set() True\n1\n"


def test_tvm_does_not_compile_our_cuda_and_a_user_s_hook_stays():
    calls = []
    # The first is there where TVM has found a driver.
    names = ["ffi.Module.create.cuda", "tvm_callback_cuda_postproc"]
    own = {name: tvm_ffi.get_global_func(name, allow_missing=True) for name in names}
    for name in names:
        tvm_ffi.register_global_func(name, lambda *_, n=name: calls.append(n), override=True)
    try:
        program = eg.jit(lambda x: x * 77.5).compile(eg.ones(9), target="nvidia/nvidia-a100")
        assert "__global__" in program.source() and not calls
        tvm_ffi.get_global_func(names[1])()
        assert calls == names[1:]
    finally:
        for name, function in own.items():
            tvm_ffi.remove_global_func(name)
            if function:
                tvm_ffi.register_global_func(name, function)


def test_an_arm_processor_has_the_instructions_that_its_name_implies():
    # All that LLVM reports on Linux and on macOS.
    linux = Cpu("aarch64-conda-linux-gnu", "neoverse-n1", ("+fp-armv8", "+neon"), 16, 32, 2)
    mac = Cpu("arm64-apple-darwin24.0.0", "apple-m1", (), 16, 32, 2)
    for machine in (linux, mac):
        needed = backend_for(machine).requirements()
        assert "dotprod" in needed["instructions"]
        backend_for(machine).require(needed)
    backend_for(mac).require(
        backend_for(replace(mac, triple="aarch64-apple-macosx")).requirements()
    )
    with pytest.raises(eg.DeviceError, match=r"lacks .*sve"):
        backend_for(linux).require(backend_for(replace(linux, cpu="neoverse-v1")).requirements())


@pytest.mark.skipif(platform.system() != "Linux", reason="it pretends to be macOS")
def test_apple_s_linker_is_told_that_tvm_comes_later(tmp_path, monkeypatch):
    binary = compiled(eg.jit(eg.relu).compile(eg.ones(3)).kernels[0].request)
    (tmp_path / "cc").write_text(
        '#!/bin/sh\ncase "$*" in *"-undefined dynamic_lookup"*) /bin/cp kernel.o kernel.so;; *) exit 1;; esac'
    )
    (tmp_path / "cc").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "memfd_create")
    suffix, code = binary.exported(link=True)
    assert suffix == ".so" and code.startswith(b"\x7fELF")


def test_windows_is_told_that_it_is_unsupported():
    code = "import os, sys; sys.platform = 'win32'; del os.register_at_fork; import eingrad"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: Windows is unsupported" in done.stderr
