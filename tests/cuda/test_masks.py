"""On a GPU too, skipping the blocks that a mask rules out must change no result."""

from mask_grammar import case, check_partial_writes, small_blocks
from support import check_against_interpreter
from tiers import seeds

from eingrad.runtime.registry import as_device


@seeds(4, 4, 112)
def test_generated_masks_match_the_interpreter(seed, gpu, either_order):
    made = case(seed, "cuda", longest=96)
    with small_blocks((16, 32)[seed % 2], as_device("cuda").machine if seed % 5 < 3 else None):
        check_against_interpreter(made.step, *made.arrays, tolerance=1e-4)


def test_state_is_written_in_part(gpu):
    check_partial_writes("cuda")
