"""Skipping the blocks that a mask rules out must change no result."""

import pytest
from instruction_sets import compiled_for, machines
from mask_grammar import case, check_partial_writes, small_blocks
from support import assert_close
from tiers import mostly_bulk

import eingrad as eg


@pytest.mark.parametrize(
    "seed",
    [
        *mostly_bulk(range(16), 3),
        *(pytest.param(k, marks=pytest.mark.slow) for k in range(16, 560)),
    ],
)
def test_generated_masks_match_the_interpreter(seed):
    made, targets = case(seed), machines(seed)
    with eg.interpreted():
        expected = made.step(*made.arrays)
    with small_blocks((16, 32, 64)[seed % 3]), compiled_for(targets[seed // 3 % len(targets)]):
        for actual, wanted in zip(made.step(*made.arrays), expected, strict=True):
            assert_close(actual, wanted, 1e-4)


def test_state_is_written_in_part():
    check_partial_writes("cpu")
