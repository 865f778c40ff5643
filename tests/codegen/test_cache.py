import os
from dataclasses import replace

import pytest
from support import run_python

import eingrad as eg
from eingrad.codegen import cache
from eingrad.schedules.machine import host
from eingrad.schedules.records import Variant

# Prints the result, and how many kernels it had to compile.
SCRIPT = """
import eingrad as eg
from eingrad.codegen import cache
compiled, count = cache.compiled, []
cache.compiled = lambda request: count.append(1) or compiled(request)
print((eg.ones(300, 300) @ eg.ones(300, 300)).exp().isinf().sum().item(), len(count))
"""


@pytest.mark.parametrize("has_compiler", [True, False])
def test_kernels_are_reused_and_damage_is_repaired(has_compiler, tmp_path):
    environment = (
        os.environ | {"EINGRAD_CACHE_DIR": str(tmp_path)} | ({} if has_compiler else {"PATH": ""})
    )
    assert run_python("-c", SCRIPT, env=environment) == "90000 4\n"
    files = sorted((tmp_path / "kernels").iterdir())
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
    monkeypatch.setattr("eingrad.codegen.build.VERSION", "9.9")
    monkeypatch.setattr(cache, "_compiler_digest", cache._compiler_digest.__wrapped__)
    assert len(keys | {replace(base).key}) == len(others) + 2
