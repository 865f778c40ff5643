"""Runs a function as a forward and a backward half, and compares those with the interpreted whole."""

import itertools
import math
import random

import numpy as np
from support import assert_close, is_float

import eingrad as eg
from eingrad.runtime.device import DeviceArray
from eingrad.runtime.registry import as_device
from eingrad.tracing.differentiate import with_later_gradients
from eingrad.tracing.tensor import value_of
from eingrad.tracing.trees import leaves_of


def check_halves(f, arrays, seed, device="cpu", tolerance=1e-8):
    """`f` gets a further result, and a seeded choice of its results get cotangents."""

    def results(*args):
        ys = list(filter(is_float, leaves_of(f(*args))))
        return [*ys, sum(y.clamp(-9, 9).sin().sum() for y in ys)]

    def halved(*args):
        targets = [value_of(x) for x in args if is_float(x)]
        return with_later_gradients(results(*args), targets)

    def whole(dys, *args):
        ys = results(*args)
        return ys, eg.gradients([ys[k] for k in dys], filter(is_float, args), list(dys.values()))

    tensors, place = [eg.tensor(x, device=device) for x in arrays], as_device(device)
    traced, arguments = eg.jit(halved).specialize(tuple(tensors), {})
    if not hasattr(runner := traced.runner, "halving"):
        return  # nothing in it has a gradient

    def run(half, inputs):
        outputs = half.new_outputs()
        for y in outputs:  # what lies outside a domain must not matter
            y.write(np.full((), math.nan if y.dtype.is_floating_point else 1, y.dtype.numpy))
        half.run_at(*([x.address for x in own] for own in (inputs, outputs)))
        return outputs

    eg.manual_seed(0)
    inputs, (count, smooth, _, targets) = traced.input_arrays(arguments), runner.halving
    outputs, rng = run(runner.forward, inputs), random.Random(seed)
    given = tuple(rng.random() < 0.5 for _ in smooth)
    given = given if any(given) else (True,) * len(smooth)
    dys = {
        k: np.cos(np.arange(math.prod(y.shape))).reshape(y.shape).astype(y.dtype.numpy)
        for k, y in enumerate(outputs)
        if k in itertools.compress(smooth, given)
    }
    cotangents = [DeviceArray.holding(dys[k], place) if k in dys else None for k in smooth]
    half, taken, reached = runner.backward(given)
    every = [*inputs, *cotangents, *outputs[count:]]
    slopes = dict(zip(reached, run(half, [every[k] for k in taken]), strict=True))

    eg.manual_seed(0)
    with eg.interpreted():
        expected, expected_slopes = eg.jit(whole)(dys, *arrays)
    actual = [x.read() for x in outputs[:count]]
    actual += [
        slopes[k].read() if k in slopes else np.zeros(x.shape) for k, x in enumerate(targets)
    ]
    for own, wanted in zip(actual, (*expected, *expected_slopes), strict=True):
        # An infinite factor that is taken out of a sum can give inf in place of NaN.
        own, wanted = (np.where(np.isinf(x), np.nan, np.asarray(x)) for x in (own, wanted.numpy()))
        assert_close(own.astype(np.float64), wanted.astype(np.float64), tolerance)
