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
from eingrad.schedules import records

TARGETS = {"sm_80": "nvidia/nvidia-a100", "sm_90": "nvidia/nvidia-h100"}


@cache
def program(arch):
    step, arguments = GPU_STEP.eingrad(dtype="bfloat16")
    return step.compile(*arguments, target=TARGETS[arch])


def distinct_kernels(arch):
    return {kernel.binary: kernel for kernel in program(arch).kernels}.values()


@pytest.mark.bulk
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
def test_every_contraction_is_on_tensor_cores(arch):
    counts = [
        (sum(step.contraction is not None for step in k.kernel.steps), k.binary.functions)
        for k in distinct_kernels(arch)
    ]
    assert sum(count for count, _ in counts) >= 20
    for count, source in counts:
        # Each has a buffer of totals of its own, which is what the instruction adds to.
        assert len(set(re.findall(r"eg_multiply_bfloat16\(\(&\((\w+)\[", source))) >= count


@pytest.mark.parametrize("arch", mostly_bulk(reversed(TARGETS), 2))
def test_large_kernels_fill_the_gpu_within_its_limits(arch):
    gpu, large = program(arch).machine, 0
    for kernel in distinct_kernels(arch):
        launches = kernel.binary.launches
        assert all(
            0 < s.blocks < 2**31 and s.threads <= 1024 and s.shared_bytes <= gpu.shared_bytes
            for s in launches
        )
        if max(stage.work for stage in kernel.stages) >= 1 << 19:
            large += any(stage.reducer for stage in kernel.stages)
            is_huge = max(stage.work for stage in kernel.stages) >= 1 << 22
            assert launches[0].blocks >= gpu.processors * (0.8 if is_huge else 0.5), kernel
    assert large >= 20


@pytest.mark.parametrize("arch", mostly_bulk(reversed(TARGETS), 2))
def test_attention_scores_never_reach_global_memory(arch):
    scores = 16 * 12 * 1024 * 1024
    for kernel in distinct_kernels(arch):
        assert all(value.shape[-2:] != (1024, 1024) for value in kernel.kernel.outputs), kernel
        assert kernel.binary.workspace_bytes < 2 * scores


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


def test_the_shipped_records_are_for_its_kernels():
    tuned = {kernel.key for kernel in program("sm_90").kernels if kernel.tuned}
    assert tuned and tuned == records.winners(program("sm_90").machine).keys()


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
