"""Generated operators and recurrences: `vmap` gives what a loop does, and `jvp` their differences."""

import random

import pytest
from grammar import Generator
from scan_grammar import Recurrence, rewriting_eagerly
from tiers import mostly_slow
from transform_checks import check_operator, check_recurrence


@pytest.mark.parametrize("seed", mostly_slow(range(400), 80))
def test_an_operator(seed, interpreted):
    check_operator(Generator(random.Random(seed)).operator())


@pytest.mark.parametrize("seed", mostly_slow(range(20, 60), 40))
def test_a_recurrence(seed, interpreted):
    with rewriting_eagerly():
        check_recurrence(Recurrence.generated(seed), seed)


@pytest.mark.parametrize("seed", mostly_slow(range(400, 500), 50))
def test_an_operator_with_a_custom_gradient(seed, interpreted):
    check_operator(Generator(random.Random(seed)).operator(), has_rule=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 70))
def test_a_recurrence_with_a_custom_gradient(seed, interpreted):
    with rewriting_eagerly():
        check_recurrence(Recurrence.generated(seed), seed, has_rule=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_a_compiled_operator(seed):
    sizes = {"extents": (8, 3, 16, 19, 33, 1), "most_points": 20_000} if seed % 2 else {}
    check_operator(Generator(random.Random(1000 + seed), **sizes).operator())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_compiled_recurrence(seed):
    with rewriting_eagerly():
        check_recurrence(Recurrence.generated(1000 + seed), seed)
