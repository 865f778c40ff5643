"""Compiled results that an algorithm's order of work, or a term that is usually zero, could spoil."""

import math

import numpy as np
import pytest
import torch
from support import assert_same

import eingrad as eg
import eingrad.nn.functional as F


@pytest.mark.parametrize("name", ["scatter", "scatter_add"])
def test_bools_are_scattered(name):
    x, values = torch.tensor([False, True, True, False]), torch.tensor([True, True, False, False])
    index = torch.tensor([0, 1, 2, 3])
    assert_same(getattr(eg, name)(x, 0, index, values), getattr(torch, name)(x, 0, index, values))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("cumprod", [0] + [1e5] * 15),
        ("cumprod", [1e-30, 1e25, 1e25, 1e-20]),
        ("cumsum", [-3e38, 3e38, 3e38, -3e38]),
    ],
)
def test_a_prefix_does_not_overflow_because_its_last_elements_would(name, numbers):
    x = torch.tensor(numbers)
    np.testing.assert_allclose(getattr(eg, name)(x, 0), getattr(torch, name)(x, 0), rtol=1e-6)


def test_running_sums_of_probabilities_never_fall(normal):
    sums = eg.cumsum(np.maximum(normal(200, 250), 0), 1).numpy()
    assert (np.diff(sums) >= 0).all()


def test_infinite_statistics_give_infinite_results():
    x, one = eg.tensor([[1.0], [2.0]]), eg.ones(1)
    assert F.batch_norm(x, one * math.inf, one).tolist() == [[-math.inf]] * 2
    assert F.batch_norm(x, one * 0, one, one * math.inf).tolist() == [[math.inf]] * 2
    assert eg.tensor([3e38] * 3).std().item() == math.inf
