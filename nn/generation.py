"""Samples text from a causal language model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..dsl.errors import ArgumentError
from ..runtime.function import jit
from ..runtime.random import Generator
from ..runtime.tensor import Tensor
from .module import Module


@jit
def _next_token(
    model: Module, window: Tensor, last: Tensor, temperature: float, generator: Generator
) -> Any:
    """The window has a fixed size and `last` is data, so one program serves every position."""
    logits = model(window)
    if temperature == 0:
        return ops.argmax(lambda v: logits[0, last, v])
    # Adding Gumbel noise and taking the largest is a draw from the softmax.
    return ops.argmax(
        lambda v: (
            logits[0, last, v] / temperature - ops.log(-ops.log(ops.rand(generator=generator)))
        )
    )


def generate(
    model: Module,
    prompt: Sequence[int],
    count: int,
    context: int,
    temperature: float = 1.0,
    seed: int | None = None,
) -> Iterator[int]:
    """Yield `count` tokens that continue the prompt. Call `model.eval()` first."""
    if not prompt:
        raise ArgumentError("the prompt is empty; give at least one token")
    if not temperature >= 0:
        raise ArgumentError(f"the temperature cannot be {temperature}")
    tokens, generator = list(prompt[-context:]), Generator(seed)
    for _ in range(count):
        window = np.zeros((1, context), np.int64)
        window[0, : len(tokens)] = tokens
        token = int(
            _next_token(model, window, np.array(len(tokens) - 1), float(temperature), generator)
        )
        tokens = [*tokens, token][-context:]
        yield token
