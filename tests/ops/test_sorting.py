"""Sorting and `topk` at sizes that reach each of their paths, against PyTorch's stable sort."""

import math

import numpy as np
import pytest
import torch
from tiers import mostly_slow

import eingrad as eg

# (rows, length, k): one run, several levels, a ragged last run; picked, in groups, and sorted groups
SIZES = [(3, 29, 29), (2, 33, 33), (5, 200, 200), (1, 4099, 4099), (70, 16, 2), (3, 5003, 7)]
SIZES += [(2, 64, 1), (2, 700, 300), (1, 20_011, 129)]
DTYPES = [torch.float32, torch.float64, torch.int64, torch.bfloat16, torch.int32, torch.uint8]


def with_ties_and_extremes(rows, length, dtype):
    rng = np.random.default_rng(length)
    if dtype.is_floating_point:
        rare = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45]
    else:
        rare = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
    x = torch.tensor(rng.standard_normal((rows, length)).round(2) * 50).to(dtype)
    for number in rare:
        x[torch.tensor(rng.random(x.shape) < 2 / length)] = number
    x[1:2] = rare[1]  # a row that ties with the padding
    return x


@pytest.mark.parametrize(
    ("size", "dtype"), mostly_slow([(size, dtype) for size in SIZES for dtype in DTYPES], 5)
)
def test_positions_are_those_of_a_stable_sort(size, dtype):
    (rows, length, k), descending = size, bool(DTYPES.index(dtype) + SIZES.index(size) & 1)
    x = with_ties_and_extremes(rows, length, dtype)
    expected = x.sort(dim=1, descending=descending, stable=True).indices[:, :k].numpy()
    np.testing.assert_array_equal(eg.topk(x, k, 1, descending).indices.numpy(), expected)
    with eg.interpreted():
        along_columns = eg.topk(x.t().contiguous(), k, 0, descending).indices
    np.testing.assert_array_equal(along_columns.numpy().T, expected)


def test_an_element_can_be_viewed_as_its_bits():
    x = np.float32([1.5, -0.0, math.inf])
    ours = eg.tensor(x)
    assert eg.compute(lambda i: ours[i].view(eg.int32)).tolist() == x.view(np.int32).tolist()
    with pytest.raises(eg.DTypeError, match="one size"):
        eg.compute(lambda i: ours[i].view(eg.int64))
