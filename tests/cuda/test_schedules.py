"""Every GPU family, with its default and with sampled choices, must give the interpreter's results."""

import random
import re
import subprocess
import sys
from dataclasses import replace

import emulator as emulation
import numpy as np
import pytest
from generated import LARGE, SMALL, check_compiled, for_examples
from programs import Program
from schedule_cases import CASES, program_of, sampled
from support import assert_close, assert_same, check_against_interpreter
from tiers import mostly_slow

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.cuda import nvrtc
from eingrad.runtime.building import build, plan_for
from eingrad.runtime.device import DeviceArray
from eingrad.runtime.registry import as_device

GPU_CASES = {
    "aligned linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), (136, 72), (144, 72), (144,)),
    "head size 64": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *[(1, 512, 64)] * 3,
    ),
    "aligned batches": (lambda a, b: (a.mT @ b).tanh(), (3, 40, 24), (3, 40, 136)),
    "heads side by side": (
        lambda x, w: F.linear(x.tanh().transpose(1, 2).flatten(2), w),
        (2, 3, 40, 16),
        (24, 48),
    ),
    "like kernels": (lambda *x: eg.stack([(y / y.norm()).sum(0) for y in x]), *[(900, 40)] * 3),
    "tall norm": (lambda x, w, b: F.layer_norm(x, (32,), w, b), (9000, 32), (32,), (32,)),
    "aligned norm": (lambda x, w, b: F.layer_norm(x, (256,), w, b), (300, 256), (256,), (256,)),
    "long sums": (lambda x: eg.cat([x.sum(0), x.amax(1)[:8], x.square().mean()[None]]), (9000, 24)),
}
ALL_CASES = CASES | GPU_CASES


def on_gpu(f):
    return eg.jit(lambda *args: f(*(x.to("cuda") for x in args)))


def check_schedules(f, arrays, rng, tolerance):
    """With no `rng`, the defaults."""
    traced, arguments = on_gpu(f).specialize(tuple(arrays), {})
    inputs, device = traced.input_arrays(arguments), traced.device
    with eg.interpreted():
        expected = traced.runner.run(inputs)
    plan = plan_for(traced.computation, device.machine, {})
    variants = {k.key: sampled(k, device.machine, rng) for k in plan.kernels} if rng else {}
    outputs = [DeviceArray.empty(x.shape, x.dtype, device) for x in expected]
    traced.runner.launch(build(plan, device, variants), inputs, outputs)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual.read(), wanted.read(), tolerance)


SETTINGS = [("bfloat16", None), ("float32", 0), ("bfloat16", 0), ("float32", None)]
SETTINGS += zip(("float16", "float64", "float32", "bfloat16"), range(1, 5), strict=True)


@pytest.mark.parametrize(
    ("name", "dtype", "seed"),
    [
        # Each case comes in `make test` once, and the cases take turns at the first two settings.
        pytest.param(name, *setting, marks=[pytest.mark.slow] * (number != k % 2))
        for k, name in enumerate(ALL_CASES)
        for number, setting in enumerate(SETTINGS)
    ],
)
def test_schedules_match_the_interpreter(name, dtype, seed, normal, gpu, monkeypatch):
    f, arrays = program_of(ALL_CASES[name], normal)
    arrays = [x.astype(eg.DType(dtype).numpy) if x.dtype == "f" else x for x in arrays]
    if seed is not None:  # and on a much smaller GPU
        device = as_device("cuda")
        monkeypatch.setattr(
            device, "_gpu", replace(device.machine, processors=3, shared_bytes=99 << 10)
        )
    for is_reversed in (True, False) if gpu else (False,):
        if gpu:
            gpu.reversed = is_reversed
        rng = None if seed is None else random.Random(f"{name}{seed}")
        check_schedules(f, arrays, rng, 1e-4 if dtype == "float32" else None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_term_that_is_masked_out_is_not_read(dtype, normal, either_order):
    q, k, v = (eg.tensor(normal(2, 300, 16), dtype, "cuda") for _ in range(3))
    clean = F.scaled_dot_product_attention(q, k, v, is_causal=True).numpy()
    v[:, 200] = float("inf")
    k[:, 210] = float("nan")
    found = F.scaled_dot_product_attention(q, k, v, is_causal=True).numpy()
    assert_close(found[:, :200], clean[:, :200])
    assert_same(found[:, 200:210], np.full((2, 10, 16), np.inf))
    assert np.isnan(found[:, 210:]).all()


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "int32", "int64", "float32", "float64"]
)
def test_scatters_of_every_width(dtype, either_order):
    ids = np.arange(700) ** 2 % 13
    values = (np.arange(700) % 50 - 9).astype(dtype)
    for scatter in (eg.scatter_add, eg.scatter_max)[dtype == "bool" :]:

        def scattered(ids, values, scatter=scatter):
            return scatter(eg.zeros(13, dtype=dtype), lambda t: (ids[t], values[t]))

        check_against_interpreter(on_gpu(scattered), ids, values)


def test_every_conversion(gpu):
    def converted(x):
        return [x.to(first).clone().to(second) for first in eg.DType for second in eg.DType]

    check_against_interpreter(on_gpu(converted), np.array([0, 1, 2.5, 100], "f"))


@pytest.mark.parametrize("strategy", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("count", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_generated_operators_match_the_interpreter(strategy, count, gpu):
    for_examples(strategy, count, lambda operator: check_compiled(operator, "cuda"))


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(5, 100, 5))]
)
def test_generated_programs_agree_with_pytorch(first, either_order):
    for seed in range(first, first + 5):
        Program.generated(seed).check("cuda")


@pytest.mark.bulk
@pytest.mark.parametrize("dtype", mostly_slow(eg.DType, 3))
def test_nvcc_takes_every_type(dtype, toolkit, tmp_path):
    """The emulator's compiler is g++, which takes more."""

    @eg.jit
    def f(x, ids):
        def term(t):
            return ids[t], x[t, 0]

        results = [x.amax(1), x.sum(0), x.long(), x.double().to(dtype), x != x.T]
        results += [x @ x, x % 3, x.pow(x).erf().sin().round()] if dtype != "bool" else []
        results += [eg.scatter_add(x[0], term)] if dtype != "bool" else []
        results += [eg.scatter_max(x[0], term)]
        results += [
            eg.compute(lambda n: eg.min(lambda t: x[t, 0], where=lambda t: ids[t] == n), 64)
        ]
        return results + ([] if dtype.is_floating_point else [~x])

    program = f.compile(
        eg.zeros(64, 64, dtype=dtype), np.zeros(64, int), target="nvidia/nvidia-a100"
    )
    (tmp_path / "f.cu").write_text(program.source())
    command = [toolkit / "bin/nvcc", "-arch=sm_80", "-cubin", "f.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


def noticed_without(pattern, arrays, emulator, monkeypatch):
    """For each place where a product's source has the pattern, whether it goes wrong without that."""
    (kernel,) = eg.matmul.compile(*arrays, target=as_device("cuda").machine).kernels

    def is_right_without(place):
        def machine_code(source, gpu):
            return emulation.machine_code(source[: place[0]] + source[place[1] :], gpu)

        monkeypatch.setattr(nvrtc, "machine_code", machine_code)
        monkeypatch.setattr(as_device("cuda"), "_kernels", {})
        for emulator.reversed in (True, False):
            try:
                check_schedules(eg.matmul, arrays, None, None)
            except (AssertionError, eg.DeviceError):
                emulator.reversed = False
                return False
        return True

    assert is_right_without((0, 0))
    return [not is_right_without(m.span()) for m in re.finditer(pattern, kernel.binary.source())]


def test_removing_a_barrier_is_noticed(emulator, normal, monkeypatch):
    """A product has four: after staging, after its last multiplication, unloading and writing back."""
    arrays = [normal(40, 100), normal(100, 70)]
    # The last one only matters to a later step, and this kernel has none.
    noticed = noticed_without(r"__syncthreads\(\);", arrays, emulator, monkeypatch)
    assert noticed == [True, True, True, False]


def test_removing_a_wait_for_copies_is_noticed(emulator, normal, monkeypatch):
    arrays = [normal(*shape).astype(eg.bfloat16.numpy) for shape in ((40, 200), (200, 72))]
    pattern = r"eg_(await_copies<\d>|end_copies)\(\);"
    assert noticed_without(pattern, arrays, emulator, monkeypatch) == [True] * 3


@pytest.mark.slow
def test_kernels_run_clean_under_sanitizers(emulator, request):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-s",
        __file__,
        "-k",
        "not barrier and not nvcc",
    ]
    done = subprocess.run(
        command,
        env=emulation.sanitized_environment(),
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, (
        done.stdout[-2000:] + done.stderr[:4000]
    )
