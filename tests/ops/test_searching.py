"""Operators whose results' shapes depend on the data."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import assert_same

import eingrad as eg
from eingrad.tracing.trees import leaves_of

IDS = np.array([[3, 0, 3, 7], [7, 7, 0, 1]])
CALLS = {
    "nonzero": lambda x, **size: x.nonzero(**size),
    "as_tuple": lambda x, **size: x.nonzero(as_tuple=True, **size),
    "argwhere": lambda x, **size: x.argwhere(**size),
    "masked_select": lambda x, **size: x.float().masked_select(x[..., :1] > 3, **size),
    "bincount": lambda x, **size: x.flatten().bincount(minlength=2, **size),
    "weights": lambda x, **size: x.flatten().bincount(x.flatten() / 4, **size),
    "unique": lambda x, **size: x.unique(return_inverse=True, return_counts=True, **size),
    "consecutive": lambda x, **size: x.unique_consecutive(True, True, **size),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_outside_jit_they_give_pytorchs_results(name, compiled):
    for array in (IDS, IDS * 0, IDS[:0]):
        expected = leaves_of(CALLS[name](torch.tensor(array)))
        with nullcontext() if compiled else eg.interpreted():
            found = leaves_of(CALLS[name](eg.tensor(array)))
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
            assert f"torch.{ours.dtype}" == str(theirs.dtype) or not array.size


@pytest.mark.parametrize("name", CALLS)
def test_inside_jit_they_need_a_size(name, interpreted):
    with pytest.raises(eg.TraceError, match="pass size="):
        eg.jit(CALLS[name])(IDS)
    exact = leaves_of(CALLS[name](torch.tensor(IDS)))[0]
    padded = leaves_of(eg.jit(CALLS[name])(IDS, size=11))[0]
    assert padded.shape[0] == 11
    assert_same(padded[: len(exact)], exact)
    assert (
        padded[len(exact) :] == (-1 if name in ("nonzero", "as_tuple", "argwhere") else 0)
    ).all()


def test_a_small_size_cuts_a_list_but_loses_no_count(interpreted):
    x = eg.tensor(IDS)
    assert x.nonzero(size=2).tolist() == [[0, 0], [0, 2]]
    assert [y.tolist() for y in x.unique(return_counts=True, size=2)] == [[0, 1], [2, 1]]
    for ids in (x[0], -x[0]):
        with pytest.raises(IndexError):
            ids.bincount(size=7)


def test_gradients_reach_selected_elements_and_weights(interpreted):
    x, ids = eg.tensor([1.0, -2.0, 3.0]), eg.tensor([1, 0, 1])
    assert eg.grad(lambda x: x.masked_select(x > 0, size=4).square().sum())(x).tolist() == [2, 0, 6]
    assert eg.grad(lambda x: ids.bincount(x, size=2)[1])(x).tolist() == [1, 0, 1]
