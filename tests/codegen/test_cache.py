import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support import run_python
from tiers import mostly_bulk

import eingrad as eg
from eingrad.codegen import cache, identity, sealed
from eingrad.codegen.backends import machine_for
from eingrad.codegen.cuda import nvrtc
from eingrad.schedules.machine import host
from eingrad.schedules.records import Variant

# Prints the result, and how many kernels it had to compile.
SCRIPT = """
import eingrad as eg
from eingrad.codegen import cache
from eingrad.tracing.running import first_calls
first_calls.INTERPRETED_CALLS = 0
compiled, count = cache.compiled, []
cache.compiled = lambda request: count.append(1) or compiled(request)
print((eg.ones(300, 300) @ eg.ones(300, 300)).exp().isinf().sum().item(), len(count))
"""


@pytest.mark.parametrize("has_compiler", mostly_bulk([True, False], 2))
def test_kernels_are_reused_and_damage_is_repaired(has_compiler, tmp_path):
    environment = (
        os.environ
        | {"EINGRAD_CACHE_DIR": str(tmp_path), "EINGRAD_VERIFY": "0"}
        | ({} if has_compiler else {"PATH": ""})
    )
    assert run_python("-c", SCRIPT, env=environment) == "90000 4\n"
    files = sorted(path for path in (tmp_path / "kernels").iterdir() if path.suffix != ".plan")
    assert {path.suffix for path in files} == {".so" if has_compiler else ".ll"}
    assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    files[0].write_bytes(files[0].read_bytes()[:200])
    files[1].write_bytes(files[2].read_bytes())
    assert run_python("-c", SCRIPT, env=environment) == "90000 2\n"


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path / "file/cache"))
    assert eg.jit(lambda x: x * 123.5)(eg.ones(1)).item() == 123.5


def test_anything_that_changes_the_code_changes_the_key(monkeypatch):
    def request(f=lambda x: eg.tanh(x * 1e-10), dtype="float32"):
        return eg.jit(f).compile(eg.ones(64, dtype=dtype)).kernels[0].request

    base = request()
    others = [
        request(lambda x: eg.tanh(x * 1e-12)),
        request(lambda x: eg.sin(x * 1e-10)),
        request(dtype="float64"),
        replace(base, machine=replace(host(), cpu="another")),
        replace(base, machine=replace(host(), threads=99)),
        replace(base, variant=Variant((("vectors", 1),))),
        replace(base, aliases=((1, 0),)),
    ]
    keys = {base.key, *(other.key for other in others)}
    monkeypatch.setattr("tvm.__version__", "9.9")
    monkeypatch.setattr(cache, "compiler_digest", cache.compiler_digest.__wrapped__)
    assert len(keys | {replace(base).key}) == len(others) + 2


def test_the_cache_keeps_to_its_limit_and_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("EINGRAD_CACHE_MIB", "1")
    for k in range(100):
        sealed.store(tmp_path / str(k), sealed.sealed("key", bytes(30_000), []))
        os.utime(tmp_path / str(k), (k, k))
        assert sealed.unsealed("key", tmp_path / "0")
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1 << 20
    assert (tmp_path / "80").exists() and not (tmp_path / "1").exists()


def test_storing_does_not_go_through_the_whole_cache_each_time(tmp_path, monkeypatch):
    listings = []
    for name in ("scandir", "listdir"):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, f=original: listings.append(path) or f(path))
    for k in range(50):
        sealed.store(tmp_path / str(k), b"code")
    assert len(listings) == 1


def test_code_is_never_taken_from_a_folder_that_others_control(tmp_path, monkeypatch):
    content = sealed.sealed("key", b"code", [])
    tmp_path.chmod(0o777)
    sealed.store(tmp_path / "ours", content)
    assert tmp_path.stat().st_mode & 0o777 == 0o700 and sealed.unsealed("key", tmp_path / "ours")
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    sealed.store(tmp_path / "more", content)
    assert sealed.unsealed("key", tmp_path / "ours") is None and not (tmp_path / "more").exists()


@pytest.mark.slow
def test_several_processes_can_fill_one_cache_at_once(tmp_path):
    environment = os.environ | {"EINGRAD_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda _: run_python("-c", SCRIPT, env=environment), range(3)))
    assert [output.split()[0] for output in outputs] == ["90000"] * 3
    assert run_python("-c", SCRIPT, env=environment) == "90000 0\n"


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    assert (
        run_python("-c", SCRIPT, env=environment | {"HOME": str(tmp_path / "file")}) == "90000 4\n"
    )


def test_every_file_of_the_compiler_counts_in_any_form(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "files", lambda package: tmp_path)
    assert identity.files_digest(["any"]) != identity.files_digest(["any"])  # with no code to read
    (tmp_path / "cuda").mkdir()
    digests = set()
    for content in "ab":
        for name in ("__init__.pyc", "build.py", "cuda/prelude.cuh"):
            (tmp_path / name).write_text(content)
            digests.add(identity.files_digest(["any"]))
    assert len(digests) == 6
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__/build.pyc").touch()
    assert identity.files_digest(["any"]) in digests


def test_another_nvrtc_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "_release", nvrtc._release.__wrapped__)
    gpu = machine_for("nvidia/nvidia-a100")
    for release in (b"13.0.48", b"13.0.88"):
        monkeypatch.setattr(nvrtc, "_compiled", lambda *_, release=release: release)
        assert nvrtc.machine_code("source", gpu) == release
