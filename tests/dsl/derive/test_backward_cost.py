"""The derived stages do about as much work as a hand-written backward would."""

import numpy as np
import pytest

import eingrad as eg
from eingrad.dsl.ir import algebra
from eingrad.dsl.ir.interpreter import density
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import Computed, Input, Scatter, topological
from eingrad.graph.autodiff import gradients
from eingrad.graph.computation import Computation
from eingrad.graph.pipeline import make_plan


def convolution(stride, dilation=1):
    return lambda x, w: eg.compute(
        lambda n, o, h, v: eg.sum(
            lambda c, r, s: (
                x[n, c, stride * h + dilation * r, stride * v + dilation * s] * w[o, c, r, s]
            )
        )
    )


IMAGES = [(2, 8, 41, 41), (16, 8, 3, 3)]
CASES = {
    "matmul": (eg.matmul, [(20, 30), (30, 40)]),
    "strided convolution": (convolution(2), IMAGES),
    "stride above the kernel's size": (convolution(4), IMAGES),
    "stride and dilation": (convolution(2, 3), [(2, 8, 201, 201), IMAGES[1]]),
    "reshape": (lambda x: x.reshape(15, 4, 14), [(6, 10, 14)]),
    "slice": (lambda x: x[3:9, ::5], [(100, 100)]),
    "broadcast": (lambda x: x.expand(50, 20, 30), [(20, 1)]),
    "embedding": (
        lambda table, ids: eg.nn.functional.embedding(ids, table),
        [(5000, 16), np.zeros((4, 8), int)],
    ),
    "diagonal": (lambda x: eg.compute(lambda i: x[i, i]), [(50, 50)]),
    "matmul of a slice": (
        lambda a, b: eg.compute(lambda i, j: eg.sum(lambda k: a[i, 7 * k] * b[k, j])),
        [(20, 70), (10, 40)],
    ),
}


def work(roots):
    """Evaluations of the stages' bodies. Only the filling in of zeros is free."""
    total = 0
    for stage in (value for value in topological(roots) if isinstance(value, Computed)):
        zero = algebra.const(0, stage.dtype)
        if not stage.reducer and stage.body.op is Op.SELECT and stage.body.args[2] is zero:
            total += stage.work * density(stage.body.args[0])
        elif stage.body is not zero:
            total += stage.work
    return total


def derived(name):
    f, inputs = CASES[name]
    arrays = [np.zeros(x, "f") if isinstance(x, tuple) else x for x in inputs]
    computation = eg.jit(f).specialize(tuple(arrays), {})[0].computation
    (y,), targets = (
        computation.outputs,
        [v for v in computation.inputs if v.dtype.is_floating_point],
    )
    dy = Input(shape=y.shape, dtype=y.dtype)
    return [
        make_plan(Computation([*computation.inputs, dy], roots)).computation.roots
        for roots in ([y], gradients([y], [dy], targets))
    ]


@pytest.mark.parametrize("name", CASES)
def test_the_backward_does_at_most_three_times_the_forwards_work(name):
    forward, backward = derived(name)
    assert 0 < work(backward) <= 3 * work(forward)


@pytest.mark.parametrize("name", CASES)
def test_only_a_lookup_by_data_needs_a_scatter(name):
    scatters = [value for value in topological(derived(name)[1]) if isinstance(value, Scatter)]
    assert len(scatters) == (name == "embedding")
