"""A GPT-2 124M step, at context 1,024 and batch 16 in bfloat16, as NVIDIA's compilers see it."""

import re
import subprocess
from functools import cache

import numpy as np
import operators
import pytest
from steps import GPU_STEP
from support import run_python
from tiers import mostly_bulk

import eingrad as eg

TARGETS = {"sm_80": "nvidia/nvidia-a100", "sm_90": "nvidia/nvidia-h100"}


@cache
def program(arch):
    step, arguments = GPU_STEP.eingrad(dtype="bfloat16")
    return step.compile(*arguments, target=TARGETS[arch])


def distinct_kernels(arch):
    return {kernel.binary: kernel for kernel in program(arch).kernels}.values()


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_nvcc_compiles_it_with_no_spills_but_to_fit_a_second_block(arch, toolkit, tmp_path):
    (tmp_path / "step.cu").write_text(program(arch).source())
    command = [toolkit / "bin/nvcc", f"-arch={arch}", "-cubin", "-Xptxas", "-v", "step.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    spills = re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame", done.stderr)
    bounds = re.findall(r"__launch_bounds__\(\d+, (\d)\) (\w+)", program(arch).source())
    blocks = {name: int(count) for count, name in bounds}
    # Two blocks leave a thread 128 registers. A few words on the stack cost far less than that gains.
    assert all(int(size) <= 128 * (blocks.get(name, 1) - 1) for name, size in spills), spills
    assert len(spills) >= sum(len(k.binary.launches) for k in distinct_kernels(arch))


@pytest.mark.parametrize("arch", mostly_bulk(reversed(TARGETS), 2))
def test_plain_products_go_to_the_library_and_attention_stays_in_registers(arch):
    kernels = [k for k in distinct_kernels(arch) if any(s.contraction for s in k.kernel.steps)]
    assert len(kernels) >= 16
    for kernel in kernels:
        if kernel.kernel.is_streamed:
            assert kernel.binary.functions.count("__syncthreads_or") == len(kernel.binary.launches)
            assert all(name in kernel.binary.functions for name in ("eg_pair_", "eg_copy_later"))
        else:
            assert kernel.binary.product.left.dtype == "bfloat16", kernel


def test_its_launches_and_its_estimate():
    step, arguments = GPU_STEP.eingrad(dtype="bfloat16")
    report = eg.profile(step, *arguments, target=TARGETS["sm_90"])
    assert report.is_estimate and "no measurement" in " ".join(str(report).split())
    assert report.launches <= 450 and GPU_STEP.flops / 989e12 < report.seconds < 30e-3
    assert 1 < sum(k.operations for k in report.kernels) / GPU_STEP.flops < 1.1


@pytest.mark.parametrize("arch", mostly_bulk(reversed(TARGETS), 2))
def test_large_kernels_fill_the_gpu_within_its_limits(arch):
    gpu, large = program(arch).machine, 0
    for kernel in distinct_kernels(arch):
        launches = kernel.binary.launches
        assert all(
            0 < s.blocks < 2**31 and s.threads <= 1024 and s.shared_bytes <= gpu.shared_bytes
            for s in launches
        )
        if launches and max(stage.work for stage in kernel.stages) >= 1 << 19:
            large += any(stage.reducer for stage in kernel.stages)
            is_huge = max(stage.work for stage in kernel.stages) >= 1 << 22
            assert launches[0].blocks >= gpu.processors * (0.8 if is_huge else 0.5), kernel
    assert large >= 15


@pytest.mark.parametrize("arch", mostly_bulk(reversed(TARGETS), 2))
def test_attention_scores_never_reach_global_memory(arch):
    scores = 16 * 12 * 1024 * 1024
    for kernel in distinct_kernels(arch):
        assert all(value.shape[-2:] != (1024, 1024) for value in kernel.kernel.outputs), kernel
        assert kernel.binary.workspace_bytes < scores


def test_nor_do_those_of_a_user_s_own_attention():
    @eg.jit
    def step(*inputs):
        return eg.gradients(
            operators.alibi_capped_window(eg, *inputs, 256).square().sum().sqrt(), inputs
        )

    program = step.compile(*np.zeros((3, 4, 8, 2048, 64), "f"), target=TARGETS["sm_80"])
    assert program.memory_bytes < 4 * 8 * 2048 * 2048 * 2
    with pytest.raises(eg.DeviceError, match="can only be inspected"):
        program(*np.zeros((3, 4, 8, 2048, 64), "f"))


def test_a_user_s_capped_attention_over_a_long_context():
    @eg.jit
    def step(dy, q, k, v):
        dots = operators.dot_scores(eg, q, k)
        y = operators.attend(eg, 30 * (dots / 30).tanh(), v, lambda i, j: j <= i)
        return y, eg.gradients(y, (q, k, v), dy)

    inputs = [eg.zeros(4, 40000, 64, dtype="bfloat16") for _ in range(4)]
    program = step.compile(*inputs, target=TARGETS["sm_90"])
    assert program.memory_bytes + 4 * inputs[0].numel() * 2 < 200 << 20  # with its four results
    products = [k for k in program.kernels if any(s.contraction for s in k.kernel.steps)]
    assert [k.binary.functions.count("__syncthreads_or") for k in products] == [1, 2]
    # Nine products over half of the square, and little else.
    report, nominal = eg.profile(step, *inputs, target=TARGETS["sm_90"]), 9 * 4 * 40000**2 * 64
    assert 1 < sum(k.operations for k in report.kernels) / nominal < 1.3


@pytest.mark.bulk
def test_nvrtc_from_pip_compiles_kernels_with_no_driver(toolkit):
    largest = max(distinct_kernels("sm_90"), key=lambda kernel: len(kernel.binary.functions))
    code = (  # in a new process, which has no stand-in driver
        "import sys; from eingrad.codegen.cuda import nvrtc\n"
        "from eingrad.codegen.backends import machine_for\n"
        "print(nvrtc.machine_code(sys.stdin.read(), machine_for('nvidia/nvidia-h100')))"
    )
    cubin = run_python("-c", code, input=largest.binary.source())
    assert cubin.startswith(r"b'\x7fELF") and largest.binary.launches[0].function in cubin


@pytest.mark.bulk
def test_tvm_only_writes_source_even_where_it_has_a_cuda_runtime():
    code = (
        "import tvm, eingrad as eg\n"
        "tvm.register_global_func('ffi.Module.create.cuda', lambda *_: 1 / 0, override=True)\n"
        "print(eg.jit(lambda x: x + 0.375).compile(eg.ones(7), target='nvidia/nvidia-h100').source())"
    )
    assert "__global__" in run_python("-c", code)
