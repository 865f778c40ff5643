"""Reads that only some lanes of a vector make, which LLVM 22 gets wrong for AVX and AVX2."""

import itertools

import numpy as np
import pytest
from instruction_sets import compiled_for, machines, runnable
from support import assert_same

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen import cache

MACHINES = machines(threads=[1]) + runnable(["sandybridge", "znver3"])
on_each_machine = pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.cpu)


@on_each_machine
def test_the_gradient_of_a_slice_is_zero_outside_it(machine):
    expected = np.zeros((16, 16))
    expected[1:, 4:8] = 2
    with compiled_for(machine):
        assert_same(eg.grad(lambda x: x[1:, 4:8].square().sum())(eg.ones(16, 16)), expected)


@on_each_machine
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "int16"])
def test_writing_a_block_and_padding_one(machine, dtype):
    b = np.arange(1, 29, dtype=dtype).reshape(14, 2)
    v, expected = eg.tensor(np.full((16, 16), -1, dtype)), np.full((16, 16), -1)
    expected[2:, 13:15] = b

    @eg.jit
    def write_and_pad(v, b):
        v[2:, 13:15] = b
        return F.pad(b, (13, 1, 2, 0))

    with compiled_for(machine):
        assert_same(write_and_pad(v, b), np.pad(b, ((2, 0), (13, 1))))
    assert_same(v, expected)


@on_each_machine
def test_writing_a_block_of_a_repeated_tensor(machine):
    def written(a, b):
        v = a.repeat(1, 16)
        v[14:16, 10:29] = b
        return v

    a, b = np.ones((16, 2), "f"), np.ones((2, 19), "f")
    with compiled_for(machine):
        assert eg.jit(lambda a, b: written(a, b).sum())(a, b).item() == 512
        assert_same(eg.jit(written)(a, b), np.ones((16, 32)))


@pytest.mark.slow
@on_each_machine
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "float16", "uint8"])
@pytest.mark.parametrize("width", [3, 4, 5, 8, 9, 12, 15, 16, 17, 24, 31, 32])
def test_a_block_at_many_places_in_a_row(machine, dtype, width):
    edges = sorted({0, 1, width // 4, width // 2, width // 2 + 1, width - 1, width})
    for start, stop in itertools.combinations(edges, 2):
        b = np.arange(1, 1 + 4 * (stop - start)).astype(dtype).reshape(4, -1)
        with compiled_for(machine):
            padded = F.pad(b, (start, width - stop, 2, 0))
        assert_same(padded, np.pad(b, ((2, 0), (start, width - stop))))


def test_kernels_that_the_first_release_left_in_the_cache_are_not_used(tmp_path, monkeypatch):
    first_release = "8101bdd6c8770710c3a44417c202c07fbcf757fba63945f6bc51eab9367b1fc0"
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    x = np.ones(3, "f")
    with monkeypatch.context() as then:
        then.setattr(cache, "compiler_digest", lambda _: first_release)
        wrong = eg.jit(lambda x: x * 71.5).compile(x).kernels[0].request
        compiled = cache.compiled
        with monkeypatch.context() as miscompiling:
            miscompiling.setattr(cache, "compiled", lambda _: compiled(wrong))
            eg.jit(lambda x: x * 72.5).compile(x)
        with compiled_for(wrong.machine):
            assert eg.jit(lambda x: x * 72.5)(x).tolist() == [71.5] * 3
    with compiled_for(wrong.machine):
        assert eg.jit(lambda x: x * 72.5)(x).tolist() == [72.5] * 3


@on_each_machine
def test_one_element_that_only_some_lanes_want(machine):
    """In the rows past the diagonal's end no lane wants it, and it does not exist."""
    f, dy = eg.jit(lambda x, dy: eg.gradients([x.diagonal()], [x], [dy])[0]), np.arange(1.0, 41)
    with compiled_for(machine):
        assert_same(f(np.zeros((45, 40)), dy), np.eye(45, 40) * dy)
        assert_same(f(np.zeros((45, 40)), dy * 0 + np.inf)[40:], np.zeros((5, 40)))
