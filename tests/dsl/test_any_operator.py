"""Properties that every operator must have, tried on generated ones."""

import numpy as np
import pytest
from grammar import Generator
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, check_against_interpreter, is_float, with_gradients

import eingrad as eg


def operators(**sizes):
    return st.randoms(use_true_random=True).map(
        lambda random: Generator(random, **sizes).operator()
    )


SMALL = operators()
# Large enough for vectors with tails, register tiles, blocks and threads.
LARGE = operators(extents=(8, 3, 16, 19, 33, 1, 64, 130), most_points=60_000)


def check_on_the_interpreter(operator):
    f, arguments = eg.op(operator.function()), operator.arguments()
    with eg.interpreted():
        for actual, expected in zip(f(*arguments), operator.by_plain_loops(), strict=True):
            assert_close(actual, expected)
        assert eg.gradcheck(f, *arguments, order=2)


def check_compiled(operator):
    f, arguments, rng = eg.op(operator.function()), operator.arguments(), np.random.default_rng(0)
    results = f.traced(arguments, {})[0].computation.outputs
    cotangents = [np.asarray(rng.standard_normal(y.shape)) for y in results if is_float(y)]
    check_against_interpreter(with_gradients(f), arguments, cotangents, tolerance=1e-9)


def for_examples(strategy, count, check):
    settings(max_examples=count)(given(strategy)(check))()


@pytest.mark.parametrize("count", [250, pytest.param(5000, marks=pytest.mark.slow)])
def test_values_match_plain_loops_and_two_derivatives_match_finite_differences(count):
    for_examples(SMALL, count, check_on_the_interpreter)


@pytest.mark.parametrize("strategy", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("count", [30, pytest.param(250, marks=pytest.mark.slow)])
def test_compiled_values_and_gradients_match_the_interpreter(strategy, count):
    for_examples(strategy, count, check_compiled)
