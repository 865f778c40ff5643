"""Writes through views reach the base wherever PyTorch's do."""

import random

import numpy as np
import pytest
import torch
from program_grammar import Generator
from programs import Torch
from support import assert_same

import eingrad as eg


@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["at once", "jit"])
@pytest.mark.parametrize(
    ("shape", "reshaped"),
    [((7, 33, 33), (9, -1)), ((10, 3, 5), (3, 50)), ((3, 5, 5, 3), (5, 5, 9))],
)
def test_a_reshape_whose_axes_do_not_line_up_is_a_view(run, shape, reshaped):
    x = eg.zeros(shape)
    run(lambda x: x.reshape(reshaped).add_(1))(x)
    assert_same(x, np.ones(shape))


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_chains_of_views_share_memory_exactly_where_pytorchs_do(count, interpreted):
    for seed in range(count):
        rng = random.Random(seed)
        generator = Generator(rng, Torch())
        shape = [rng.choice([1, 2, 3, 4, 5, 6, 7, 9, 10, 12, 15]) for _ in range(rng.randint(1, 4))]
        view = base = torch.zeros(shape)
        text = "x"
        for _ in range(rng.randint(1, 5)):
            step = f".reshape({generator.factored(view.numel())})"
            step = step if rng.random() < 0.4 else generator.viewed("", view)
            if "expand" not in step:
                view, text = eval(f"x{step}", {"x": view}), text + step
        numbers = torch.arange(1.0, view.numel() + 1).reshape(view.shape)
        view.copy_(numbers)
        x, write = eg.zeros(shape), eval(f"lambda x, numbers: {text}.copy_(numbers)")
        (eg.jit(write) if seed % 2 else write)(x, numbers)
        assert np.array_equal(x, base.numpy()), f"{text} for shape {shape}"


# Each picks distinct elements of a vector of 60, in a way that no formula inverts.
SCRAMBLES = {
    "squares": (lambda i: i * i, 7),
    "a stride that wraps": (lambda i: 7 * i % 60, 31),
    "rows that interleave": (lambda i, j: 3 * i + 5 * j, (5, 3)),
}


@pytest.mark.parametrize("name", SCRAMBLES)
def test_any_view_of_distinct_elements_can_be_written_and_differentiated(name, normal):
    f, shape = SCRAMBLES[name]
    places = f(*np.indices(np.atleast_1d(shape)))
    x, new, weights = normal(60), normal(*places.shape), normal(60)
    new.flat[:2] = -0.0, np.nan
    expected, kept = x.copy(), weights.copy()
    expected[places], kept[places] = new, 0

    @eg.jit
    def written(x, new):
        y = x.clone()
        eg.reindex(y, f, shape).assign(new)
        return y, *eg.gradients(y, [x, new], eg.tensor(weights))

    y, dx, dnew = written(x, new)
    assert y.numpy().tobytes() == expected.tobytes()
    assert_same(dx, kept)
    assert_same(dnew, weights[places])
    eg.reindex(at_once := eg.tensor(x), f, shape).assign(new)
    assert_same(at_once, expected)


@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["at once", "jit"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:2].expand(3, 2),
        lambda x: eg.reindex(x, lambda i, j: i + j, (2, 2)),
        lambda x: eg.reindex(x, lambda i: i * i % 8, 4),
    ],
)
def test_a_view_whose_elements_coincide_cannot_be_written(run, view):
    x = eg.zeros(60)
    with pytest.raises(eg.ArgumentError, match="several of its elements"):
        run(lambda x: view(x).add_(1))(x)
    assert_same(x, np.zeros(60))
