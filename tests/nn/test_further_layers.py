"""The less used layers and fills, against PyTorch's."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import assert_close

import eingrad as eg
from eingrad import nn

X, Y, Z = np.random.default_rng(0).standard_normal((3, 4, 6), "f")
SIGNS, CLASSES = np.array([1, -1, -1, 1]), np.array([1, 0, 5, 2])
# The arguments of each, and then those of its call.
LAYERS = {
    "CELU": ([0.5], [X]),
    "Threshold": ([0.1, 2.0], [X]),
    "Hardshrink": ([0.3], [X]),
    "Softshrink": ([0.3], [X]),
    "Tanhshrink": ([], [X]),
    "Softmin": ([0], [X]),
    "Unflatten": ([1, (2, 3)], [X]),
    "ChannelShuffle": ([2], [X[None]]),
    "Unfold": ([2, 1, 1, 2], [X[None]]),
    "Fold": ([(3, 4), 2], [X]),
    "CosineSimilarity": ([0], [X, Y]),
    "PairwiseDistance": ([1, 0.1, True], [X, Y]),
    "CTCLoss": ([1, "sum"], [X, CLASSES[1:], np.array(4), np.array(3)]),
    "PoissonNLLLoss": ([False, True], [X * X, Y * Y]),
    "GaussianNLLLoss": ([], [X, Y, Z * Z]),
    "SoftMarginLoss": ([], [X[:, 0], SIGNS]),
    "MultiLabelSoftMarginLoss": ([], [X, np.float32(Y > 0)]),
    "MarginRankingLoss": ([0.5], [X[:, 0], Y[:, 0], SIGNS]),
    "HingeEmbeddingLoss": ([0.5], [X[:, 0], SIGNS]),
    "CosineEmbeddingLoss": ([-0.5], [X, Y, SIGNS]),
    "TripletMarginLoss": ([0.5, 1], [X, Y, Z]),
    "MultiMarginLoss": ([2, 0.5], [X, CLASSES]),
    "MultiLabelMarginLoss": ([], [X[0, :4], np.array([2, 0, -1, 1])]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, interpreted):
    settings, arrays = LAYERS[name]
    expected = getattr(torch.nn, name)(*settings)(*map(torch.tensor, arrays))
    assert_close(getattr(nn, name)(*settings)(*map(eg.tensor, arrays)), expected)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [("eye_", (3, 5), {}), ("dirac_", (4, 3, 3, 2), {}), ("dirac_", (6, 2, 5), {"groups": 2})],
)
def test_fills_with_ones(name, shape, options, interpreted):
    expected = getattr(torch.nn.init, name)(torch.ones(shape), **options)
    assert getattr(nn.init, name)(eg.ones(shape), **options).tolist() == expected.tolist()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(40, 40), (9, 2, 2), (3, 7)])
def test_orthogonal_fill(shape, compiled):
    with nullcontext() if compiled else eg.interpreted():
        x = nn.init.orthogonal_(eg.zeros(shape), 2).numpy().reshape(shape[0], -1)
    assert_close(np.linalg.svd(x, compute_uv=False), np.full(min(x.shape), 2.0))
    assert np.count_nonzero(x) == x.size
