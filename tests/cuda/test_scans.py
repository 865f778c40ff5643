"""Generated recurrences on the GPU, where a block takes each tile through all the steps."""

import pytest
from scan_grammar import Recurrence, rewriting_eagerly
from tiers import mostly_bulk


@pytest.mark.parametrize(
    "seed",
    [*mostly_bulk(range(4), 4), *(pytest.param(k, marks=pytest.mark.slow) for k in range(4, 40))],
)
def test_a_generated_recurrence(seed, either_order):
    with rewriting_eagerly():
        Recurrence.generated(3000 + seed).check(device="cuda")
