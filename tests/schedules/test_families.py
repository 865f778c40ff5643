"""Every choice of every family must give the interpreter's results, on any shape of machine."""

import random
from dataclasses import replace

import numpy as np
import pytest
from schedule_cases import CASES, program_of, sampled
from steps import Step
from support import assert_close
from tiers import mostly_bulk, mostly_slow

import eingrad as eg
from eingrad.codegen.backends import backend_for
from eingrad.runtime.building import compile_plan, plan_for
from eingrad.runtime.cpu import CPU
from eingrad.runtime.device import DeviceArray
from eingrad.schedules.choices import Choices
from eingrad.schedules.machine import host

# The lanes and registers of AVX2, AVX-512 and NEON. LLVM runs any of them on this machine.
SHAPES = [(32, 16), (64, 32), (16, 32)]
L1_KIB, L2_KIB = [16, 32, 48, 128], [64, 256, 1280, 4096]


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        # Each case comes in `make test` once, and the cases take turns at the shapes.
        *mostly_slow([(n, (k + s) % 3) for k, n in enumerate(CASES) for s in range(3)], 3),
        *(pytest.param(n, seed, marks=pytest.mark.slow) for n in CASES for seed in range(3, 15)),
    ],
)
def test_sampled_schedules_match_the_interpreter(name, seed, normal):
    f, arrays = program_of(CASES[name], normal)
    traced, arguments = f.specialize(tuple(arrays), {})
    with eg.interpreted():
        expected = traced.runner.run(traced.input_arrays(arguments))
    rng, (vector_bytes, registers) = random.Random(f"{name}{seed}"), SHAPES[seed % 3]
    machine = replace(
        host(), vector_bytes=vector_bytes, registers=registers, threads=rng.choice([1, 2, 3, 8])
    )
    machine = replace(machine, l1_bytes=rng.choice(L1_KIB) << 10, l2_bytes=rng.choice(L2_KIB) << 10)
    plan = plan_for(traced.computation, machine, {})
    code = compile_plan(plan, machine, {k.key: sampled(k, machine, rng) for k in plan.kernels})
    outputs = [DeviceArray.holding(np.full(x.shape, np.nan, "f"), CPU) for x in expected]
    arena = DeviceArray.holding(
        np.full(code.launch_list.arena_bytes // 4 + 1, np.nan, "f"), CPU
    )  # stale reads must show
    CPU.load(code).run(
        [x.address for x in (*traced.input_arrays(arguments), *outputs)], arena.address
    )
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual.read(), wanted.read(), 1e-4)


TARGETS = {
    "avx2": ({"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, "<8 x float>", "ymm"),
    "avx512": ({"mtriple": "x86_64-linux-gnu", "mcpu": "icelake-server"}, "<16 x float>", "zmm"),
    "neon": ({"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, "<4 x float>", ".4s"),
}


@pytest.mark.parametrize("name", mostly_bulk(reversed(TARGETS), 3))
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


def test_a_right_operand_that_is_read_in_place_by_many_rows_keeps_its_depth_whole():
    """Stored tuning records make this choice. Short blocks suit only a matrix that is read once."""
    (kernel,) = eg.matmul.compile(eg.ones(768, 128), eg.ones(128, 512)).kernels
    backend = backend_for(host())
    schedule = backend.schedule(kernel.kernel, Choices({"pack_right": 0}), {})
    assert schedule.workspace_bytes == 0  # no partial sums
