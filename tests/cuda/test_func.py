"""`vmap` and `jvp` of generated operators and recurrences, on the GPU."""

import random

import pytest
from grammar import Generator
from scan_grammar import Recurrence, rewriting_eagerly
from transform_checks import check_operator, check_recurrence

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(6))
def test_a_generated_operator(seed, gpu):
    check_operator(Generator(random.Random(2000 + seed)).operator(), "cuda")


def test_a_generated_recurrence(gpu):
    with rewriting_eagerly():
        check_recurrence(Recurrence.generated(3000), 0, "cuda")
