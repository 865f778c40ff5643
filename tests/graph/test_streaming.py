"""Streamed reductions give the plain form's results, store no scores, and apply only where they pay."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from instruction_sets import compiled_for, machines
from streamed_forms import (
    LOSSES,
    SPELLINGS,
    Attention,
    Loss,
    always_streaming,
    check_streamed,
    derivatives,
    generated,
    largest_stored,
    sweeps,
)
from support import check_against_torch
from tiers import mostly_bulk, mostly_slow

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.backends import backend_for
from eingrad.dsl.ir.expr import walk
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import Computed, topological
from eingrad.runtime.building import plan_for
from eingrad.schedules.choices import Choices
from eingrad.schedules.machine import host


def plan_of(f, *args):
    traced, _ = f.specialize(args, {})
    return plan_for(traced.computation, host(), {})


@pytest.mark.parametrize(
    "seed",
    [
        *mostly_slow([4, 1, 2, 5, 6, 8, 9, 12], 2),
        *(pytest.param(k, marks=pytest.mark.slow) for k in range(13, 200)),
    ],
)
def test_a_generated_form(seed):
    form, order, arrays = generated(seed)
    options = machines(seed)
    with compiled_for(options[seed % len(options)]):
        check_streamed(derivatives(form, order), arrays, seed if seed % 2 else None)


@pytest.mark.parametrize(
    "form",
    [*(Attention(spelling=name) for name in SPELLINGS), *(Loss(k) for k in LOSSES if k != "soft")],
    ids=str,
)
def test_every_spelling_takes_one_sweep_each_way(form):
    with always_streaming(host()):
        plan = plan_of(derivatives(form, 1), *form.inputs(np.random.default_rng(0)))
    assert sweeps(plan) == 2
    assert largest_stored(plan) < 4000  # a third of the scores, or of the logits


@pytest.mark.parametrize("spelling", mostly_bulk(["before", "logsumexp", "softmax", "guarded"], 2))
def test_rows_that_are_empty_or_not_finite(spelling):
    """Row 3 has no terms, row 5 has none in the first tiles, and other rows meet odd scores."""
    form = Attention("dot", "table", spelling, heads=1, queries=33)
    q, k, v, ids, table = form.inputs(np.random.default_rng(0))
    k[0, :, 0] = np.linspace(1, 2, form.keys)
    q[0, 7:12, 0] = math.nan, -math.inf, math.inf, 1e4, -1e4
    table[:, 20], v[0, 20] = False, 1 if spelling == "softmax" else math.nan
    assert sweeps(check_streamed(derivatives(form, 0), [q, k, v, ids, table])) == 1


@pytest.mark.parametrize("spelling", mostly_slow(["low softmax", "softmax"], 2))
@pytest.mark.parametrize("odd", ["empty rows", "values", "keys"])
def test_filled_terms_count_where_they_are_not_zero(spelling, odd):
    form = Attention("dot", "strict" if odd == "empty rows" else "causal", spelling)
    q, k, v, ids, table = form.inputs(np.random.default_rng(0))
    if odd != "empty rows":
        (v if odd == "values" else k)[1, 140, 2] = math.nan  # no query sees this position
    assert sweeps(check_streamed(derivatives(form, 1), [q, k, v, ids, table])) == 2


def test_a_streamed_logsumexp_keeps_its_infinities():
    q, k = np.ones((32, 4)), np.random.default_rng(0).random((150, 4))
    q[:4, 0] = math.inf, -math.inf, math.nan, -1e300
    f = eg.jit(lambda q, k: (q @ k.T).logsumexp(-1))
    assert sweeps(check_streamed(f, [q, k])) == 1


@pytest.mark.bulk
def test_many_threads_share_a_head_in_two_passes(monkeypatch):
    monkeypatch.setattr("eingrad.schedules.cpu.tiling._MOST_PARTIAL_BYTES", 0)
    form = Attention(heads=1, queries=200, keys=200)
    with compiled_for(replace(host(), threads=3)):
        check_streamed(derivatives(form, 1), form.inputs(np.random.default_rng(0)))


def contrastive(q, k, v):
    scores, pairs = q[0] @ k[0].T, eg.arange(q.shape[1])
    return F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)


def differential(q, k, v):
    return ((q @ k.mT).softmax(-1) - 0.4 * (q @ v.mT).softmax(-1)) @ v


def one_head_of_keys(q, k, v):
    return F.scaled_dot_product_attention(q, k[:1], v[:1], is_causal=True)


def by_columns(q, k, v):
    return (k @ q.mT).softmax(-2).mT @ v


def with_entropy(q, k, v):
    logs = (q @ k.mT).log_softmax(-1)
    return logs.exp() @ v + (logs.exp() * logs).sum(-1, keepdim=True)


def by_the_values_of_max(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def through_reshapes(q, k, v):
    return (q @ k.mT).flatten(0, 1).softmax(-1).view(2, 72, 72) @ v


ODD = [contrastive, differential, one_head_of_keys, by_columns, with_entropy, through_reshapes]
ODD += [by_the_values_of_max]


@pytest.mark.parametrize("f", mostly_slow(ODD, 3))
def test_other_uses_of_a_softmax(f, normal):
    arrays = [normal(2, 72, 8) for _ in range(3)]
    plan = check_streamed(derivatives(f, 1), arrays)
    assert sweeps(plan) >= 2 and largest_stored(plan) < 72 * 72


def causal_step(length, heads=2):
    def step(*inputs):
        y = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return eg.gradients(y.square().sum(), inputs)

    return eg.jit(step), [eg.zeros(heads, length, 16) for _ in range(3)]


def test_only_long_rows_are_streamed():
    for length, count in ((256, 0), (4096, 2)):
        f, inputs = causal_step(length)
        assert sweeps(plan_of(f, *inputs)) == count


def test_scratch_does_not_grow_with_the_length_of_a_row():
    def scratch(length):
        f, inputs = causal_step(length)
        backend = backend_for(replace(host(), threads=2))
        kernels = plan_of(f, *inputs).kernels
        return max(backend.schedule(k, Choices(), {}).workspace_bytes for k in kernels)

    assert scratch(1 << 15) == scratch(1 << 18) < 4 << 20


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda s: s.softmax(-1), "needs a value for each of its elements"),
        (lambda s: s.amax(-1).square().sum(), "compared with a reduction"),
    ],
)
def test_explain_says_what_stops_it(f, reason):
    x = eg.zeros(4096, 16)
    assert reason in eg.explain(lambda q, k: f(q @ k.T), x, x.clone()).rewrites


def weights(x):
    return (x - x.amax(-1, keepdim=True)).exp()


def looks_for_winners(f):
    traced, _ = eg.jit(lambda x: eg.gradients(f(x).sum(), [x])).specialize((eg.zeros(4, 4),), {})
    stages = (v for v in topological(traced.computation.roots) if isinstance(v, Computed))
    return any(e.op is Op.LT for v in stages for e in walk(*v.expressions))


@pytest.mark.parametrize(
    ("f", "cancels"),
    [
        (lambda x: (w := weights(x)) / w.sum(-1, keepdim=True), True),
        (lambda x: (x - (m := x.amax(0))).exp().sum(0).log() + m, True),
        (lambda x: (x - (m := x.amax(0))).mul(0.5).exp().sum(0).log() * 2 + m, True),
        (lambda x: ((w := weights(x)) * x).sum(-1) / w.sum(-1), True),
        (lambda x: (x - (m := x.amax(0))).mul(0.5).exp().sum(0).log() + m, False),
        (lambda x: (x - (m := x.amax(0))).exp().sum(0).log() + m.detach(), False),
        (lambda x: (w := weights(x)) / (w.sum(-1, keepdim=True) + 0.5), False),
        (lambda x: (w := weights(x)) / w.sum(0, keepdim=True), False),
        (lambda x: (w := weights(x)) / w.sum(-1), False),
        (lambda x: (w := weights(x)) * w / w.sum(-1, keepdim=True), False),
        (weights, False),
    ],
)
def test_a_maximum_gets_no_gradient_just_where_that_cancels(f, cancels):
    assert looks_for_winners(f) != cancels
    with eg.interpreted():
        check_against_torch(f, f, torch.randn(4, 4, generator=torch.Generator().manual_seed(0)))


def test_every_sweep_sees_the_same_rounded_logits(normal):
    """Confident predictions leave gradients so small that a rounding in one sweep alone swamps them."""
    w, targets = normal(300, 32), np.arange(150) * 2
    w /= np.linalg.norm(w, axis=1, keepdims=True)

    def step(x, w):
        losses = F.cross_entropy(F.linear(x, w).float(), targets, reduction="none")
        return losses, *eg.gradients(losses.sum(), (x, w))

    arrays = [eg.tensor(x, "bfloat16") for x in (w[targets] * 24, w)]
    with always_streaming(host()):
        assert sweeps(plan_of(eg.jit(step), *arrays)) == 2
        found = eg.jit(step)(*arrays)
    with eg.interpreted():
        expected = eg.jit(step)(*arrays)
    assert found[0].min() >= 0
    for a, b in zip(found, expected, strict=True):
        assert (a.float() - b.float()).abs().max() < 0.02 * b.float().abs().max()
