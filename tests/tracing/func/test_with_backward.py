"""The transformations with `backward()`, `no_grad`, `checkpoint` and `print`."""

import numpy as np
import pytest
import torch
from habits import WAYS
from support import assert_close
from tiers import mostly_slow
from transform_checks import check_jvp, check_vmap

import eingrad as eg
from eingrad.func import vmap


def layer(w, x):
    return (w @ x).tanh()


def loss(w, x):
    return layer(w, x).square().sum()


CALLS = {
    "vmap": lambda func, w, x: func.vmap(layer, (None, 0))(w, x),
    "per sample": lambda func, w, x: func.vmap(func.grad(loss), (None, 0))(w, x),
    "jvp": lambda func, w, x: func.jvp(layer, (w, x), (x, w))[1],
    "vjp": lambda func, w, x: func.vjp(layer, w, x)[1](x)[0],
    "vmap of vjp": lambda func, w, x: func.vmap(func.vjp(lambda a: layer(w, a), x[0])[1])(x)[0],
    "jacrev": lambda func, w, x: func.jacrev(layer, 1)(w, x),
    "hessian": lambda func, w, x: func.hessian(loss)(w, x),
}


@WAYS
@pytest.mark.parametrize("name", mostly_slow(CALLS, 3))
def test_backward_reaches_through_and_no_grad_does_not_reach_in(name, wrap, normal, interpreted):
    arrays, call = normal(2, 3, 3, dtype="float64"), CALLS[name]

    def step(lib, w, x):
        call(lib.func, w, x).sin().sum().backward()
        with lib.no_grad():
            return call(lib.func, w, x)

    theirs, ours = ([lib.tensor(x).requires_grad_() for x in arrays] for lib in (torch, eg))
    assert_close(wrap(step)(eg, *ours), step(torch, *theirs).detach())
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual.grad, expected.grad)


@WAYS
def test_backward_through_functional_call_reaches_the_given_tensors(wrap, interpreted):
    model, w = eg.nn.Linear(2, 1), eg.ones(1, 2).requires_grad_()
    wrap(lambda: eg.func.functional_call(model, {"weight": w * 2}, eg.ones(2)).backward())()
    assert w.grad.tolist() == [[2, 2]] and model.bias.grad.item() == 1 and model.weight.grad is None


def test_a_pull_back_refuses_a_gradient_that_it_would_lose(interpreted):
    x = eg.ones(2, 2)
    w = eg.ones(2, 2).detach().requires_grad_()
    with pytest.raises(eg.GradientError, match="pass it as a primal"):
        eg.func.vjp(lambda a: layer(w, a), x)[1](x)[0].sum().backward()


def test_backward_inside_vmap_raises(interpreted):
    w = eg.ones(()).requires_grad_()
    with pytest.raises(eg.TraceError, match="inside a scan or vmap"):
        vmap(lambda x: (x * w).backward())(eg.ones(2))


@pytest.mark.parametrize("seed", mostly_slow(range(4), 4))
def test_a_checkpoint(seed, normal, interpreted):
    def f(w, xs):
        return eg.scan(lambda h, x: (eg.checkpoint(layer)(w, h) + x, None), xs[0], xs)[0]

    arrays = list(normal(2, 3, 3, dtype="float64"))
    check_vmap(eg.checkpoint(f), arrays, seed)
    check_jvp(eg.checkpoint(f), arrays, seed)


@pytest.mark.slow
def test_backward_through_a_rule_with_a_changing_number_of_instances(normal):
    doubled = eg.op(lambda w, x: layer(w, x))
    doubled.gradient(lambda dy, y, w, x: (eg.outer(dy, x) * 2, None))
    w = eg.tensor(normal(3, 3)).requires_grad_()
    mapped = vmap(lambda x: doubled(w, x) + eg.checkpoint(layer)(w, x))
    for size in (4, 5, 7):
        x, w.grad = normal(size, 3), None
        mapped(x).sum().backward()
        assert_close(w.grad, (3 - np.tanh(x @ w.detach().numpy().T) ** 2).T @ x)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_each_instance_prints(chunk_size, capsys, interpreted):
    vmap(lambda k: eg.print("at", k * 2) or k, chunk_size=chunk_size)(eg.arange(3.0))
    assert capsys.readouterr().out == "".join(f"at tensor({k}.)\n" for k in (0, 2, 4))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_an_instance_gets_no_gradient_and_no_hook_from_outside(is_hooked, interpreted):
    w, kept = eg.nn.Parameter(2.0), []

    def instance(x):
        kept.append(h := x * w)
        if is_hooked:
            h.register_hook(lambda gradient: gradient * 2)
        return h.sin()

    with pytest.raises(eg.TraceError, match="vmap"):
        eg.jit(lambda x: eg.gradients(eg.func.vmap(instance)(x).sum(), w if is_hooked else kept))(
            eg.ones(3)
        )
