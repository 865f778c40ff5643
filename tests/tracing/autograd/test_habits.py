"""PyTorch's ways with gradients give PyTorch's results, step by step and under `jit`."""

import pytest
from habits import HABITS, WAYS, check
from tiers import mostly_slow


@WAYS
@pytest.mark.parametrize("name", HABITS)
def test_interpreted(name, wrap, interpreted):
    check(name, wrap)


@WAYS
@pytest.mark.parametrize("name", mostly_slow(HABITS, every=100))
def test_compiled(name, wrap):
    check(name, wrap)
