"""Long rows, whose scores or logits an expert never stores."""

from dataclasses import dataclass

import numpy as np
from operators import Operator, attend, dot_scores

CHUNK = 128


def causal(eg, q, k, v):
    return attend(eg, dot_scores(eg, q, k), v, lambda i, j: j <= i)


def causal_torch(torch, q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def causal_attention(heads, context):
    shape = (1, heads, context, 64)
    # Seven products, as the backward pass computes the scores again, each of half the square.
    return Operator(causal, causal_torch, [shape] * 3, shape, flops=7 * heads * context**2 * 64)


@dataclass
class Classified(Operator):
    """Its last input has a class for each row of the first."""

    def data(self):
        dy, x, w = super().data()
        return [dy, x, w / 16, np.random.default_rng(0).integers(len(w), size=len(x))]


def fused_loss(library, x, w, targets):
    return library.nn.functional.cross_entropy(x @ w.T, targets, reduction="none")


def fused_loss_torch(torch, x, w, targets):
    """A chunk of rows at a time, so that no pass goes over all the logits."""
    chunks = zip(x.split(CHUNK), targets.split(CHUNK), strict=True)
    return torch.cat([fused_loss(torch, rows, w, own) for rows, own in chunks])


STREAMED = {
    "causal_4096": causal_attention(4, 4096),
    "causal_32768": causal_attention(1, 32768),
    "fused_loss": Classified(
        fused_loss, fused_loss_torch, [(4096, 256), (32768, 256)], (4096,), constants=1
    ),
}
