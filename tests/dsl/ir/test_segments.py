"""Reductions with `where=dst[e] == n` take time in proportion to the edges, and `scatter_max` on floats."""

import numpy as np
import pytest
import torch
from instruction_sets import compiled_for, machines
from routed_forms import Segments
from support import assert_close, assert_same, check_against_torch
from tiers import mostly_bulk, seeds

import eingrad as eg
from eingrad.dsl.ir.values import Computed, topological
from eingrad.runtime.building import plan_for
from eingrad.schedules.machine import host


@seeds(12, 4, 600)
def test_generated_segments_agree_with_pytorch(seed):
    Segments(seed).check()


def own(dst, n):
    return lambda e: dst[e] == n


def attention(x, src, dst, n, f):
    def score(e):
        return eg.sum(lambda k: x[n, k] * x[src[e], k])

    peak = eg.max(score, where=own(dst, n))
    total = eg.sum(lambda e: eg.exp(score(e) - peak), where=own(dst, n))
    return eg.sum(lambda e: eg.exp(score(e) - peak) / total * x[src[e], f], where=own(dst, n))


def variance(x, src, dst, n, f):
    mean = eg.mean(lambda e: x[src[e], f], where=own(dst, n))
    return eg.mean(lambda e: (x[src[e], f] - mean) ** 2, where=own(dst, n))


def nearest(x, src, dst, n, f):
    def is_near(e):
        return (dst[e] == n) & (eg.sum(lambda k: abs(x[n, k] - x[src[e], k]), 4) < 4)

    return eg.logsumexp(lambda e: x[src[e], f], where=is_near)


def winner(x, src, dst, n, f):
    return x[src[eg.argmax(lambda e: x[src[e], f], where=own(dst, n))], f]


def chosen(x, src, dst, n, f):
    return eg.sum(lambda e: eg.where(n == dst[e], x[src[e], f], 0))


def shifted(x, src, dst, n, f):
    return eg.min(lambda e: x[src[e], f], where=lambda e: dst[e] - 1 == n)


def paired(x, src, dst, n, f):
    return eg.sum(lambda e: x[src[e], 0], where=lambda e: (dst[e] == n) & (src[e] % 4 == f))


def total(x, src, dst, n, f):
    return x[n, f] * eg.sum(lambda m, e: x[m, 0] * x[src[e], 1], where=lambda m, e: dst[e] == m)


FORMS = [attention, variance, nearest, winner, chosen, shifted, paired, total]


def to_second_order(form):
    def results(x, src, dst):
        y = eg.compute(lambda n, f: form(x, src, dst, n, f), x.shape)
        (dx,) = eg.gradients(y, [x], eg.ones_like(y))
        return y, dx, *eg.gradients(dx, [x], x)

    return eg.jit(results)


@pytest.mark.parametrize("form", FORMS)
def test_nothing_loops_over_both_edges_and_nodes(form):
    edges = eg.zeros(3000, dtype="int64")
    traced, _ = to_second_order(form).specialize((eg.zeros(1000, 4), edges, edges), {})
    planned = plan_for(traced.computation, host(), {}).graph
    values = [*topological(traced.computation.roots), *planned]
    assert max(value.work for value in values if isinstance(value, Computed)) <= 3000 * 16


@pytest.mark.parametrize("form", FORMS)
def test_a_scatter_gives_what_the_plain_loops_do(form, normal, interpreted, monkeypatch):
    rng = np.random.default_rng(0)
    arrays = normal(9, 4, dtype="float64"), rng.integers(9, size=30), rng.integers(-1, 11, 30)
    found = to_second_order(form)(*arrays)
    monkeypatch.setattr("eingrad.dsl.ir.segments.fixed_indices", lambda *_: {})
    assert "scatter" not in eg.explain(to_second_order(form), *arrays).rewrites
    for actual, expected in zip(found, to_second_order(form)(*arrays), strict=True):
        assert_close(actual, expected)


def test_each_batch_entry_has_its_own_segments(normal):
    check_against_torch(
        lambda x, dst: eg.compute(
            lambda b, n, f: eg.sum(lambda e: x[b, e, f], where=lambda e: dst[b, e] == n), (3, 9, 5)
        ),
        lambda x, dst: x.new_zeros(3, 9, 5).scatter_add(1, dst[..., None].expand_as(x), x),
        normal(3, 20, 5),
        np.random.default_rng(0).integers(9, size=(3, 20)),
    )


def test_only_an_edge_that_counts_must_be_in_range(interpreted):
    def summed(src, dst):
        x = eg.arange(8.0)
        return eg.compute(lambda n: eg.sum(lambda e: x[src[e]], where=own(dst, n)), 8)

    assert summed(eg.tensor([3, 99]), eg.tensor([0, -1])).tolist() == [3] + [0] * 7
    with pytest.raises(eg.BoundsError):
        summed(eg.tensor([3, 99]), eg.tensor([0, 7]))


def test_a_long_segment_is_summed_as_exactly_as_any_sum():
    x, dst = eg.full((1 << 20,), 0.1), eg.zeros(1 << 20, dtype="int64")
    found = eg.compute(lambda n: eg.sum(lambda e: x[e], where=own(dst, n)), 8)
    assert_close(found, np.float32([0.1 * (1 << 20)] + [0] * 7), 1e-6)


@pytest.mark.parametrize(
    ("kind", "nodes", "reason"), [("prod", 8, "product"), ("sum", 3, "only 3")]
)
def test_explain_says_why_a_reduction_is_no_scatter(kind, nodes, reason):
    def f(x, dst):
        return eg.compute(lambda n: getattr(eg, kind)(lambda e: x[e], where=own(dst, n)), nodes)

    assert reason in eg.explain(f, eg.zeros(20), eg.zeros(20, dtype="int64")).rewrites


def test_results_do_not_depend_on_the_number_of_threads(normal):
    x, dst = normal(3000, 2, 40), np.random.default_rng(0).integers(100, size=3000)
    f = eg.jit(
        lambda x, dst: eg.compute(
            lambda n, h, f: eg.sum(lambda e: x[e, h, f], where=own(dst, n)), (100, 2, 40)
        )
    )
    found = []
    for machine in machines(threads=(1, 3))[-2:]:
        with compiled_for(machine):
            found.append(f(x, dst))
    assert_same(*found)


def largest(base, x, ids):
    return eg.scatter_max(base, lambda e, f: ((ids[e], f), x[e, f]))


@pytest.mark.parametrize("dtype", mostly_bulk([torch.float32, torch.float64, torch.bfloat16], 3))
def test_ties_share_the_gradient_of_scatter_max(dtype):
    rng = np.random.default_rng(0)
    base, x = (torch.tensor(rng.integers(3, size=(n, 5)), dtype=dtype) for n in (7, 20))
    check_against_torch(
        largest,
        lambda base, x, ids: base.scatter_reduce(0, ids[:, None].expand_as(x), x, "amax"),
        *(base, x, rng.integers(6, size=20)),
    )


def test_scatter_max_keeps_nan_from_either_side():
    base, x = np.float32([[np.nan], [0], [0]]), np.float32([[1], [np.nan], [2], [3]])
    assert_same(eg.op(largest)(base, x, np.array([0, 1, 1, 2])), [[np.nan], [np.nan], [3]])


def test_scatter_max_agrees_with_finite_differences(normal, interpreted):
    ids = eg.tensor([0, 2, 2, 1, 0])
    assert eg.gradcheck(lambda base, x: largest(base, x, ids) ** 2, normal(4, 2), normal(5, 2))
