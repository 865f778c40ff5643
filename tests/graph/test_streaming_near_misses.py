"""Forms that look like a streamed softmax, at sizes where it applies, and need care or must be left."""

import math

import numpy as np
import pytest
import torch
from support import assert_close
from tiers import mostly_bulk

import eingrad as eg


def sink(lib, s, hidden, v):
    return lib.cat([s.masked_fill(hidden, -math.inf), v[:256, :1]], -1).softmax(-1)[:, :-1] @ v


def entropy(lib, s, hidden, v):
    logarithms = s.masked_fill(hidden, -1e9).log_softmax(-1)
    return -(logarithms.exp() * logarithms).sum(-1)


def temperature(lib, s, hidden, v):
    s = s.masked_fill(hidden, float(np.finfo("f").min))
    weights = ((s - s.amax(-1, keepdim=True)) / 0.7).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def wider_maximum(lib, s, hidden, v):
    weights = (s - s.amax(-1, keepdim=True)).exp()
    return lib.where(hidden, 0, weights / lib.where(hidden, 0, weights).sum(-1, keepdim=True)) @ v


FORMS = {
    "a sink after the scores": sink,
    "the entropy of a padded row": entropy,
    "an empty row under a wider maximum": wider_maximum,
    "a temperature on the least float": temperature,
    "the probabilities of a padded row": (
        lambda lib, s, hidden, v: s.masked_fill(hidden, -1e9).log_softmax(-1).exp() @ v
    ),
    "a column before the scores": lambda lib, s, _, v: lib.cat([v[:256, :1] + 50, s], 1).amax(-1),
    "rows below the scores": lambda lib, s, _, v: lib.cat([s, v.T], 0).logsumexp(-1),
    "padding": lambda lib, s, _, v: lib.nn.functional.pad(s, (3, 0), value=9.0).logsumexp(-1),
}


@pytest.mark.parametrize("name", mostly_bulk(FORMS, 2))
def test_it_gives_pytorchs_result(name, normal):
    hidden = normal(256, 2100) > 0.5
    hidden[3] = True
    inputs = normal(256, 8), normal(2100, 8), hidden, normal(2100, 8)

    def f(lib, q, k, hidden, v):
        return FORMS[name](lib, q @ k.T, hidden, v)

    assert_close(eg.jit(lambda *x: f(eg, *x))(*inputs), f(torch, *map(torch.tensor, inputs)))


def test_many_lookups_in_a_row_are_not_each_a_pass_along_it():
    def looked_up(x, w, ids):
        return (x @ w.T).log_softmax(-1).gather(1, ids)

    inputs = eg.zeros(512, 8), eg.zeros(4096, 8), eg.zeros(512, 64, dtype="int64")
    program = eg.jit(looked_up).compile(*inputs)
    assert max(stage.work for k in program.kernels for stage in k.stages) <= 512 * 4096 * 8


def test_a_long_chain_on_masked_scores_is_planned_in_time():
    def attention(a, b):
        s = a @ b.T
        for _ in range(12):
            s = s + 0.1 * s.tanh() * s.sin()
        return s.masked_fill(eg.arange(256)[:, None] < eg.arange(256), -math.inf).softmax(-1) @ b

    assert "is streamed" in eg.explain(attention, eg.zeros(256, 8), eg.zeros(256, 8)).rewrites


def test_a_maximum_that_cancels_with_its_twin_has_a_gradient_of_its_own(normal, interpreted):
    @eg.jit
    def of_maximum(x):
        peak = x.amax(-1, keepdim=True)
        y = (x - peak).exp() / (x - x.amax(-1, keepdim=True)).exp().sum(-1, keepdim=True)
        return eg.gradients(y.sum(), [x, peak])[1]

    assert_close(of_maximum(normal(5, 7)), -np.ones((5, 1), "f"))


def test_one_segment_with_nearly_all_the_terms_is_summed_accurately():
    @eg.jit
    def totals(x, ids):
        return eg.compute(lambda n: eg.sum(lambda e: x[e], where=lambda e: ids[e] == n), 8000)

    assert totals(np.full(400_000, 0.1, "f"), np.zeros(400_000, int))[0].item() == 40_000
