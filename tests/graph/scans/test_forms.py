"""Which form a scan gets, what that stores, and that extreme inputs give what the plain loop does."""

import pickle

import numpy as np
import pytest
import recurrences
import torch
from scan_grammar import Recurrence, in_a_loop, rewriting_eagerly
from support import assert_close, check_against_torch, with_gradients

import eingrad as eg


def linear_attention(lib, scan, q, k, v, decay):
    def step(state, token):
        q, k, v, decay = token
        state = decay[..., None] * state + k[..., None] * v[..., None, :]
        return state, lib.einsum("hi,hij->hj", q, state)

    return scan(
        step, lib.zeros(q.shape[1], q.shape[2], v.shape[2]), (q, k, v, decay), reverse=False
    )[1]


def ours(*inputs):
    return linear_attention(eg, eg.scan, *inputs)


def theirs(*inputs):
    return linear_attention(torch, in_a_loop, *inputs)


@pytest.mark.parametrize("channels", [1, 64], ids=["scalar", "per channel"])
def test_chunks_stay_finite_where_the_loop_does(channels, normal):
    """Folding the decays into the queries and keys would overflow for each of these."""
    q, k, v = (normal(37, 2, 64) / 8 for _ in range(3))
    assert "chunks of 16" in eg.explain(ours, q, k, v, normal(37, 2, channels)).rewrites
    for choices in ([1e-30], [0.0, 1.0], [-1.0, 0.5, 1e-20, 2.0]):
        decay = np.random.default_rng(0).choice(np.float32(choices), (37, 2, channels))
        check_against_torch(ours, theirs, q, k, v, decay)


def test_large_decays_of_a_state_that_is_still_zero(normal):
    q, k, v, decay = (normal(40, 2, 64) / 8 for _ in range(4))
    decay[3, 1, 5] = 7
    check_against_torch(ours, theirs, q, k, v, decay)
    k[:31], decay[:31] = 0, 1e3
    assert_close(eg.jit(ours)(q, k, v, decay), theirs(*map(torch.tensor, (q, k, v, decay))))


@pytest.mark.parametrize(
    ("gate", "is_bounded"),
    [
        (eg.sigmoid, True),
        (lambda x: (-x.exp()).exp(), True),
        (lambda x: (eg.nn.functional.logsigmoid(x) / 15).exp(), True),
        (lambda x: 1 - 2 * x.tanh().abs(), True),
        (lambda x: 5 * x.sigmoid(), False),
        (lambda x: -x.exp(), False),
        (lambda x: x.sigmoid() / x.sigmoid(), False),
        (lambda x: x.clamp(max=1), False),
    ],
)
def test_the_plain_steps_are_left_out_only_for_a_gate_that_cannot_be_large(gate, is_bounded):
    x = eg.zeros(32, 2, 64)
    forward = eg.explain(lambda x: ours(x, x, x, gate(x)), x).forward
    assert ("4 < abs(" not in forward) == is_bounded


def test_a_difference_of_close_numbers_is_not_multiplied_out(normal, interpreted):
    def step(c, x):
        return c, eg.compute(
            lambda i: eg.sum(lambda j: (x[i] - c[j]) * (x[i] - c[j]) + x[j] * (x[i] - c[j]))
        )

    c, xs = 1000 + normal(256), 1000 + normal(2, 256)
    gaps = xs[:, :, None].astype(np.float64) - c
    assert_close(
        eg.scan(step, eg.tensor(c), eg.tensor(xs))[1], (gaps * (gaps + xs[:, None])).sum(-1)
    )


def test_a_step_of_many_substeps_is_traced_in_time(interpreted):
    def step(x, u):
        for _ in range(30):
            x = x + 0.01 * (u - x * x)
        return x, None

    assert_close(eg.scan(step, eg.ones(256), eg.ones(32, 256))[0], np.ones(256, "f"))


def test_a_chunked_state_can_be_read_at_subscripts_from_data(normal, interpreted):
    def step(state, token):
        k, ids = token
        state = 0.9 * state + k[:, None] * k
        return state, eg.compute(lambda j: eg.sum(lambda i: k[i] * state[ids[i], j]))

    k, ids = normal(9, 5), np.random.default_rng(0).integers(5, size=(9, 5))
    plain = eg.scan(step, eg.zeros(5, 5), (k, ids))[1]
    with rewriting_eagerly():
        assert_close(eg.scan(step, eg.zeros(5, 5), (k, ids))[1], plain.numpy())


@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "decay"])
def test_a_nan_reaches_no_earlier_step_and_no_other_head(spoiled, normal):
    inputs = [normal(37, 2, 64) / 8 for _ in range(4)]
    inputs[spoiled][21, 0, 3] = np.nan
    assert_close(eg.jit(ours)(*inputs), theirs(*map(torch.tensor, inputs)))


def planned(workload):
    step, arguments = workload.eingrad()
    return eg.explain(step, *arguments)


def test_explain_says_why_a_scan_is_not_chunked():
    assert "not `decay * carry + input`" in planned(recurrences.lstm_layer(40, 8, 32)).rewrites
    mamba = planned(recurrences.selective_scan(1, 256, 256, 16)).rewrites
    assert "would do no less work" in mamba and "stores its carry every 16 steps" in mamba


def test_memory_grows_far_more_slowly_than_the_steps():
    def memory(length):
        def last(x):
            return eg.scan(lambda x, _: (x.sin(), None), x, length=length)[0].sum()

        return eg.grad(last).compile(eg.zeros(64, 64)).memory_bytes

    assert memory(32_768) < 2 * memory(1024) < 1024 * 64 * 64 * 4 / 4


def test_an_lstm_is_two_loops_with_its_weights_gradients_outside():
    step, arguments = recurrences.lstm_layer(9, 8, 128).eingrad()
    program = step.compile(*arguments)
    loops = [kernel.kernel for kernel in program.kernels if kernel.family == "scan"]
    assert not program.plan.bodies
    assert [sum(step.contraction is not None for step in k.steps) for k in loops] == [1, 1]
    assert pickle.loads(pickle.dumps(loops[1].detached())).key == loops[1].key


def test_a_product_with_the_inputs_is_made_before_the_loop(normal):
    def network(lib, scan, xs, u, w):
        def step(h, x):
            h = lib.tanh(x[0].relu() @ u + h @ w)
            return h, h

        return scan(step, xs[0] * 0, (xs,), reverse=False)[1]

    inputs = normal(5, 6, 16), normal(16, 16) / 4, normal(16, 16) / 4
    (loop,) = (
        k
        for k in eg.jit(lambda *x: network(eg, eg.scan, *x)).compile(*inputs).kernels
        if k.family == "scan"
    )
    assert sum(step.contraction is not None for step in loop.kernel.steps) == 1
    check_against_torch(
        lambda *x: network(eg, eg.scan, *x), lambda *x: network(torch, in_a_loop, *x), *inputs
    )


def test_a_step_that_looks_up_and_scatters(normal):
    def network(lib, scan, table, ids):
        def step(h, x):
            h = lib.tanh(h + table[x[0]])
            return h, table.scatter_add(0, x[0][:, None].expand(4, 6), h)

        return scan(step, table[:4], (ids,), reverse=False)[1]

    inputs = normal(9, 6), np.random.default_rng(0).integers(9, size=(7, 4))
    check_against_torch(
        lambda *x: network(eg, eg.scan, *x), lambda *x: network(torch, in_a_loop, *x), *inputs
    )


def test_a_scan_that_is_too_large_for_one_kernel_is_launched_step_by_step(monkeypatch, normal):
    monkeypatch.setattr("eingrad.graph.planning.scan_kernels._MOST_STEPS", 0)
    inputs = [normal(5, 2, 3) for _ in range(4)]
    assert with_gradients(ours).compile(inputs, [normal(5, 2, 3)]).plan.bodies
    assert "a step at a time" in eg.explain(ours, *inputs).rewrites
    with rewriting_eagerly():
        Recurrence.generated(2000).check()


def test_indexing_by_the_step_costs_no_whole_gradient_in_each_step(normal):
    def indexed(lib, scan, x):
        def step(h, t):
            h = lib.tanh(h * x[:, t[0]] + x[:, (t[0] + 1) % 50, :1])
            return h, h

        return scan(step, x[:, 0], (lib.arange(50),), reverse=False)[1]

    x = normal(3, 50, 4)
    program = eg.grad(lambda x: indexed(eg, eg.scan, x).sum()).compile(x)
    in_loops = [s for kernel in program.kernels if kernel.family == "scan" for s in kernel.stages]
    assert in_loops and max(stage.size for stage in in_loops) <= 3 * 4
    check_against_torch(
        lambda x: indexed(eg, eg.scan, x), lambda x: indexed(torch, in_a_loop, x), x
    )


@pytest.mark.parametrize("is_shared", [False, True], ids=["made in the step", "made outside"])
def test_the_delta_rule_as_a_product_of_matrices_does_no_cubic_work(is_shared, normal):
    def delta(lib, scan, k, v):
        outside = lib.eye(32)

        def step(state, token):
            k, v = (x[..., None] for x in token)
            state = state @ ((outside if is_shared else lib.eye(32)) - 0.5 * k @ k.mT) + v @ k.mT
            return state, (state @ k)[..., 0]

        return scan(step, lib.zeros(2, 32, 32), (k, v), reverse=False)[1]

    inputs = normal(6, 2, 32) / 6, normal(6, 2, 32)
    program = eg.grad(lambda *x: delta(eg, eg.scan, *x).sum(), (0, 1)).compile(*inputs)
    assert max(stage.work for kernel in program.kernels for stage in kernel.stages) <= 2 * 32 * 32
    check_against_torch(
        lambda *x: delta(eg, eg.scan, *x), lambda *x: delta(torch, in_a_loop, *x), *inputs
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_inputs_to_a_float32_state_are_chunked_too(dtype, normal):
    inputs = [eg.tensor(normal(37, 2, 64) / 2, dtype) for _ in range(4)]
    assert "chunks of 16" in eg.explain(ours, *inputs).rewrites
    dy = normal(37, 2, 64)
    (y,), gradients = with_gradients(ours)(inputs, [dy])
    exact = [torch.tensor(x.float().numpy(), requires_grad=True) for x in inputs]
    assert_close(y.to(dtype), expected := theirs(*exact))  # the plain steps round `k * v`
    wanted = torch.autograd.grad(expected, exact, torch.tensor(dy))
    for actual, reference in zip(gradients, wanted, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, reference)
