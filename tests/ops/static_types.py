"""What a type checker infers for a user's code. `make lint` checks this file; nothing runs it.

A `type: ignore` marks a call that must be rejected, as mypy reports one that is not needed.
"""

from typing import assert_type

import numpy as np

import eingrad as eg
from eingrad import Tensor
from eingrad.dsl.scalar import Scalar
from eingrad.nn import functional as F
from eingrad.ops.signatures import Extremes


def whole_tensors(x: Tensor, w: Tensor) -> None:
    assert_type(eg.exp(x), Tensor)
    assert_type(eg.add(1, x, alpha=2), Tensor)
    assert_type(eg.where(x > 0, x, 0), Tensor)
    assert_type(eg.add(x, w, out=x), Tensor)
    assert_type(F.relu(x, inplace=True), Tensor)
    assert_type(F.linear(x, w, bias=None), Tensor)
    assert_type(F.conv2d(x, w, stride=(1, 2)), Tensor)
    assert_type(F.max_pool2d(x, 2), Tensor)
    assert_type(F.max_pool2d(x, 2, return_indices=True), tuple[Tensor, Tensor])
    assert_type(eg.sum(x, dim=0), Tensor)
    assert_type(eg.max(x), Tensor)
    assert_type(eg.max(x, 1), Extremes)
    assert_type(eg.split(x, 2), tuple[Tensor, ...])
    assert_type(eg.rand(2, 3), Tensor)
    assert_type(eg.zeros((2, 3)), Tensor)


def arrays_and_numbers(a: np.ndarray[tuple[int], np.dtype[np.float32]], x: Tensor) -> None:
    assert_type(eg.exp(a), Tensor)
    assert_type(eg.exp(1.0), Tensor)
    assert_type(eg.mean(a, axis=0), Tensor)
    assert_type(F.linear(a, a), Tensor)
    assert_type(eg.cat([a, x]), Tensor)
    assert_type(x[a], Tensor)


def index_notation(x: Tensor, i: Scalar) -> None:
    assert_type(x[i], Scalar)
    assert_type(x[0, i + 1], Scalar)
    assert_type(eg.exp(x[i]), Scalar)
    assert_type(eg.maximum(0, x[i]), Scalar)
    assert_type(eg.where(i > 0, x[i], 0), Scalar)
    assert_type(eg.detach(x[i]), Scalar)
    assert_type(eg.rand(), Scalar)
    assert_type(eg.sum(lambda k: x[i, k]), Scalar)
    assert_type(eg.max(lambda k: x[i, k], where=lambda k: k <= i), Scalar)
    assert_type(eg.compute(lambda *b, j: x[*b, j] * 2), Tensor)
    eg.compute(lambda j: assert_type(eg.exp(x[j]), Scalar))
    eg.compute(lambda j, k: assert_type(x[j, k] * 2, Scalar))
    assert_type(eg.scatter_add(x, lambda k: (k, 1), 3), Tensor)


def methods(x: Tensor) -> None:
    assert_type(x[0, 1:, None], Tensor)
    assert_type(2 * x + x @ x.T, Tensor)
    assert_type(x == 0, Tensor)
    assert_type(x.softmax(dim=-1), Tensor)
    assert_type(x.clamp_(min=0), Tensor)
    assert_type(x.sum(0, keepdim=True), Tensor)
    assert_type(x.view(2, -1).float(), Tensor)
    assert_type(x.max(), Tensor)
    assert_type(x.max(1).indices, Tensor)
    assert_type(x.size(0), int)
    assert_type(x.size(), tuple[int, ...])
    assert_type(x.chunk(2), tuple[Tensor, ...])


def update(p: eg.nn.Parameter, x: Tensor) -> None:
    p -= 0.1 * x
    assert_type(p, eg.nn.Parameter)


@eg.op
def scaled(x: Tensor, factor: float = 2.0) -> Tensor:
    return eg.compute(lambda *i: x[i] * factor)


def mistakes(x: Tensor) -> None:
    F.linear(x, x, bais=x)  # type: ignore[call-arg]
    F.gelu(x, approximate=True)  # type: ignore[call-overload]
    eg.sum(x, dims=0)  # type: ignore[call-overload]
    scaled(x, factor="2")  # type: ignore[arg-type]
    x.softmax()  # type: ignore[call-arg]
    x.exp(1)  # type: ignore[call-arg]
    x.softmin(0)  # type: ignore[attr-defined]
