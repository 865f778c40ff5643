"""Samples text from a causal language model, with one compiled program for every token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..base.errors import ArgumentError
from ..tracing.calls.family import exact_shapes
from ..tracing.function import jit
from ..tracing.random import Generator, default_generator
from ..tracing.tensor import Tensor
from .attention import KVCache
from .module import Module

_PROMPT_CHUNK = 32
_LEAST_CACHE = 64


def _sampled(logits: Tensor, temperature: float, top_k: int | None, generator: Generator) -> Any:
    if temperature == 0:
        return logits.argmax()
    if top_k is not None and top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -np.inf)
    # Adding Gumbel noise and taking the largest is a draw from the softmax.
    return ops.argmax(
        lambda v: logits[v] / temperature - ops.log(-ops.log(ops.rand(generator=generator)))
    )


def generate(
    model: Module,
    prompt: Sequence[int],
    count: int,
    context: int,
    temperature: float = 1.0,
    seed: int | None = None,
    top_k: int | None = None,
) -> Iterator[int]:
    """Yield `count` tokens that continue the prompt, each from the last `context` before it.

    Call `model.eval()` first. A model whose `takes_cache` is true reads each token once, for as long
    as the text fits the context. After that every position shifts, and it reads the whole window.

    A `temperature` of 0 always takes the likeliest token, and `top_k` draws only from so many of the
    likeliest. With no `seed`, draws come from the default generator.

    >>> counter = nn.Embedding(4, 4)  # gives the highest logit to the next number
    >>> _ = counter.weight.assign(np.roll(np.eye(4), 1, axis=1))
    >>> list(nn.generate(counter, prompt=[0], count=5, context=8, temperature=0))
    [1, 2, 3, 0, 1]
    """
    if not len(prompt):
        raise ArgumentError("the prompt is empty; give at least one token")
    if not temperature >= 0 or (top_k is not None and top_k < 1):
        raise ArgumentError(f"the temperature cannot be {temperature} with top_k {top_k}")
    tokens = list(map(int, prompt))
    generator = default_generator if seed is None else Generator(seed)
    # No longer than it need be, in few enough sizes that their kernels are reused.
    cache = KVCache(min(max(1 << (len(tokens) + count - 1).bit_length(), _LEAST_CACHE), context))
    sample = jit(lambda logits: _sampled(logits, temperature, top_k, generator))
    read = exact_shapes()(jit(lambda new: model(new, cache=cache)[0, -1]))
    read_window = jit(lambda window, last: model(window)[0, last])
    cached = 0
    for _ in range(count):
        if getattr(model, "takes_cache", False) and len(tokens) <= context:
            while cached < len(tokens):
                size = _PROMPT_CHUNK if len(tokens) - cached >= _PROMPT_CHUNK else 1
                logits = read(np.array([tokens[cached : cached + size]]))
                cached += size
        else:
            recent = tokens[-context:]
            logits = read_window(
                np.pad([recent], ((0, 0), (0, context - len(recent)))), np.array(len(recent) - 1)
            )
        tokens.append(int(sample(logits)))
        yield tokens[-1]
