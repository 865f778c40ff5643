"""Operators whose methods depend on sizes still serve a range of them with one program."""

import pytest
from open_sizes import poisoned
from support import assert_close, counted
from tiers import mostly_bulk

import eingrad as eg
from eingrad.nn import functional as F


def ids_for(x):
    return eg.arange(x.shape[0]) // 2


def gram(x):
    return x @ x.T / 50 + eg.eye(x.shape[0])


OPEN = {
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "index_add": lambda x: x.index_add(0, ids_for(x), x),
    "scatter_reduce": lambda x: x[:, 0].scatter_reduce(0, ids_for(x), x[:, 1], "amax"),
    "products": lambda x: x[:, 0].scatter_reduce(0, ids_for(x), x[:, 1], "prod"),
    "nonzero": lambda x: (x > 0).nonzero(size=9),
    "bincount": lambda x: ids_for(x).bincount(size=x.shape[0]),
    "searchsorted": lambda x: eg.searchsorted(x[:, 0].sort().values, x),
    "meshgrid": lambda x: eg.stack(eg.meshgrid(x[:, 0], x[:, 1], indexing="xy")),
    "diag": lambda x: x[:, 0].diag(1).diag(1),
    "unfold": lambda x: x.unfold(0, 3, 2) + x.new_zeros(x.shape[0], 1, 1)[:1],
    "cdist": lambda x: eg.cdist(x, x) + F.cosine_similarity(x[:, None], x, -1),
    "median": lambda x: x.median(0).values + x.cummax(0).values,
    "solve_triangular": lambda x: eg.linalg.solve_triangular(gram(x), x, upper=False),
    "factors": lambda x: eg.linalg.solve(gram(x), x) + eg.linalg.cholesky(gram(x)) @ x,
    "ctc_loss": lambda x: F.ctc_loss(
        x[:, None], eg.tensor([[1, 2]]), eg.tensor(x.shape[0])[None], [2]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPEN)
def test_sizes_stay_open(name, normal):
    function, traces = counted(OPEN[name])
    for length in (40, 47, 70, 53, 36):
        x = eg.tensor(normal(length, 3))
        with eg.interpreted():
            expected = OPEN[name](x)
        with poisoned():
            assert_close(function(x), expected)
        if length == 47:
            so_far = len(traces)
    assert len(traces) == so_far


IMAGES = {
    "conv2d": lambda x: F.conv2d(x, eg.ones(3, 2, 3, 3), stride=2),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x, eg.ones(2, 3, 3, 3)),
    "unfold": lambda x: F.unfold(x, 3),
    "pools": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
    "interpolate": lambda x: F.interpolate(F.pad(x, (1, 2, 2, 1), "reflect"), scale_factor=2),
}


@pytest.mark.parametrize("name", mostly_bulk(IMAGES, 5))
def test_wide_and_tall_images_share_a_program(name, normal):
    (function, traces), counts = counted(IMAGES[name]), []
    for sizes in [(9, 12), (10, 13), (14, 8), (11, 11)]:
        x = eg.tensor(normal(1, 2, *sizes))
        with eg.interpreted():
            expected = IMAGES[name](x)
        assert_close(function(x), expected)
        counts.append(len(traces))
    assert counts[1] == counts[-1]
