"""Draws follow their distributions."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
from scipy import stats

import eingrad as eg
from eingrad.nn import functional as F, init

COUNT = 20_000
UNLIKELY = 1e-3


@pytest.fixture(autouse=True, params=[False, pytest.param(True, marks=pytest.mark.slow)])
def interpreted_or_compiled(request):
    with nullcontext() if request.param else eg.interpreted():
        yield


@pytest.mark.parametrize(
    ("fill", "law"),
    [
        (lambda x: x.exponential_(2), stats.expon(0, 0.5)),
        (lambda x: x.cauchy_(1, 3), stats.cauchy(1, 3)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: eg.normal(x + 1, 2), stats.norm(1, 2)),
        (lambda x: eg.normal(1, 2, x.shape), stats.norm(1, 2)),
        (lambda x: init.trunc_normal_(x, std=0.02), stats.norm(0, 0.02)),
        (lambda x: init.trunc_normal_(x, 1, 2, 0, 5), stats.truncnorm(-0.5, 2, 1, 2)),
        (lambda x: init.trunc_normal_(x, 0, 1, 9, 12), stats.truncnorm(9, 12)),
    ],
)
def test_continuous_draws(fill, law):
    assert stats.kstest(fill(eg.zeros(COUNT)).numpy(), law.cdf).pvalue > UNLIKELY


WEIGHTS = np.float32([2, 0, 1, 5, 0])
SHARES = WEIGHTS / 8
# Each comes second if another comes first, and then it does among the rest.
SECOND = SHARES * ((SHARES / (1 - SHARES)).sum() - SHARES / (1 - SHARES))
ROWS = np.tile(WEIGHTS, (COUNT, 1))


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda: eg.multinomial(WEIGHTS, COUNT, True), SHARES),
        (lambda: eg.multinomial(ROWS, 1), SHARES),
        (lambda: eg.multinomial(ROWS, 2)[:, 0], SHARES),
        (lambda: eg.multinomial(ROWS, 2)[:, 1], SECOND),
        (lambda: F.gumbel_softmax(eg.log(ROWS), 0.5, True).argmax(1), SHARES),
        (lambda: eg.full((COUNT,), 0.3).bernoulli(), [0.7, 0.3]),
        (lambda: eg.zeros(COUNT, dtype=eg.bool).bernoulli_(0.2), [0.8, 0.2]),
        (lambda: eg.zeros(COUNT).geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
        (lambda: eg.randint_like(eg.zeros(COUNT), 1, 3), [0, 0.5, 0.5]),
        (lambda: eg.randperm(COUNT)[: COUNT // 10] * 2 // COUNT, [0.5, 0.5]),
    ],
)
def test_discrete_draws(draw, chances):
    counts = np.bincount(draw().numpy().astype(int).ravel(), minlength=len(chances))
    chances = np.float64(chances) / np.float64(chances).sum()
    assert not counts[chances == 0].any()
    assert (
        stats.chisquare(counts[chances > 0], counts.sum() * chances[chances > 0]).pvalue > UNLIKELY
    )


def test_draws_without_replacement_are_distinct_and_follow_their_generator():
    def draws():
        source = eg.Generator(3)
        orders = eg.randperm(9, generator=source), eg.ones(9).multinomial(9, generator=source)
        return [order.tolist() for order in orders]

    assert draws() == draws()
    assert all(sorted(order) == list(range(9)) != order for order in draws())


@pytest.mark.parametrize("n", [5000, 8192])
def test_a_long_permutation_shows_no_pattern(n):
    orders = np.array([eg.randperm(n).numpy() for _ in range(4)])
    assert (np.sort(orders) == np.arange(n)).all()
    # Each number is compared with its place, with its neighbour, and with the same place's in another draw.
    for other in (np.arange(n) + 0 * orders, np.roll(orders, 1, 1), np.roll(orders, 1, 0)):
        for digit in (lambda x: x % 8, lambda x: x * 8 // n):
            pairs = np.bincount((8 * digit(orders) + digit(other)).ravel(), minlength=64)
            assert stats.chisquare(pairs, ddof=14).pvalue > UNLIKELY


def test_a_fill_returns_the_parameter_itself():
    weight = eg.nn.Parameter(eg.zeros(2, 2))
    assert init.trunc_normal_(tensor=weight) is init.orthogonal_(weight) is weight
    assert weight.requires_grad and weight.is_leaf


def test_a_hard_choice_has_the_soft_ones_gradient():
    def slope(hard):
        eg.manual_seed(0)
        return eg.grad(lambda x: F.gumbel_softmax(x, hard=hard)[0])(eg.zeros(3)).tolist()

    assert slope(True) == slope(False) and any(slope(True))


def test_alpha_dropout_keeps_the_moments():
    x = eg.randn(COUNT)
    y = eg.nn.AlphaDropout(0.3)(x)
    assert abs(y.mean()) < 0.03 and abs(y.std() - 1) < 0.03
    assert abs(stats.mode(y.numpy()).count / COUNT - 0.3) < 0.02


@pytest.mark.parametrize(("layer", "rank"), [(eg.nn.Dropout1d, 1), (eg.nn.Dropout3d, 3)])
def test_whole_channels_are_dropped(layer, rank):
    channels = layer(0.5)(eg.ones(4, 50, *[2] * rank)).flatten(2)
    assert set(channels.sum(2).flatten().tolist()) == {0, 2 * 2**rank}


@pytest.mark.parametrize(
    "call",
    [
        lambda: eg.tensor([1.0, -1.0]).multinomial(1),
        lambda: eg.tensor([1.0, math.nan]).multinomial(2),
        lambda: eg.tensor([[1.0], [0.0]]).multinomial(1),
        lambda: eg.ones(2).multinomial(3),
        lambda: eg.tensor([1.5]).bernoulli(),
        lambda: eg.normal(0, -eg.ones(2)),
        lambda: init.trunc_normal_(eg.ones(2), a=3),
    ],
)
def test_impossible_distributions_are_refused(call):
    with pytest.raises(eg.ArgumentError):
        call()
