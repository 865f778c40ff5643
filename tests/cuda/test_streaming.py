"""Streamed reductions on the GPU, where a block takes a tile of rows along all the columns."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from streamed_forms import Attention, Loss, check_streamed, derivatives, generated, sweeps
from tiers import mostly_bulk, mostly_slow

import eingrad as eg
import eingrad.nn.functional as F


@pytest.mark.parametrize(
    "seed",
    [
        *mostly_bulk([2, 1, 8, 9], 4),
        *(pytest.param(k, marks=pytest.mark.slow) for k in range(10, 80)),
    ],
)
def test_a_generated_form(seed, either_order):
    form, order, arrays = generated(seed)
    f = derivatives(form, order, "cuda", "float32")
    check_streamed(f, arrays, seed if seed % 2 else None, 1e-4)


@pytest.mark.parametrize(
    "seed",
    [
        *mostly_slow([1, 2, 3, 4, 5, 6], 3),
        *(pytest.param(k, marks=pytest.mark.slow) for k in range(7, 80)),
    ],
)
def test_a_generated_form_on_tensor_cores(seed, either_order):
    """Only the inputs are in a half type, so any rounding on the way is the compiler's."""
    form, order, _ = generated(seed)
    form = replace(form, width=(8, 16, 24, 33, 64)[seed % 5])
    arrays = [x / 2 if x.dtype == float else x for x in form.inputs(np.random.default_rng(seed))]
    dtype = "float16" if seed % 7 == 0 else "bfloat16"

    def widened(*args):
        return form(*(x.float() if x.is_floating_point() else x for x in args)).to(dtype)

    f = derivatives(widened, min(order, 1), "cuda", dtype)
    check_streamed(f, arrays, seed if seed % 2 else None)


@pytest.mark.bulk
@pytest.mark.parametrize("form", [Attention(spelling="softmax", width=16), Loss()], ids=str)
def test_half_types(form, gpu):
    f, arrays = derivatives(form, 1, "cuda", "bfloat16"), form.inputs(np.random.default_rng(0))
    assert sweeps(check_streamed(f, arrays, tolerance=4e-2)) == 2


def test_weights_are_not_rounded_for_a_float32_result(gpu, normal):
    def attention(*inputs):
        return F.scaled_dot_product_attention(*(x.float() for x in inputs), is_causal=True)

    f = derivatives(attention, 0, "cuda", "bfloat16")
    assert sweeps(check_streamed(f, [normal(1, 150, 16) for _ in range(3)], tolerance=2e-5)) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_is_rounded_ahead_of_a_cancellation(dtype, gpu, normal):
    def centred(q, k, v):
        v = (v.float() + 300).to(dtype).float()
        return ((q @ k.mT / 4).float().softmax(-1) @ v - v.mean(1, keepdim=True)).bfloat16()

    f = derivatives(centred, 0, "cuda", "bfloat16")
    assert sweeps(check_streamed(f, [normal(1, 150, 16) for _ in range(3)])) == 1


def test_a_value_that_is_masked_out_may_be_anything(either_order, normal):
    q, k, v = (normal(1, 300, 16) for _ in range(3))
    v[:, 200], k[:, 210] = np.inf, np.nan
    f = derivatives(partial(F.scaled_dot_product_attention, is_causal=True), 0, "cuda", "bfloat16")
    assert sweeps(check_streamed(f, [q, k, v])) == 1


@pytest.mark.bulk
@pytest.mark.parametrize("form", [Attention(), Loss()], ids=str)
def test_wide_sums_are_carried_in_global_memory(form, either_order, monkeypatch):
    monkeypatch.setattr("eingrad.schedules.cuda.rows._WIDEST_CARRIED", 4)
    f, arrays = derivatives(form, 1, "cuda", "float32"), form.inputs(np.random.default_rng(0))
    assert sweeps(check_streamed(f, arrays, tolerance=1e-4)) == 2


def test_a_long_context_needs_no_workspace():
    @eg.jit
    def step(*inputs):
        y = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return eg.gradients(y, inputs, y.detach())

    inputs = [eg.zeros(4, 40000, 64, dtype=eg.bfloat16) for _ in range(3)]
    kernels = step.compile(*inputs, target="nvidia/nvidia-h100").kernels
    streamed = [kernel.binary for kernel in kernels if kernel.kernel.is_streamed]
    assert [(len(b.launches), b.workspace_bytes) for b in streamed] == [(1, 0), (2, 0)]
