"""Routed operands and segments, on the GPU's schedules and atomics."""

from routed_forms import Experts, Segments
from tiers import seeds


@seeds(4, 4, 100)
def test_generated_experts_match_the_interpreter(seed, gpu):
    Experts(seed).check("cuda")


@seeds(6, 5, 100)
def test_generated_segments_agree_with_pytorch(seed, gpu):
    Segments(seed).check("cuda")
