"""PyTorch's ways with gradients give PyTorch's results, step by step and under `jit`."""

import numpy as np
import pytest
import torch
from habits import HABITS
from support import assert_close
from tiers import mostly_slow

import eingrad as eg
from eingrad.tracing.trees import leaves_of


def results_of(name, library, wrap=lambda f: f):
    rng = np.random.default_rng(0)
    step = wrap(HABITS[name](library, lambda *shape: library.tensor(rng.standard_normal(shape))))
    return leaves_of([step() for _ in range(3)])


def check(name, wrap):
    for ours, theirs in zip(results_of(name, eg, wrap), results_of(name, torch), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_close(ours, theirs.detach())
        else:
            assert ours is theirs


WAYS = pytest.mark.parametrize("wrap", [lambda f: f, eg.jit], ids=["stepwise", "jit"])


@WAYS
@pytest.mark.parametrize("name", HABITS)
def test_interpreted(name, wrap, interpreted):
    check(name, wrap)


@WAYS
@pytest.mark.parametrize("name", mostly_slow(HABITS, every=100))
def test_compiled(name, wrap):
    check(name, wrap)
