"""Speed and memory are held by counting kernels and bytes, never by a clock."""

import numpy as np
import operators
import pytest
from steps import Step

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.graph.pipeline import make_plan


def plan_of(f, *args):
    return make_plan(eg.jit(f).specialize(args, {})[0].computation)


def zeros(*shape):
    return np.zeros(shape, "f")


def backward(f):
    """Forward and backward, kept apart as they are in a network."""
    return lambda *args: eg.gradients(f(*args).square().sum().sqrt(), args)


def test_dead_and_repeated_work_goes():
    def f(a, b):
        a @ b.T
        return (a @ b).exp() + (a @ b).exp()

    (kernel,) = plan_of(f, zeros(64, 64), zeros(64, 64)).kernels
    assert sum(bool(stage.reducer) for stage in kernel.stages) == 1


def test_views_bias_activation_and_residual_fold_into_the_contraction():
    plan = plan_of(
        lambda x, w, b: x + F.gelu(x @ w.T + b), zeros(4, 16, 64), zeros(64, 64), zeros(64)
    )
    assert (len(plan.kernels), plan.arena_bytes) == (1, 0)


@pytest.mark.parametrize(
    "f", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (256,)), lambda x: x.logsumexp(-1)]
)
def test_a_row_operator_and_its_gradient_are_one_kernel(f):
    assert (
        len(
            plan_of(
                lambda x, dy: eg.gradients(f(x), [x], f(dy)), zeros(64, 256), zeros(64, 256)
            ).kernels
        )
        == 1
    )


def test_gradients_that_stream_the_same_tensors_share_a_loop():
    def f(gate, up, dy):
        return eg.gradients(operators.swiglu(eg, gate, up), [gate, up], dy)

    assert len(plan_of(f, *[zeros(256, 256)] * 3).kernels) == 1


def test_a_dropout_mask_is_never_stored():
    plan = plan_of(backward(lambda x: F.dropout(x, 0.1)), zeros(512, 512))
    assert plan.arena_bytes < 1.1 * 512 * 512 * 4


def test_adamw_makes_one_pass_in_place():
    opt = optim.AdamW([nn.Parameter(zeros(300, 300))])
    plan = plan_of(lambda grad: opt.step([grad]), zeros(300, 300))
    (update,) = (kernel for kernel in plan.kernels if kernel.outputs[0].shape)
    assert len(update.steps) == 1 and len(update.outputs) == 3
    assert not plan.copies and plan.arena_bytes < 1024


def test_a_long_chain_reuses_its_memory():
    def f(x, w):
        for _ in range(30):
            x = (x @ w).tanh()
        return x

    assert plan_of(f, zeros(128, 128), zeros(128, 128)).arena_bytes == 2 * 128 * 128 * 4


def test_a_users_attention_keeps_no_scores_and_its_work_follows_the_window():
    heads, context = 8, 2048

    def compiled(window):
        f = backward(lambda q, k, v: operators.alibi_capped_window(eg, q, k, v, window))
        return eg.jit(f).compile(*[zeros(1, heads, context, 64)] * 3)

    narrow, wide = compiled(128), compiled(512)
    per_thread = (
        max(kernel.binary.workspace_bytes for kernel in narrow.kernels) / narrow.machine.threads
    )
    assert (
        narrow.plan.arena_bytes + per_thread < context * context * 4
    )  # not even one head's scores
    flops = [sum(kernel.kernel.flops for kernel in program.kernels) for program in (narrow, wide)]
    assert flops[0] <= 7 * 2 * heads * context * 128 * 64 and 3 < flops[1] / flops[0] < 4
    assert (
        sum(
            sum(step.contraction is not None for step in k.kernel.steps) > 1 for k in narrow.kernels
        )
        == 2
    )


@pytest.mark.slow
def test_the_char_step_stays_lean_and_forty_layers_need_no_more_kernels_than_four():
    few, many = (
        plan_of(f, *args) for f, args in (Step(12, 65, 64, 128, 4, n).eingrad() for n in (4, 40))
    )
    assert len(few.kernels) <= 170 and few.arena_bytes <= 31 << 20 and not few.copies
    assert (
        len({kernel.key for kernel in many.kernels})
        <= len({kernel.key for kernel in few.kernels})
        <= 48
    )


def test_what_is_rounded_to_a_half_type_is_stored_as_that():
    def f(x, w):
        with eg.autocast():
            return (x @ w).softmax(0) @ w

    x = np.zeros((256, 256), "f")
    first_product = next(
        k for k in eg.jit(f).compile(x, x).kernels if k.family == "contraction"
    ).kernel
    assert {value.dtype for value in first_product.arguments} == {"bfloat16"}


def test_a_bias_by_distance_is_not_stored_for_the_batch_to_share():
    def f(x, slopes):
        return eg.compute(lambda b, h, i, j: x[b, h, i, j] + slopes[h] * (j - i))

    assert eg.jit(f).compile(np.zeros((2, 4, 512, 512), "f"), np.ones(4, "f")).memory_bytes == 0


def test_a_matrix_times_a_vector_streams_whole_rows():
    up, down, x = np.zeros((1024, 256), "f"), np.zeros((256, 1024), "f"), np.zeros(256, "f")
    kernels = eg.jit(lambda up, down, x: down @ (up @ x).tanh()).compile(up, down, x).kernels
    assert [len(k.kernel.steps) for k in kernels] == [1, 1]
