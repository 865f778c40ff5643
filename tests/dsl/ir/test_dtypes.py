import itertools
import operator

import numpy as np
import pytest
import torch
from support import assert_same, check_against_torch

import eingrad as eg
from eingrad.runtime.foreign import as_array

NAMES = [str(dtype) for dtype in eg.DType]


def sample(name, shape=(4,)):
    return torch.tensor([3, 1, 2, 1])[0 if not shape else slice(None)].to(getattr(torch, name))


@pytest.mark.parametrize("op", [operator.add, operator.mul, operator.truediv, operator.lt])
def test_promotion_is_pytorchs(op, interpreted):
    tensors = [sample(name, shape) for name in NAMES for shape in ((4,), ())]
    pairs = [
        *itertools.product(tensors, [*tensors, True, 2, 2.5]),
        *itertools.product([2, 2.5], tensors),
    ]
    for a, b in pairs:
        expected = op(a, b)
        actual = op(*(eg.tensor(x) if isinstance(x, torch.Tensor) else x for x in (a, b)))
        assert actual.dtype == str(expected.dtype).removeprefix("torch."), (a, b)
        np.testing.assert_allclose(actual.numpy().astype(float), expected.double(), rtol=1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_every_conversion_compiles_to_pytorchs(name):
    source = torch.tensor([0, 1, 2.5, 3.7, 100.3, 127, 0.001, 17.0001, 65.9]).to(
        getattr(torch, name)
    )
    for actual, target in zip(
        eg.jit(lambda x: [x.to(n) for n in NAMES])(source), NAMES, strict=True
    ):
        assert_same(actual, as_array(source.to(getattr(torch, target))))


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "int32", "int64"])
def test_integers_wrap(name):
    info = np.iinfo(name)
    x = np.array([info.min, info.max, info.max - 1, 7] * 5, name)

    def f(x):
        return x + x, x * x, x - 9, -x, abs(x), x + 1 > x, x // 3, x % 5, x >> 1, x**3

    for actual, expected in zip(eg.jit(f)(x), f(x), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected)


def test_bfloat16_rounds_as_pytorch_does():
    bits = np.random.default_rng(0).integers(2**32, size=20000, dtype=np.uint32)
    x = np.concatenate([bits, bits & 0xFFFF0000 | 0x8000]).view(np.float32)
    assert_same(eg.tensor(x).bfloat16().float(), torch.tensor(x).bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_values_and_gradients_keep_their_dtype(dtype, normal):
    def layer(lib):
        F = lib.nn.functional
        return lambda x, w: F.layer_norm(F.gelu(F.linear(x, w)), (20,)).softmax(-1)

    x, w = (torch.tensor(normal(*shape) / 4).to(dtype) for shape in ((9, 33), (20, 33)))
    check_against_torch(layer(eg), layer(torch), x, w)


def test_a_remainder_of_data_can_be_divided_again():
    x = np.array([-(2**63), -1234, -1, 0, 57, 2**63 - 1])
    tens, rest = eg.jit(lambda x: (x % 100 // 10, x % 10 % 3))(x)
    assert (tens.tolist(), rest.tolist()) == ((x % 100 // 10).tolist(), (x % 10 % 3).tolist())
