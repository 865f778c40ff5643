"""Subscripts that come from an index by way of floats, which are stored once for all rows."""

import random

import numpy as np
import pytest
import torch
from open_sizes import all_sizes_open
from support import assert_close, assert_same
from tiers import seeds

import eingrad as eg
import eingrad.nn.functional as F

MODES = [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("linear", 1), ("trilinear", 3)]


def has_table(f, *args):
    passes = eg.explain(f, *args, passes=True).passes
    return passes["store coordinates"] != passes["inline arithmetic"]


def stretched(x):
    return eg.compute(lambda b, i: x[b, (i.to("float32") * 0.37).to("int64")], (x.shape[0], 50))


@seeds(5, 3, 100)
def test_generated_resamplings_agree_with_pytorch(seed, normal):
    rng, (mode, rank) = random.Random(seed), MODES[seed % len(MODES)]
    x = normal(rng.randint(2, 3), rng.randint(33, 40), *(rng.randint(3, 12) for _ in range(rank)))
    size = [rng.randint(13, 21) for _ in range(rank)]
    options = {"align_corners": None if mode == "nearest" else rng.random() < 0.5}
    dy = normal(*x.shape[:2], *size)

    @eg.jit
    def f(x, dy):
        y = F.interpolate(x, size, mode=mode, **options)
        return y, *eg.gradients([y], [x], [dy])

    theirs = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(theirs, size, mode=mode, **options)
    y.backward(torch.tensor(dy))
    assert has_table(f, x, dy)
    for actual, expected in zip(f(x, dy), (y.detach(), theirs.grad), strict=True):
        assert_close(actual, expected.numpy())


def test_a_users_own_lookup_in_a_scan_and_for_any_batch(normal):
    xs, places = normal(3, 70, 20), (np.arange(50, dtype="f") * np.float32(0.37)).astype(int)
    assert has_table(stretched, xs[0]) and not has_table(stretched, xs[0, :2])
    in_scan = eg.jit(lambda xs: eg.scan(lambda c, x: (c, stretched(x)), eg.zeros(1), xs)[1])
    assert_same(in_scan(xs), xs[..., places])
    with all_sizes_open():
        f = eg.jit(stretched)
        for rows in (70, 67):
            assert_same(f(xs[0, :rows]), xs[0, :rows][:, places])


def test_a_coordinate_out_of_bounds_is_still_refused(normal):
    with pytest.raises(IndexError):
        eg.jit(stretched)(normal(70, 18))
