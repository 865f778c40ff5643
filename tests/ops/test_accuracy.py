"""Functions that are formulas keep their digits from the least numbers to the greatest."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import eingrad as eg

SMALL, LARGE = np.geomspace(1e-30, 1, 300, endpoint=False), np.geomspace(1, 1e30, 300)
NEAR_ONE = 1 - np.geomspace(1e-7, 0.5, 300)
UNIT, POSITIVE = np.r_[SMALL, NEAR_ONE], np.r_[SMALL, NEAR_ONE, 2 - NEAR_ONE, LARGE]


def both_signs(x):
    return np.r_[x, -x]


# Where each is tried, and how many roundings it may be off by.
FUNCTIONS = {
    "tan": (both_signs(np.r_[SMALL, np.linspace(1, 99, 300)]), 4),
    "asin": (both_signs(UNIT), 4),
    "acos": (both_signs(UNIT), 4),
    "atan": (both_signs(POSITIVE), 4),
    "sinh": (both_signs(np.r_[SMALL, np.linspace(1, 89.4, 300)]), 4),
    "cosh": (both_signs(np.r_[SMALL, np.linspace(1, 89.4, 300)]), 4),
    "asinh": (both_signs(POSITIVE), 4),
    "acosh": (np.r_[2 - NEAR_ONE, LARGE], 4),
    "atanh": (both_signs(UNIT), 4),
    "log2": (POSITIVE, 4),
    "log10": (POSITIVE, 4),
    "erfc": (both_signs(np.r_[SMALL, np.linspace(0, 9, 300)]), 16),
    "erfcx": (np.r_[POSITIVE, np.linspace(-9, 9, 300)], 64),
    "erfinv": (both_signs(UNIT), 16),
    "ndtri": (np.r_[SMALL[:-5], NEAR_ONE[:-20]], 16),
    "lgamma": (np.r_[SMALL[:-5], LARGE[10:], np.linspace(4, 20, 100)], 32),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_relative_errors(name, dtype, compiled):
    points, roundings = FUNCTIONS[name]
    ours, theirs = (getattr(lib, name, None) or getattr(lib.special, name) for lib in (eg, torch))
    x = points.astype(dtype)
    with nullcontext() if compiled else eg.interpreted():
        found = ours(x).numpy()
    expected = theirs(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(found, expected, rtol=roundings * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_whole_results_are_exact(dtype, compiled):
    twos, tens = np.arange(-120.0, 120), np.arange(0.0, 11)
    with nullcontext() if compiled else eg.interpreted():
        assert eg.log2((2**twos).astype(dtype)).tolist() == twos.tolist()
        assert eg.exp2(twos.astype(dtype)).tolist() == (2**twos).tolist()
        assert eg.log10((10**tens).astype(dtype)).tolist() == tens.tolist()
        sides = (np.outer([5, 12], 2**twos)).astype(dtype)
        assert eg.hypot(*sides).tolist() == (13 * 2**twos).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FUNCTIONS, "sinc", "logit", "digamma"])
def test_second_derivatives(name, interpreted):
    function = getattr(eg, name, None) or getattr(eg.special, name)
    points = [1.2, 3, 25] if name == "acosh" else [0.05, 0.3, 0.5, 0.8]
    if name in ("sinh", "cosh", "asinh", "sinc", "erfinv", "erfcx"):
        points += [0, -0.7]
    assert eg.gradcheck(function, eg.tensor(points))
