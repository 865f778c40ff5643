import math

import numpy as np
import pytest
import torch
from support import assert_close, assert_same

import eingrad as eg
import eingrad.nn.functional as F


def test_grad_nests_to_any_order():
    f = lambda x: eg.sin(2 * x)  # noqa: E731
    for order in range(1, 6):
        f = eg.grad(f)
        assert f(0.3).item() == pytest.approx(
            2**order * math.sin(0.6 + order * math.pi / 2), rel=1e-5
        )


def test_inner_and_outer_derivatives_are_not_confused():
    assert eg.grad(lambda x: x * eg.grad(lambda y: x + y)(x))(3.0).item() == 1
    assert [g.item() for g in eg.grad(lambda a, b: a * a * b, (0, 1))(*[eg.tensor(3.0)] * 2)] == [
        18,
        9,
    ]


def test_gradients_of_intermediates_views_and_the_unreached():
    @eg.jit
    def f(x, unused):
        a, twin = x * 2, x * 2
        view = a[1:]
        return eg.gradients((view * 3).sum() + twin.sum(), [x, a, twin, view, unused])

    assert [g.tolist() for g in f(eg.ones(2), eg.ones(1))] == [[2, 8], [0, 3], [1, 1], [3], [0]]


def test_nested_arguments_and_auxiliary_results():
    f = eg.value_and_grad(lambda p, x: ((p["w"] * x + p["b"][0]).sum(), x * 2), has_aux=True)
    (value, aux), found = f({"w": eg.tensor(2.0), "b": [1.0]}, eg.tensor([1.0, 3.0]))
    assert (value.item(), aux.tolist(), found["w"].item(), found["b"][0].item()) == (
        10,
        [2, 6],
        4,
        2,
    )


def test_detach_stops_the_gradient_of_elements_and_tensors():
    assert eg.grad(lambda x: eg.sum(lambda i: x[i] * eg.detach(x[i])))(eg.tensor([3.0])).item() == 3
    assert eg.grad(lambda x: x * x.detach())(3.0).item() == 3


def test_a_hessian_vector_product_of_attention_matches_pytorch(normal):
    q, k, v, direction = (normal(2, 9, 8, dtype="float64") for _ in range(4))

    def loss(q):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).square().sum()

    def reference(q):
        scores = (q @ torch.tensor(k).mT / 8**0.5).masked_fill(
            ~torch.ones(9, 9).tril().bool(), -math.inf
        )
        return (scores.softmax(-1) @ torch.tensor(v)).square().sum()

    expected = torch.autograd.functional.hvp(reference, torch.tensor(q), torch.tensor(direction))[1]
    assert_close(eg.grad(lambda q: (eg.grad(loss)(q) * direction).sum())(q), expected)


@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["eager", "jit"])
def test_vjp(run, normal):
    def both(a, b, first, second):
        results, pull_back = eg.vjp(lambda a, b: (a @ b, a.argmax(), a * a), a, b)
        return results[0], pull_back((first, None, second))

    a, b, first, second = normal(2, 3), normal(3, 4), normal(2, 4), normal(2, 3)
    product, (da, db) = run(both)(a, b, first, second)
    assert_close(product, a @ b)
    assert_close(da, first @ b.T + 2 * a * second)
    assert_close(db, a.T @ first)


def test_an_eager_vjp_uses_the_state_and_the_masks_of_its_forward_pass():
    scale = eg.tensor(3.0)
    y, pull_back = eg.vjp(lambda x: F.dropout(x, 0.5) * scale, eg.ones(64))
    scale.assign(100)
    eg.rand(2)
    assert_same(pull_back(eg.ones(64))[0], y.numpy())
    assert_same(pull_back(-eg.ones(64))[0], -y.numpy())


def softplus_with(rule):
    @eg.op
    def softplus(x, scale=1):
        return eg.log(1 + eg.exp(x)) * scale

    softplus.gradient(rule)
    return softplus


def test_a_custom_gradient_replaces_the_derived_one_and_can_be_differentiated():
    softplus = softplus_with(lambda dy, y, x, scale=1: dy * eg.sigmoid(x) * scale)
    assert eg.grad(softplus)(200.0, scale=2).item() == 2  # the derived one is inf / inf
    assert eg.grad(eg.grad(softplus))(0.0).item() == 0.25
    assert eg.gradcheck(softplus, np.linspace(-2, 2, 5), order=3)


def test_a_custom_gradient_of_a_tuple_inside_a_scan():
    @eg.op
    def rounded(x, steps):
        return eg.round(x), steps * 1

    rounded.gradient(lambda dy, y, x, steps: (dy[0], None))

    def total(xs):
        return eg.scan(lambda carry, x: (carry + rounded(x * 3, eg.tensor(1))[0], None), 0.0, xs)[0]

    value, found = eg.value_and_grad(total)(eg.tensor([0.4, 0.9]))
    assert value.item() == 4 and found.tolist() == [3, 3]


def test_a_custom_gradient_that_does_not_fit_is_refused():
    with pytest.raises(eg.GradientError, match="shapes"):
        eg.grad(lambda x: softplus_with(lambda dy, y, x: dy.sum())(x).sum())(eg.ones(3))

    def hides_a_weight(w):
        scaled = eg.op(lambda x: x * w)
        scaled.gradient(lambda dy, y, x: dy * w)
        return scaled(eg.tensor(2.0))

    with pytest.raises(eg.GradientError, match="pass it as an argument"):
        eg.grad(hides_a_weight)(1.0)


def test_gradcheck_finds_wrong_first_and_second_derivatives(normal, interpreted):
    with pytest.raises(eg.GradientError, match="derivative 1 of softplus is wrong for argument 0"):
        eg.gradcheck(softplus_with(lambda dy, y, x: dy * eg.sigmoid(x) * 1.001), normal(4))
    flat = softplus_with(lambda dy, y, x: dy * eg.sigmoid(x).detach())
    assert eg.gradcheck(flat, normal(4), order=1)
    with pytest.raises(eg.GradientError, match="derivative 2"):
        eg.gradcheck(flat, normal(4))


def test_gradcheck_repeats_random_draws_and_changes_no_state(normal, interpreted):
    state = eg.manual_seed(5).state
    assert eg.gradcheck(lambda x: F.dropout(x, 0.5) ** 2, (normal(20),))
    assert state.tolist() == [5, 0]


def test_a_gradient_is_for_the_value_that_was_used_even_if_it_was_assigned_to_since():
    w = eg.tensor([3.0])

    @eg.jit
    def step():
        loss = (w * w).sum()
        w.clamp_(-1, 1)
        return eg.gradients(loss, [w])[0]

    assert (step().item(), w.item()) == (6, 1)


def test_dicts_are_matched_by_key():
    x = eg.tensor([1.0, 2.0])
    pull_back = eg.vjp(lambda x: {"a": x * 2, "b": x * 3}, x)[1]
    assert pull_back({"b": x * 0, "a": x})[0].tolist() == [2, 4]
    with pytest.raises(eg.ShapeError, match="nested as"):
        pull_back((x, x))
    last, _ = eg.scan(
        lambda c, t: ({"b": c["b"] + t, "a": c["a"] * t}, None), {"a": 5.0, "b": 0.0}, x
    )
    assert (last["a"].item(), last["b"].item()) == (10, 3)


def test_a_custom_gradient_inside_a_scan_may_ignore_the_carry_and_draw_random_numbers():
    pick = eg.op(lambda x, i: x[i])
    pick.gradient(
        lambda dy, y, x, i: (eg.compute(lambda k: eg.where(k == i, dy * eg.rand(()), 0), 3), None)
    )
    found = eg.grad(lambda x: eg.scan(lambda c, i: (c + pick(x, i), None), 0.0, eg.arange(3))[0])(
        eg.ones(3)
    )
    assert len(set(found.tolist())) == 3 and found.min() > 0
