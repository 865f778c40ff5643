import numpy as np
import pytest
from support import assert_same, check_against_interpreter

import eingrad as eg
import eingrad.nn.functional as F


def test_uniform_draws_are_uniform_and_independent():
    a, b = eg.rand(400_000).numpy(), eg.rand(400_000).numpy()
    assert a.min() >= 0 and a.max() < 1
    # Chi-squared over pairs: of neighbours, of elements a row apart, and of successive draws.
    for first, second in ((a[:-1], a[1:]), (a[:-256], a[256:]), (a, b)):
        counts = np.histogram2d(first, second, 32, [[0, 1]] * 2)[0]
        assert abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - 1023) < 4 * 2046**0.5


def test_normal_and_integer_draws():
    x = eg.randn(200_000).numpy()
    assert [x.mean(), x.std(), (x**4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.02)
    assert np.bincount(eg.randint(2, 5, (30_000,)).numpy()) == pytest.approx(
        [0, 0, 1e4, 1e4, 1e4], rel=0.03
    )


def test_a_seed_gives_the_same_numbers_eagerly_compiled_and_interpreted():
    def draws():
        return eg.stack([eg.rand(3, 50), eg.rand(3, 50)])

    eager = draws()
    eg.manual_seed(0)
    assert_same(eg.jit(draws)(), eager)
    check_against_interpreter(eg.jit(draws))


def test_dropout_masks_agree_with_their_gradients_and_differ_everywhere_else():
    @eg.jit
    def step(x, p):
        first, second = F.dropout(x, p), F.dropout(x, p)
        return first, second, eg.gradients(first.sum(), [x])[0]

    first, second, gradient = (y.numpy() for y in step(eg.ones(2000), 0.5))
    assert_same(gradient, first)
    assert set(first) == {0, 2} and 0.45 < (first == 0).mean() < 0.55
    assert 0.45 < (first == second).mean() < 0.55
    assert 0.45 < (first == step(eg.ones(2000), 0.5)[0].numpy()).mean() < 0.55
    assert not np.any([y.numpy() for y in step(eg.ones(2000), 1.0)])
