"""Strategies that generate operators, and the check that any compiled one must pass."""

import numpy as np
from grammar import Generator
from hypothesis import given, settings
from hypothesis import strategies as st
from support import check_against_interpreter, is_float, with_gradients

import eingrad as eg


def operators(**sizes):
    return st.randoms(use_true_random=True).map(
        lambda random: Generator(random, **sizes).operator()
    )


SMALL = operators()
# Large enough for vectors with tails, register tiles, blocks and threads.
LARGE = operators(extents=(8, 3, 16, 19, 33, 1, 64, 130), most_points=60_000)


def check_compiled(operator, device="cpu"):
    f, rng = eg.op(operator.function()), np.random.default_rng(0)
    arguments = tuple(eg.tensor(x, device=device) for x in operator.arguments())
    results = f.traced(arguments, {})[0].computation.outputs
    cotangents = [np.asarray(rng.standard_normal(y.shape)) for y in results if is_float(y)]
    check_against_interpreter(with_gradients(f), arguments, cotangents, tolerance=1e-9)


def for_examples(strategy, count, check):
    settings(max_examples=count)(given(strategy)(check))()
