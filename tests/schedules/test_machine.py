"""What schedules are told about the processor."""

import re

import pytest
from support import run_python

import eingrad as eg
from eingrad.base import resources
from eingrad.schedules.machine import host


def describe(folder, cpu, *caches):
    for number, cache in enumerate(caches):
        path = folder / f"cpu{cpu}/cache/index{number}"
        path.mkdir(parents=True)
        for name, text in zip(("type", "level", "size", "shared_cpu_map"), cache, strict=False):
            (path / name).write_text(f"{text}\n")


def test_each_cpu_gets_its_share_of_the_smallest_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROCESSORS", tmp_path)
    assert resources.cache_bytes() == {}
    two_threads = "00000001,00000001"
    describe(tmp_path, 0, ("Data", 1, "48K", two_threads), ("Unified", 2, "2048K", two_threads))
    describe(tmp_path, 1, ("Data", 1, "32K", "2"), ("Unified", 2, "2048K", "1e"), ("Unified", 3))
    describe(tmp_path, 2, ("Instruction", 1, "8K", "4"))
    assert resources.cache_bytes() == {1: 24 << 10, 2: 512 << 10}


@pytest.mark.bulk
def test_vectors_can_be_kept_to_256_bits(monkeypatch):
    monkeypatch.setenv("EINGRAD_VECTOR_BITS", "256")
    script = """
import eingrad as eg
from eingrad.schedules.machine import host
program = eg.jit(lambda x: x.exp().sum()).compile(eg.zeros(640))
print(host().vector_bytes, program(eg.zeros(640)).item())
"""
    assert run_python("-c", script).split() == [str(min(host().vector_bytes, 32)), "640.0"]


def test_a_tile_on_the_stack_is_aligned_to_its_vectors():
    program = eg.jit(lambda a, b: (a @ b).erf()).compile(eg.ones(48, 16), eg.ones(16, 128))
    arrays = re.findall(r"alloca \[\d+ x [^\]]*float>?\], align (\d+)", program.source())
    assert arrays and set(map(int, arrays)) == {host().vector_bytes}
