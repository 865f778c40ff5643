"""Routed operands and segments, on the GPU's schedules and atomics."""

import pytest
from routed_forms import Experts, Segments
from tiers import mostly_bulk


def seeds(count, every):
    slow = (pytest.param(k, marks=pytest.mark.slow) for k in range(count, 100))
    return [*mostly_bulk(range(count), every), *slow]


@pytest.mark.parametrize("seed", seeds(4, 4))
def test_generated_experts_match_the_interpreter(seed, gpu):
    Experts(seed).check("cuda")


@pytest.mark.parametrize("seed", seeds(6, 5))
def test_generated_segments_agree_with_pytorch(seed, gpu):
    Segments(seed).check("cuda")
