import numpy as np
import pytest
import torch
from support import assert_close

import eingrad as eg
from eingrad import nn, optim


def test_types_values_and_gradients_follow_pytorch(normal):
    arrays = normal(2, 3, 6, 6), normal(4, 3, 3, 3) / 5, normal(5, 64) / 8

    def network(library, x, w, v):
        F = library.nn.functional
        with library.autocast("cpu", dtype=library.bfloat16):
            logits = F.linear(F.conv2d(x, w).relu().flatten(1), v)
            return F.cross_entropy(logits, library.arange(2)), logits

    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    loss, logits = network(torch, *inputs)
    expected = loss, logits, *torch.autograd.grad(loss, inputs)

    @eg.jit
    def ours(*inputs):
        loss, logits = network(eg, *inputs)
        return loss, logits, *eg.gradients(loss, inputs)

    for actual, wanted in zip(ours(*arrays), expected, strict=True):
        assert f"torch.{actual.dtype}" == str(wanted.dtype)
        assert_close(actual, wanted.detach(), 2e-2)


def test_it_selects_the_trace_and_reaches_a_user_s_operator(interpreted):
    @eg.op(autocast="half")
    def gram(x):
        return eg.compute(lambda i, j: eg.sum(lambda k: x[i, k] * x[j, k]))

    x = eg.ones(2, 2)
    with eg.autocast("float16"):
        assert (gram(x).dtype, gram(x.double()).dtype, (x + x).dtype) == (
            "float16",
            "float64",
            "float32",
        )
        with eg.autocast(enabled=False):
            assert gram(x).dtype == "float32"
    assert gram(x).dtype == "float32"
    with pytest.raises(eg.ArgumentError, match="not int32"), eg.autocast("int32"):
        pass


def test_the_scaler_saves_small_gradients_and_skips_overflows():
    model = nn.Linear(4, 1, bias=False)
    opt, scaler = (
        optim.SGD(model.parameters(), 1e8, momentum=0.5),
        optim.GradScaler(growth_interval=2),
    )

    @eg.jit
    def step(size):
        with eg.autocast("float16"):
            loss = model(eg.ones(1, 4)).float().sum() * size
        scaler.step(opt, scaler.unscale(eg.gradients(scaler.scale(loss), opt.params)))

    def state():
        return [x.tolist() for x in (model.weight, *opt.state[model.weight].values())]

    start = model.weight.numpy()
    step(1e-8)  # below the least float16
    np.testing.assert_allclose(model.weight, start - 1, atol=1e-3)
    before = state()
    step(1.0)
    assert state() == before and scaler.get_scale() == 2**15
    step(1e-8)
    step(1e-8)
    assert state() != before and scaler.get_scale() == 2**16
