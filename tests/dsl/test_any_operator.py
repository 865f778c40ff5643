"""Properties that every operator must have, tried on generated ones."""

import pytest
from generated import LARGE, SMALL, check_compiled, for_examples
from support import assert_close
from tiers import mostly_slow

import eingrad as eg


def check_on_the_interpreter(operator):
    f, arguments = eg.op(operator.function()), operator.arguments()
    with eg.interpreted():
        for actual, expected in zip(f(*arguments), operator.by_plain_loops(), strict=True):
            assert_close(actual, expected)
        assert eg.gradcheck(f, *arguments, order=2)


@pytest.mark.parametrize(
    "count", [*mostly_slow([80, 250], 2), pytest.param(5000, marks=pytest.mark.slow)]
)
def test_values_match_plain_loops_and_two_derivatives_match_finite_differences(count):
    for_examples(SMALL, count, check_on_the_interpreter)


@pytest.mark.parametrize(
    ("strategy", "dtype"),
    [(SMALL, "float64"), (LARGE, "float64"), (LARGE, "float32")],
    ids=["small", "large", "large float32"],
)
@pytest.mark.parametrize(
    "count", [*mostly_slow([5, 12], 2), pytest.param(700, marks=pytest.mark.slow)]
)
def test_compiled_values_and_gradients_match_the_interpreter(strategy, dtype, count):
    for_examples(strategy, count, lambda operator: check_compiled(operator, dtype=dtype))
