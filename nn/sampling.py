"""Draws a token from a language model's logits, in index notation, so that it joins the model's program."""

from __future__ import annotations

import math

from .. import ops
from ..dsl.ir.dtypes import FLOAT32, INT32
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.notation import compute
from ..tracing.random import Generator
from ..tracing.scan import scan
from ..tracing.tensor import Tensor, tensor

_BITS_UP_TO_ONE = 30  # of a float32 that is not negative


def sampled(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, generator: Generator
) -> Tensor:
    """Apply the temperature, then `top_k`, then `top_p`, as transformers does. Ties all stay."""
    if temperature == 0:
        return logits.argmax()
    scores = (logits.to(FLOAT32) - logits.amax()) / temperature
    if top_k is not None and top_k < len(scores):
        scores = scores.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    if top_p is not None and top_p < 1:
        weights = scores.exp()
        scores = scores.masked_fill(weights < _least_kept(weights, top_p), -math.inf)
    # Adding Gumbel noise and taking the largest is a draw from the softmax.
    noisy = compute(lambda v: scores[v] - ops.log(-ops.log(ops.rand(generator=generator))))
    return noisy.argmax()


def _least_kept(weights: Tensor, share: float) -> Tensor:
    """Find the largest weight that makes up `share` of the total, with those that are no smaller.

    Weights are from 0 to 1, and so are ordered as their bits are. A sum for each bit beats a sort.
    """
    needed = weights.sum() * share

    def settle(found: Tensor, bit: Tensor) -> tuple[Tensor, None]:
        def trial() -> Scalar:
            return as_scalar(found[()] | bit[()])

        mass = compute(
            lambda: ops.sum(lambda v: ops.where(weights[v] >= trial().view(FLOAT32), weights[v], 0))
        )
        return ops.where(mass >= needed, found | bit, found), None

    bits = tensor([1 << k for k in reversed(range(_BITS_UP_TO_ONE))], INT32)
    found, _ = scan(settle, ops.zeros((), dtype=INT32), bits)
    return compute(lambda: ops.minimum(as_scalar(found[()]).view(FLOAT32), 1.0))
