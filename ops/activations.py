"""Activation functions, and dropout."""

from __future__ import annotations

import math
from typing import Any

from ..dsl.errors import ArgumentError
from ..runtime.function import op
from ..runtime.notation import compute
from ..runtime.tensor import Tensor
from .creation import rand
from .pointwise import elementwise, erf, exp, log1p, sigmoid, where


@elementwise
def relu(input: Any) -> Any:
    return where(input <= 0, 0, input)  # this way round, NaN passes


@elementwise
def gelu(input: Any, approximate: str = "none") -> Any:
    x = input
    if approximate == "none":
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        return x * sigmoid(
            math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
        )  # 1 + tanh(z) = 2 sigmoid(2z)
    raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


@elementwise
def silu(input: Any) -> Any:
    return input * sigmoid(input)


@elementwise
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(input * beta > threshold, input, log1p(exp(input * beta)) / beta)


def require_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ArgumentError(f"a dropout probability must be between 0 and 1, not {p}")


@op
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Any:
    """Zero each element with probability `p`, and scale up the rest. The mask is never stored."""
    require_probability(p)
    if not training or p == 0:
        return input
    scale = 1 / (1 - p) if p < 1 else 0.0
    return compute(lambda *i: input[i] * where(rand() >= p, scale, 0.0), input.shape)
