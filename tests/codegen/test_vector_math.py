import math

import numpy as np
import pytest
import torch

import eingrad as eg

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.72, 88.73, -103.9, 1e-45, 3.4e38]
MOST_ULP = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1.5,
    "log1p": 2,
    "tanh": 3,
    "sigmoid": 3,
    "erf": 3,
    "sin": 3,
    "cos": 3,
}


@pytest.mark.parametrize("name", MOST_ULP)
def test_float32_functions_are_within_a_few_ulp_everywhere(name):
    rng = np.random.default_rng(0)
    every_magnitude = rng.integers(2**32, size=200_000, dtype=np.uint32).view(np.float32)
    near_zeros_of_sine = np.arange(20_000) * (np.pi / 2)
    ordinary = np.concatenate([rng.uniform(-scale, scale, 200_000) for scale in (1, 6, 110)])
    x = np.concatenate([every_magnitude, np.float32([*SPECIAL, *near_zeros_of_sine, *ordinary])])
    exact = getattr(torch, name)(torch.tensor(x).double())
    actual, rounded = getattr(eg, name)(x).numpy(), exact.float().numpy()
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    ulps = np.abs(actual[finite] - exact.numpy()[finite]) / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= MOST_ULP[name]
    assert (np.signbit(actual) == np.signbit(rounded))[x == 0].all()


def test_functions_saturate_exactly():
    x = eg.tensor([-1e9, -30.0, 30.0, 1e9])
    assert eg.erf(x).tolist() == eg.tanh(x).tolist() == [-1, -1, 1, 1]
    assert eg.nn.functional.gelu(x).tolist() == [0, 0, 30, 1e9]
