"""Checks that have no literal results: statistics, structure, and LAMB's forms."""

import numpy as np
import pytest
from support import assert_close, assert_same, run_python

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim


def test_uniform_numbers_inside_a_program():
    draw, keyed = eg.jit(lambda: eg.rand(100_000)), eg.jit(lambda key: eg.rand(5, generator=key))
    first = draw().numpy()[:10_000]
    assert [first.mean(), first.var()] == pytest.approx([1 / 2, 1 / 12], abs=0.01)
    assert not np.array_equal(first, draw().numpy()[:10_000])
    code = "import eingrad as eg; print(eg.rand(5, generator=eg.Generator(7)).tolist())"
    assert run_python("-c", code) == f"{keyed(eg.Generator(7)).tolist()}\n"


def test_dropout_keeps_about_half():
    y, pull_back = eg.vjp(nn.Dropout(0.5), eg.ones(22, 33, 55))
    for result in (y, *pull_back(eg.ones_like(y))):
        assert 0.4 < (result.numpy() != 0).mean() < 0.6


def test_running_does_not_initialise_again(normal):
    model = nn.Sequential(nn.Linear(784, 30), nn.ReLU(), nn.Linear(30, 10))
    weights = [nn.init.normal_(model[k].weight, 0, 0.02) for k in (0, 2)]
    before = [w.numpy() for w in weights]
    for w in before:
        assert [w.mean(), w.std()] == pytest.approx([0, 0.02], abs=0.01)
    step = eg.jit(
        lambda x, t: optim.clip_grad_norm(
            eg.gradients(F.cross_entropy(model(x), t), model.parameters()), 1.0
        )
    )
    for _ in range(500):
        step(normal(10, 784), np.arange(10))
    assert all(np.array_equal(w.numpy(), old) for w, old in zip(weights, before, strict=True))


@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["eager", "jit"])
def test_lazy_linear(run, normal):
    layer, x = nn.LazyLinear(20), normal(20, 30, 10)
    with pytest.raises(eg.ArgumentError, match="call the model once"):
        optim.SGD(layer.parameters())
    first = run(layer)(x).numpy()
    np.testing.assert_allclose(run(layer)(x.reshape(600, 10)), first.reshape(600, 20), atol=1e-5)
    assert [p.shape for p in optim.SGD(layer.parameters()).params] == [(20, 10), (20,)]


def test_transposed_operands(normal):
    def both_ways(f, *arrays):
        plain, stored = ([eg.tensor(x if flag else x.mT) for x in arrays] for flag in (True, False))
        assert not stored[0].mT.is_contiguous() and np.shares_memory(
            np.from_dlpack(stored[0].mT), np.from_dlpack(stored[0])
        )
        transposed = eg.jit(lambda *xs: f(*(x.mT for x in xs)))(*stored)
        for a, b in zip(eg.jit(f)(*plain), transposed, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5, rtol=0)

    labels = eg.tensor([0, 3, 1])
    both_ways(
        lambda a, b: (
            a + b,
            a + b[0],
            a * b,
            a.sum(0),
            *eg.value_and_grad(F.cross_entropy)(a, labels),
            a.add_(b),
        ),
        normal(3, 4),
        normal(3, 4),
    )
    both_ways(lambda a, b: (a @ b, a[None].bmm(b[None])), normal(330, 620) / 25, normal(620, 102))


def test_a_hundred_products_in_place_are_one_pass():
    a = eg.full((100, 64000), 1.5)

    @eg.jit
    def scale(b):
        for _ in range(100):
            a.mul_(b)

    program = scale.compile(eg.ones(64000))
    program(eg.ones(64000))
    assert len(program.kernels) == 1 and program.memory_bytes == 0 and (a.numpy() == 1.5).all()


def test_blur(normal):
    picture = normal(1, 1, 40, 50)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(picture[0, 0], 5), (11, 11))
    assert_close(
        F.conv2d(picture, eg.full((1, 1, 11, 11), 1 / 121), padding=5)[0, 0], windows.mean((2, 3))
    )


SETTINGS = {"lr": 0.002, "betas": (0.9, 0.98), "eps": 1e-9, "weight_decay": 0.0}


def lamb_reference(w, g, m, v, t=1, decay=0.0):
    m, v = 0.9 * m + 0.1 * g, 0.98 * v + 0.02 * g * g
    u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.98**t)) + 1e-9) + decay * w
    return w - 0.002 * np.linalg.norm(w) / np.linalg.norm(u) * u, m, v


@pytest.mark.parametrize(
    ("state_type", "gradient_type"), [("float32",) * 2, ("float16",) * 2, ("float32", "float16")]
)
@pytest.mark.parametrize("in_place", ["wmv", "", "mv", "w"])
def test_lamb(state_type, gradient_type, in_place):
    w, g, m, v = data = 1 - np.random.default_rng(0).random((4, 10), "f")
    state = [eg.tensor(x, state_type) for x in (w, m, v)]
    before = [x.numpy() for x in state]

    @eg.jit
    def step(g, w, m, v):
        new = optim.lamb_update(w, g, m, v, 1, **SETTINGS)
        return [
            x.assign(y) if name in in_place else y
            for name, x, y in zip("wmv", (w, m, v), new, strict=True)
        ]

    results = step(eg.tensor(g, gradient_type), *state)
    for name, x, old, actual, expected in zip(
        "wmv", state, before, results, lamb_reference(*data.astype(float)), strict=True
    ):
        bound = (
            np.maximum(128 * np.spacing(np.float32(expected)), 1.2e-7)
            if gradient_type == "float32"
            else 1e-3
        )
        assert actual.dtype == state_type and (np.abs(actual.numpy() - expected) <= bound).all()
        assert_same(x, actual.numpy() if name in in_place else old)


def test_lamb_as_an_optimizer_and_with_a_zero_norm(normal):
    w, m, v = normal(10, dtype="float64"), 0, 0
    weight, zero = nn.Parameter(w), nn.Parameter([0.0, 0.0])
    opt = optim.LAMB([weight], **SETTINGS | {"weight_decay": 0.1})
    for t in (1, 2, 3):
        opt.step([g := normal(10, dtype="float64")])
        w, m, v = lamb_reference(w, g, m, v, t, 0.1)
    assert_close(weight, w)
    optim.LAMB([zero], lr=0.1).step([np.float32([1, -2])])
    assert zero.tolist() == pytest.approx([-0.1, 0.1], abs=1e-5)
