"""Strategies that generate operators, and the check that any compiled one must pass."""

import numpy as np
from grammar import Generator
from hypothesis import given, reject, settings, strategies as st
from instruction_sets import targets
from support import assert_close, is_float, with_gradients

import eingrad as eg
from eingrad.tracing.trees import leaves_of


def operators(**sizes):
    return st.randoms(use_true_random=True).map(
        lambda random: Generator(random, **sizes).operator()
    )


SMALL = operators()
# Large enough for vectors with tails, register tiles, blocks and threads.
LARGE = operators(extents=(8, 3, 16, 19, 33, 1, 64, 130), most_points=60_000)


def check_compiled(operator, device="cpu", dtype="float64"):
    """Values and gradients are the interpreter's: on a CPU, for every instruction set."""
    f, tolerance = eg.op(operator.function()), 1e-9 if dtype == "float64" else 2e-4
    both = with_gradients(f)

    def inputs_as(dtype):
        arguments = tuple(eg.tensor(x, device=device) for x in operator.arguments(dtype))
        results, rng = f.specialize(arguments, {})[0].computation.outputs, np.random.default_rng(0)
        return arguments, [
            np.array(rng.standard_normal(y.shape), dtype) for y in results if is_float(y)
        ]

    def require_close(actual, expected, tolerance):
        for a, b in zip(leaves_of(actual), leaves_of(expected), strict=True):
            assert_close(a, b, tolerance)

    inputs = inputs_as(dtype)
    with eg.interpreted():
        expected = both(*inputs)
        exact = expected if dtype == "float64" else both(*inputs_as("float64"))
    try:
        require_close(expected, exact, tolerance / 10)
    except AssertionError:
        reject()  # rounding alone could make a right result look wrong
    for target in targets(device, seed=len(operator.source)):
        with target:
            require_close(both(*inputs), expected, tolerance)


def for_examples(strategy, count, check):
    settings(max_examples=count)(given(strategy)(check))()
