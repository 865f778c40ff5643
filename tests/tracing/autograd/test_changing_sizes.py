"""Backward passes on the tape serve the sizes that their forward programs do."""

import pytest
from support import assert_close
from tiers import mostly_slow

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.dsl.ir.lengths import SizeNeeded
from eingrad.tracing.autograd import pull_backs


@eg.op
def averaged(x):
    return x * 1


averaged.gradient(lambda dy, y, x: dy / x.shape[0])

FUNCTIONS = {
    "rule": lambda x, w: averaged(x) @ w,
    "mean": lambda x, w: (x @ w).tanh().mean(0),
    "scan": lambda x, w: eg.scan(lambda h, row: ((h @ w + row).tanh(), h), x[0], x[1:])[1],
    "strided": lambda x, w: F.conv1d(x.T[None], w[:, :, None].expand(3, 3, 3), stride=2),
    "scatter": lambda x, w: w[eg.arange(x.shape[0]) % 3] * x,
    "checkpoint": eg.checkpoint(lambda x, w: (x @ w).softmax(0) * x),
}


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("name", mostly_slow(FUNCTIONS, every=100))
def test_gradients(name, is_pinned, monkeypatch):
    derived, traced = [], pull_backs._traced

    def counted(call, request, guards):
        if guards and is_pinned:
            raise SizeNeeded(0)
        derived.append(call.taping)
        return traced(call, request, guards)

    monkeypatch.setattr(pull_backs, "_traced", counted)
    f, w = eg.jit(FUNCTIONS[name]), eg.randn(3, 3).requires_grad_()
    for length in (9, 11, 13, 10):
        y = f(x := eg.randn(length, 3).requires_grad_(), w)
        found = eg.autograd.grad(y, [x, w], dy := eg.randn(y.shape))
        with eg.interpreted():
            expected = eg.vjp(FUNCTIONS[name], x, w)[1](dy)
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b)
    assert len(set(derived)) == 2 and len(derived) == (4 if is_pinned else 2)
