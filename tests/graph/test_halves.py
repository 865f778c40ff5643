"""A graph that is cut in a forward and a backward half gives what the whole one does."""

import numpy as np
import pytest
from halved_forms import FAMILIES
from streamed_forms import Attention, always_streaming

import eingrad as eg
from eingrad.schedules.machine import host
from eingrad.tracing.differentiate import with_later_gradients
from eingrad.tracing.tensor import value_of


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "seed",
    [pytest.param(k, marks=pytest.mark.slow if k else pytest.mark.bulk) for k in range(40)],
)
def test_generated_forms(family, seed):
    family(seed, "cpu")


def test_a_streamed_product_is_not_kept():
    form = Attention()
    arrays = form.inputs(np.random.default_rng(0))
    halved = eg.jit(lambda *xs: with_later_gradients([form(*xs)], list(map(value_of, xs[:3]))))
    with always_streaming(host()):
        kept_bytes = halved.specialize(tuple(arrays), {})[0].runner.kept_offsets[-1]
    assert kept_bytes < 8 * form.heads * form.queries * form.keys / 4
