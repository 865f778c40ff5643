"""Every choice of every family must give the interpreter's results, on any shape of machine."""

import random
from dataclasses import replace

import numpy as np
import operators
import pytest
from steps import Step
from support import assert_close

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.runtime.executable import Executable, plan_for
from eingrad.runtime.storage import Cell
from eingrad.schedules.choices import Choices
from eingrad.schedules.cpu import schedule
from eingrad.schedules.machine import host
from eingrad.schedules.records import Variant

IDS = np.random.default_rng(0).integers(11, size=(40, 9))
MASK = np.random.default_rng(0).random((70, 45)) > 0.4
CASES = {
    "linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), (3, 47, 530), (77, 530), (77,)),
    "batched": (eg.matmul, (5, 33, 40), (5, 40, 150)),
    "few outputs": (eg.matmul, (5, 4000), (4000, 9)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (2, 60, 6, 10), (7, 60, 3, 3)),
    "strided convolution": (lambda x, w: F.conv1d(x, w, stride=2), (2, 9, 301), (12, 9, 5)),
    "norm": (lambda x, w, b: F.layer_norm(x, (131,), w, b), (3, 101, 131), (131,), (131,)),
    "column softmax": (lambda x: x.softmax(0), (150, 333)),
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *[(3, 139, 20)] * 3),
    "windowed": (lambda *x: operators.alibi_capped_window(eg, *x, 37), *[(1, 1, 290, 12)] * 3),
    "shared keys": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        (3, 256, 8),
        *[(1, 256, 8)] * 2,
    ),
    "masked": (
        lambda a, b, m: eg.compute(
            lambda i, d: eg.sum(lambda j: a[i, j] * b[j, d], where=lambda j: m[i, j])
        ),
        (70, 45),
        (45, 50),
        MASK,
    ),
    "max-plus": (lambda a, b: operators.max_plus(eg, a, b), (45, 200), (200, 37)),
    "embedding": (lambda table, ids: F.embedding(ids, table), (11, 300), IDS),
}
# The lanes and registers of AVX2, AVX-512 and NEON. LLVM runs any of them on this machine.
SHAPES = [(32, 16), (64, 32), (16, 32)]


def program_of(name, normal):
    f, *inputs = CASES[name]

    @eg.jit
    def both(*args):
        y = f(*args)
        return y, eg.gradients(y, [x for x in args if x.is_floating_point()], y.detach().sin())

    return both, [normal(*x) / 2 if isinstance(x, tuple) else x for x in inputs]


def sampled(kernel, machine, rng):
    choices = Choices()
    schedule(kernel, machine, choices, {})
    return Variant(tuple((name, rng.choice(values)) for name, values in choices.options.items()))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 15))]
)
def test_sampled_schedules_match_the_interpreter(name, seed, normal):
    f, arrays = program_of(name, normal)
    traced, arguments = f.traced(tuple(arrays), {})
    with eg.interpreted():
        expected = traced.run(traced.input_cells(arguments))
    rng, (vector_bytes, registers) = random.Random(f"{name}{seed}"), SHAPES[seed % 3]
    machine = replace(
        host(), vector_bytes=vector_bytes, registers=registers, threads=rng.choice([1, 2, 3, 8])
    )
    plan = plan_for(traced.computation, {})
    executable = Executable.of(
        plan, machine, {k.key: sampled(k, machine, rng) for k in plan.kernels}
    )
    outputs = [Cell.holding(np.full(cell.shape, np.nan, "f")) for cell in expected]
    arena = Cell.holding(
        np.full(executable.arena_bytes // 4 + 1, np.nan, "f")
    )  # stale reads must show
    executable.run(
        [cell.address for cell in (*traced.input_cells(arguments), *outputs)], arena.address
    )
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual.array, wanted.array, 1e-4)


TARGETS = {
    "avx2": ({"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, "<8 x float>", "ymm"),
    "avx512": ({"mtriple": "x86_64-linux-gnu", "mcpu": "icelake-server"}, "<16 x float>", "zmm"),
    "neon": ({"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, "<4 x float>", ".4s"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_training_step_builds_for_each_kind_of_vector_unit(name):
    target, vector, register = TARGETS[name]
    step, args = Step(2, 11, 20, 24, 2, 1, {"dropout": 0.1, "bias": True}).eingrad()
    kernels = {
        k.key: k for k in step.compile(*args, target={"kind": "llvm", **target}).kernels
    }.values()
    assert {kernel.family for kernel in kernels} == {
        "contraction",
        "rows",
        "elementwise",
        "scatter",
    }
    for kernel in kernels:
        assembly = kernel.binary.module.inspect_source("asm")
        if kernel.family == "contraction":
            assert vector in kernel.binary.source() and register in assembly


def test_a_schedule_depends_on_structure_and_not_on_names():
    def product(a, b):
        return eg.compute(lambda p, q: eg.sum(lambda r: a[p, r] * b[r, q]))

    a = np.zeros((64, 64), "f")
    (ours,), (users,) = (f.compile(a, a).kernels for f in (eg.matmul, eg.op(product)))
    assert ours.binary is users.binary and users.family == "contraction"
