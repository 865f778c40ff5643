"""The derivatives of `eg.func`, against those of `torch.func`."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same
from tiers import mostly_slow
from transform_checks import check_jvp

import eingrad as eg
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import topological
from eingrad.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from eingrad.tracing.trees import leaves_of, map_leaves

pytestmark = pytest.mark.usefixtures("interpreted")


def layer(x, w, scale=1.0):
    return (x @ w).softmax(-1) * scale + x.amax()


def loss(x, w, scale=1.0):
    return layer(x, w, scale).log1p().square().sum()


def with_aux(f):
    return lambda x, w: (f(x, w), {"twice": x * 2})


def of_tree(tree):
    return {"y": layer(tree["x"], tree["w"][0]), "z": (tree["x"].prod(),)}


def pulled_back(func, x, w, has_aux):
    y, pull_back, *aux = func.vjp(with_aux(layer) if has_aux else layer, x, w, has_aux=has_aux)
    return y, pull_back(y), func.vmap(pull_back)(y[None] * y[:, None]), aux


# Each takes the library's `func`, x of shape (2, 3), and w of shape (3, 2).
CALLS = {
    "grad": lambda func, x, w: func.grad(loss, (1, 0))(x, w, scale=2.0),
    "grad with aux": lambda func, x, w: func.grad(with_aux(loss), -1, True)(x, w),
    "grad_and_value": lambda func, x, w: func.grad_and_value(with_aux(loss), has_aux=True)(x, w),
    "vjp": lambda func, x, w: pulled_back(func, x, w, False),
    "vjp with aux": lambda func, x, w: pulled_back(func, x, w, True),
    "jvp": lambda func, x, w: func.jvp(with_aux(layer), (x, w), (w.T, x.T), has_aux=True),
    "jvp of a tree": lambda func, x, w: func.jvp(
        of_tree, ({"x": x, "w": [w]},), ({"x": x * x, "w": [w]},)
    ),
    "jvp of a constant": lambda func, x, w: func.jvp(lambda a: (w * 2, a.detach()), (x,), (x,)),
    "jacrev": lambda func, x, w: func.jacrev(with_aux(layer), (0, 1), has_aux=True)(x, w),
    "jacrev in chunks": lambda func, x, w: func.jacrev(layer, 1, chunk_size=3)(x, w),
    "jacrev of a tree": lambda func, x, w: func.jacrev(of_tree)({"x": x, "w": [w]}),
    "jacfwd": lambda func, x, w: func.jacfwd(with_aux(layer), (1, 0), True)(x, w),
    "jacfwd of a tree": lambda func, x, w: func.jacfwd(of_tree)({"x": x, "w": [w]}),
    "of a number": lambda func, x, w: [
        jac(lambda a: a * a)(x[0, 0]) for jac in (func.jacrev, func.jacfwd)
    ],
    "an argument twice": lambda func, x, w: [
        jac(lambda a, b: b * b)(x, x) for jac in (func.jacrev, func.jacfwd)
    ],
    "hessian": lambda func, x, w: func.hessian(loss, (0, 1))(x, w),
    "jacfwd twice": lambda func, x, w: func.jacfwd(func.jacfwd(layer), 1)(x, w),
    "jacrev of jacfwd": lambda func, x, w: func.jacrev(func.jacfwd(loss))(x, w),
    "vmap of hessian": lambda func, x, w: func.vmap(func.hessian(loss), (0, None))(x, w),
    "jacfwd of vmap": lambda func, x, w: func.jacfwd(func.vmap(layer, (0, None)), 1)(x, w),
    "two directions": lambda func, x, w: func.jvp(
        lambda a: a * func.jvp(lambda b: (a + b) * a, (a,), (x,))[1], (x,), (w.T,)
    ),
    "through aux": lambda func, x, w: func.grad(
        lambda a: func.vjp(with_aux(layer), a, w, has_aux=True)[2]["twice"].sin().sum()
    )(x),
}


@pytest.mark.parametrize("inside_jit", mostly_slow([False, True], 2))
@pytest.mark.parametrize("name", CALLS)
def test_against_pytorch(name, inside_jit, normal):
    arrays, call = [normal(*shape, dtype="float64") for shape in ((2, 3), (3, 2))], CALLS[name]
    expected = call(torch.func, *map(torch.tensor, arrays))
    ours = (
        eg.jit(lambda x, w: call(eg.func, x, w)) if inside_jit else lambda *xs: call(eg.func, *xs)
    )
    found = ours(*map(eg.tensor, arrays))
    assert map_leaves(lambda _: 0, found) == map_leaves(lambda _: 0, expected)
    for actual, wanted in zip(leaves_of(found), leaves_of(expected), strict=True):
        assert_close(actual, wanted)


def by_segment(kind, x):
    ids = eg.tensor([0, 0, 3, 7])
    return eg.compute(lambda n: kind(lambda e: x[e], where=lambda e: ids[e] == n), 8)


# At x = [-1, 0, 2, 2], each has a tie, a zero factor, or an infinite slope that is masked out.
CORNERS = {
    "choice": lambda x: eg.compute(lambda i: eg.where(x[i] > 0, eg.log(x[i]), x[i])),
    "mask first": lambda x: (x.masked_fill(x <= 0, 0) * 2).sqrt(),
    "clamp": lambda x: (x - 1).clamp(min=0).sqrt(),
    "padding": lambda x: eg.nn.functional.pad(x + 2, (1, 1)).sqrt(),
    "no terms": lambda x: eg.compute(
        lambda i: eg.sum(lambda j: x[j] ** 2, where=lambda j: j < i), 4
    ).sqrt(),
    "masked terms": lambda x: (x.view(2, 2) - 1).relu().square().sum(1).sqrt(),
    "masked scores": lambda x: x.masked_fill(x < 1, -np.inf).view(2, 2).logsumexp(1),
    "ties": lambda x: eg.stack([x.amax(), x.abs().amin(), eg.maximum(x[2], x[3])]),
    "zero factor": lambda x: x.cumprod(0) + x.prod(),
    "empty segments": lambda x: by_segment(eg.sum, x * x + 1).sqrt(),
    "segment maxima": lambda x: by_segment(eg.max, x) + by_segment(eg.logsumexp, x),
    "scattered ties": lambda x: eg.scatter_max(x, lambda e: (3 - e // 2, x[e]), 4),
    "idle carry": lambda x: eg.scan(lambda c, a: (c, c.sqrt() + a), eg.zeros(()), x)[1],
}


@pytest.mark.parametrize("name", CORNERS)
def test_both_modes_agree_at_corners(name):
    f, x = CORNERS[name], eg.tensor([-1.0, 0.0, 2.0, 2.0])
    found = jacfwd(f)(x).numpy()
    assert np.isfinite(found).all()
    assert_close(found, jacrev(f)(x))


@pytest.mark.parametrize("name", ["sort", "conv_transpose", "cross_entropy", "half"])
def test_operators_of_the_library(name, normal):
    F = eg.nn.functional
    x, w = normal(2, 2, 5, dtype="float64"), normal(2, 3, 2, dtype="float64")
    if name == "half":
        f = eg.jit(lambda x: (x.bfloat16() @ x.bfloat16().T).tanh())
        y, tangent = jvp(f, (x[0].astype("float32"),), (x[1],))
        assert y.dtype is tangent.dtype is eg.bfloat16
        assert_close(tangent, jvp(lambda x: (x @ x.T).tanh(), (x[0],), (x[1],))[1])
        return
    f = {
        "sort": lambda x, w: (x.sort()[0], w.topk(2, 1)[0]),
        "conv_transpose": lambda x, w: F.conv_transpose1d(x, w, stride=2),
        "cross_entropy": lambda x, w: F.binary_cross_entropy(
            x[..., 0].sigmoid(), w[:, 0].sigmoid()
        ),
    }[name]
    check_jvp(f, [x, w], 0)


def test_the_tangent_of_a_padded_convolution_is_two_plain_ones():
    def tangent(x, w):
        return jvp(lambda x, w: eg.nn.functional.conv1d(x.relu(), w, padding=1), (x, w), (x, w))[1]

    traced, _ = eg.jit(tangent).specialize((eg.ones(2, 3, 8), eg.ones(4, 3, 3)), {})
    sums = [value for value in topological(traced.results) if getattr(value, "reducer", None)]
    assert [(value.body.op, len(value.reads)) for value in sums] == [(Op.MUL, 2)] * 2


@eg.op
def rounded(x, k):
    return x.round(), k + 1


@rounded.gradient
def _(dy, y, x, k):
    return (dy[0] * x).flip(0), None


def test_forward_mode_follows_a_custom_rule(normal):
    def f(x):
        return eg.scan(lambda c, k: (rounded(c * x, k)[0] + c, c), x, eg.arange(3))[1].sin()

    x = eg.tensor(normal(3, dtype="float64"))
    assert_close(jacfwd(f)(x), jacrev(f)(x))
    assert_close(hessian(f)(x), jacrev(jacrev(f))(x))
    assert_close(jacfwd(vmap(f))(eg.stack([x, -x])), jacrev(vmap(f))(eg.stack([x, -x])))


@pytest.mark.parametrize(
    "rule",
    [
        lambda dy: dy.clamp(-1, 1),
        lambda dy: dy * dy,
        lambda dy: dy.detach(),
        lambda dy: eg.scan(lambda c, a: (c * a, c), dy[0], dy)[1],
    ],
)
def test_a_rule_that_is_not_linear_has_no_forward_mode(rule):
    same = eg.op(lambda x: x.clone())
    same.gradient(lambda dy, y, x: rule(dy))
    x = eg.ones(2)
    with pytest.raises(eg.GradientError, match="not linear"):
        jvp(same, (x,), (x,))
    assert jvp(lambda x: x * same(x).detach(), (x,), (x,))[1].tolist() == [1, 1]


def test_a_custom_rule_covers_only_arguments():
    def f(x):
        hidden = eg.op(lambda a: a * x)
        hidden.gradient(lambda dy, y, a: dy)
        return hidden(x)

    with pytest.raises(eg.GradientError, match="not one of its arguments"):
        jacfwd(f)(eg.ones(2))


def test_a_tangent_sees_the_same_draws():
    def dropped(x):
        return eg.nn.functional.dropout(x, 0.5)

    x = eg.ones(16)
    assert_same(*(y.numpy() for y in jvp(dropped, (x,), (x,))))
    jacobian, y = jacfwd(lambda x: (dropped(x),) * 2, has_aux=True, randomness="same")(x)
    assert_same(jacobian, np.diag(y.numpy()))
    with pytest.raises(eg.TraceError, match="randomness="):
        jacfwd(dropped)(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jvp(eg.sin, x, x), eg.ArgumentError, "a tuple"),
        (lambda x: jvp(eg.sin, (x,), (x, x)), eg.ShapeError, "nested"),
        (lambda x: jvp(eg.sin, (x,), (x[:1],)), eg.ShapeError, "a tangent has shape"),
        (lambda x: jvp(eg.sin, (x.long(),), (x,)), eg.DTypeError, "only floats"),
        (lambda x: jvp(eg.zeros_like, (x,), (x,), strict=True), eg.GradientError, "strict"),
        (lambda x: jvp(lambda a: 1.0, (x,), (x,)), eg.DTypeError, "tensors"),
        (lambda x: vjp(eg.sin, x, has_aux=True), eg.ArgumentError, "a pair"),
        (lambda x: jacrev(eg.sin, has_aux=True)(x), eg.ArgumentError, "a pair"),
        (lambda x: jacrev(eg.sin, 1)(x), eg.ArgumentError, "argnums"),
        (lambda x: jacrev(eg.argmax)(x), eg.DTypeError, "only floats"),
        (lambda x: jacrev(eg.sin, chunk_size=-1), eg.ArgumentError, "chunk_size"),
        (lambda x: jacfwd(eg.add, (0, -2))(x, x), eg.ArgumentError, "argnums"),
        (lambda x: grad(eg.sin)(x), eg.ShapeError, "one number"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(eg.ones(2))
