"""Products with a routed operand give the plain form's results, and are sorted where that pays."""

import numpy as np
import pytest
from instruction_sets import compiled_for, machines
from routed_forms import Experts, sorting_always
from support import assert_close, check_against_torch
from tiers import mostly_bulk, seeds

import eingrad as eg
from eingrad.dsl.ir.dtypes import INT32
from eingrad.dsl.ir.expr import reads
from eingrad.dsl.ir.interpreter import evaluate, interpret
from eingrad.dsl.ir.values import Input, Scatter, mapped
from eingrad.graph.passes.routing.count_sort import CountSort
from eingrad.runtime.building import plan_for
from eingrad.schedules.machine import host


def experts(x, w, chosen):
    return eg.compute(lambda t, s, o: eg.sum(lambda d: x[t, d] * w[chosen[t, s], o, d]))


def gated(x, gates, up, down, chosen):
    hidden = experts(x, up, chosen).relu()
    return eg.compute(
        lambda t, d: eg.sum(lambda s, h: hidden[t, s, h] * down[chosen[t, s], d, h] * gates[t, s])
    )


def training_plan(f, *args):
    def step(*args):
        y = f(*args)
        return y, eg.gradients(y, [x for x in args if x.dtype.is_floating_point], y)

    return plan_for(eg.jit(step).specialize(args, {})[0].computation, host(), {})


def ids(*shape):
    return eg.zeros(*shape, dtype="int64")


@seeds(6, 6, 400)
def test_generated_experts_match_the_interpreter(seed):
    Experts(seed).check()


@pytest.mark.parametrize(("items", "groups", "height"), [(1, 2, 6), (64, 3, 6), (5000, 200, 12)])
def test_the_sort_is_stable_and_starts_each_group_on_a_tile(items, groups, height):
    given = Input(shape=(items,), dtype=INT32)
    keys = np.random.default_rng(0).integers(groups, size=items, dtype=np.int32) // 2 * 2
    sort = CountSort(mapped(given, given.element), groups, height)
    roots = [sort.row_of(given.axes[0]), sort.item_in(sort.row_of(given.axes[0]))]
    needed = [access.value for access in reads(*roots)]
    known = dict(zip(needed, interpret(needed, {given: keys}), strict=True))
    rows, back = evaluate(roots, given.axes, known)
    padded = -(-np.bincount(keys, minlength=groups) // height) * height
    starts = np.cumsum(padded) - padded
    ranks = [np.count_nonzero(keys[:k] == keys[k]) for k in range(items)]
    np.testing.assert_array_equal(rows, starts[keys] + ranks)
    np.testing.assert_array_equal(back, np.arange(items))


def test_two_layers_and_their_gradients_are_six_products_on_one_sort():
    weights = eg.zeros(8, 96, 64), eg.zeros(8, 64, 96)
    plan = training_plan(gated, eg.zeros(512, 64), eg.zeros(512, 2), *weights, ids(512, 2))
    steps = [step for kernel in plan.kernels for step in kernel.steps]
    assert sum(bool(step.contraction) for step in steps) == 6
    assert sum(kernel.flops for kernel in plan.kernels) == 6 * 2 * 1024 * 96 * 64
    assert sum(value.name == "sorted_row" for value in plan.graph) == 1
    assert not any(isinstance(v, Scatter) and v.dtype.is_floating_point for v in plan.graph)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gathered_weights_are_never_stored(dtype):
    def gathered(x, w, chosen):
        return eg.einsum("td,tsod->tso", x, w[chosen])

    arguments = eg.zeros(512, 64, dtype=dtype), eg.zeros(8, 96, 64, dtype=dtype), ids(512, 2)
    plan = training_plan(gathered, *arguments)
    assert max(value.size for value in plan.graph) < 2 * 1024 * 96
    bodies = [s.leader.body for k in plan.kernels for s in k.steps if s.contraction]
    assert [str(body.op) for body in bodies] == ["mul"] * 3


def test_a_matrix_for_each_sequence_has_no_gradient_for_each():
    arguments = eg.zeros(128, 4, 64), eg.zeros(8, 64, 64), ids(128)
    plan = training_plan(lambda x, w, chosen: eg.bmm(x, w[chosen]), *arguments)
    assert max(value.size for value in plan.graph) < 128 * 64 * 64 // 4


@pytest.mark.parametrize(
    ("tokens", "width", "reason"),
    [(4, 512, "8 rows are too few for 8 groups"), (512, 4, "too small")],
)
def test_few_rows_and_small_experts_keep_the_plain_form(tokens, width, reason):
    found = eg.explain(experts, eg.zeros(tokens, width), eg.zeros(8, width, width), ids(tokens, 2))
    assert reason in found.rewrites and "sorted_row" not in found.kernels


def test_a_choice_out_of_range_is_still_an_error(normal):
    chosen = np.zeros((20, 2), int)
    chosen[7, 1] = 3
    with sorting_always(), pytest.raises(eg.BoundsError):
        eg.op(experts)(normal(20, 8), normal(3, 5, 8), chosen)


def per_head(x, w, chosen):
    return eg.compute(lambda t, h, o: eg.sum(lambda d: x[t, h, d] * w[h, chosen[t, h], o, d]))


def shared_by_heads(x, w, chosen):
    return eg.compute(lambda t, h, o: eg.sum(lambda d: x[t, h, d] * w[chosen[t], h, o, d]))


def per_sequence(x, w, chosen):
    return eg.compute(lambda b, t, o: eg.sum(lambda d: x[b, t, d] * w[chosen[b], o, d]))


def halves(x, w, chosen):
    gate, up = w.chunk(2, 1)
    return experts(x, gate, chosen) * experts(x, up, chosen)


def relations(x, w, edges):
    def element(n, o):
        return eg.sum(
            lambda e, d: x[edges[0, e], d] * w[edges[1, e], o, d],
            where=lambda e, d: edges[2, e] == n,
        )

    return eg.compute(element, (len(x), None))


def relations_torch(x, w, edges):
    messages = (w[edges[1]] @ x[edges[0], :, None])[..., 0]
    return x.new_zeros(len(x), w.shape[1]).index_add(0, edges[2], messages)


def halves_torch(x, w, chosen):
    gate, up = (w[chosen] @ x[:, None, :, None])[..., 0].chunk(2, -1)
    return gate * up


LAYERS = {
    "relations": (relations, relations_torch, (9, 17), (3, 20, 17), (3, 50)),
    "per head": (
        per_head,
        lambda x, w, c: (w[range(2), c] @ x[..., None])[..., 0],
        *[(31, 2, 9), (2, 3, 20, 9), (31, 2)],
    ),
    "shared by heads": (
        shared_by_heads,
        lambda x, w, c: (w[c] @ x[..., None])[..., 0],
        *[(31, 2, 9), (3, 2, 20, 9), (31,)],
    ),
    "per sequence": (per_sequence, lambda x, w, c: x @ w[c].mT, (7, 5, 9), (3, 20, 9), (7,)),
    "long sequences": (per_sequence, lambda x, w, c: x @ w[c].mT, (5, 40, 9), (3, 20, 9), (5,)),
    "gathered sequences": (*[lambda x, w, c: x @ w[c].mT] * 2, (7, 5, 9), (3, 20, 9), (7,)),
    "halves": (halves, halves_torch, (31, 9), (3, 20, 9), (31, 2)),
}


@pytest.mark.parametrize("name", mostly_bulk(LAYERS, 6))
def test_other_layers_agree_with_pytorch(name, normal):
    ours, theirs, x, w, chosen = LAYERS[name]
    arrays = normal(*x), normal(*w), np.random.default_rng(0).integers(3, size=chosen)
    with sorting_always():
        assert "a scatter becomes a contraction" in eg.explain(ours, *arrays).rewrites
        check_against_torch(ours, theirs, *arrays)


@pytest.mark.bulk
@pytest.mark.parametrize("machine", machines(threads=[3]), ids=lambda machine: machine.name)
def test_groups_longer_than_a_block_of_the_depth(machine, normal):
    """One expert has most rows, so it spans threads. Another has none."""
    x, w, dy = normal(700, 130), normal(4, 100, 130), normal(700, 1, 100)
    chosen = np.random.default_rng(0).choice([0, 1, 3], (700, 1), p=[0.1, 0.85, 0.05])
    with compiled_for(machine):
        y, (dx, dw) = eg.jit(
            lambda x, w, chosen, dy: (y := experts(x, w, chosen), eg.gradients(y, [x, w], dy))
        )(x, w, chosen, dy)
    assert_close(y[:, 0], np.einsum("td,tod->to", x, w[chosen[:, 0]]))
    assert_close(dx, np.einsum("to,tod->td", dy[:, 0], w[chosen[:, 0]]))
    assert_close(dw, [dy[chosen == e].T @ x[chosen[:, 0] == e] for e in range(4)])
