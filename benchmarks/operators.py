"""Operators that users write, each in index notation and as one would write it in PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

WINDOW = 128


@dataclass
class Operator:
    """Forward and backward. `ours(eg, *inputs)` and `theirs(torch, *inputs)` do the forward."""

    ours: Callable
    theirs: Callable
    shapes: list
    output: tuple
    constants: int = 0  # how many of the last inputs need no gradient
    flops: int = 0
    tolerance = 1e-3
    comparable = slice(None)

    def data(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in (self.output, *self.shapes)]

    def eingrad(self, device="cpu", dtype="float32"):
        import eingrad as eg

        @eg.jit
        def step(dy, *inputs):
            y = self.ours(eg, *inputs)
            return y, *eg.gradients(y, inputs[: len(inputs) - self.constants], dy)

        return step, [
            eg.tensor(x, dtype if x.dtype.kind == "f" else None, device) for x in self.data()
        ]

    def torch(self, compiled, device="cpu", dtype="float32"):
        import torch

        def forward(*inputs):
            return self.theirs(torch, *inputs)

        forward = torch.compile(forward) if compiled else forward
        given = (torch.tensor(x, device=device) for x in self.data())
        dy, *inputs = (x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in given)
        trained = [x.requires_grad_() for x in inputs[: len(inputs) - self.constants]]

        def step(dy, *inputs):
            y = forward(*inputs)
            return y.detach(), *torch.autograd.grad(y, trained, dy)

        return step, (dy, *inputs)


def rms_norm(eg, x, w):
    return eg.compute(
        lambda *b, d: x[*b, d] * w[d] * eg.rsqrt(eg.mean(lambda k: x[*b, k] ** 2) + 1e-6)
    )


def rms_norm_torch(torch, x, w):
    return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)


def swiglu(eg, gate, up):
    return eg.compute(lambda *i: gate[i] * eg.sigmoid(gate[i]) * up[i])


def swiglu_torch(torch, gate, up):
    return torch.nn.functional.silu(gate) * up


def rotary(eg, x, cos, sin):
    half = x.shape[-1] // 2

    def element(b, h, t, d):
        partner = eg.where(d < half, -x[b, h, t, d + half], x[b, h, t, d - half])
        return x[b, h, t, d] * cos[t, d] + partner * sin[t, d]

    return eg.compute(element)


def rotary_torch(torch, x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def depthwise(eg, x, w):
    lag = w.shape[1] - 1
    return eg.compute(
        lambda b, c, t: eg.sum(
            lambda k: x[b, c, t + k - lag] * w[c, k], where=lambda k: t + k >= lag
        ),
        x.shape,
    )


def depthwise_torch(torch, x, w):
    F = torch.nn.functional
    return F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w))


def attend(eg, scores, v, visible=lambda i, j: True):
    """Softmax over the visible keys, and then the weighted sum of their values."""

    def element(*b, i, d):
        total = eg.logsumexp(lambda j: scores[*b, i, j], where=lambda j: visible(i, j))
        return eg.sum(
            lambda j: eg.exp(scores[*b, i, j] - total) * v[*b, j, d], where=lambda j: visible(i, j)
        )

    return eg.compute(element)


def dot_scores(eg, q, k):
    scale = q.shape[-1] ** -0.5
    return eg.compute(lambda *b, i, j: eg.sum(lambda d: q[*b, i, d] * k[*b, j, d]) * scale)


def windowed(eg, q, k, v):
    return attend(eg, dot_scores(eg, q, k), v, lambda i, j: (j <= i) & (j > i - WINDOW))


def windowed_torch(torch, q, k, v):
    distance = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    mask = (distance >= 0) & (distance < WINDOW)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def alibi_capped_window(eg, q, k, v, window):
    """ALiBi, soft-capping and a window together."""
    dots, heads = dot_scores(eg, q, k), q.shape[1]
    slopes = eg.compute(lambda h: 2 ** (-8 * (h + 1) / heads), heads)
    scores = eg.compute(
        lambda b, h, i, j: 30 * eg.tanh(dots[b, h, i, j] / 30) - slopes[h] * (i - j)
    )
    return attend(eg, scores, v, lambda i, j: (j <= i) & (j > i - window))


def l1_attention(eg, q, k, v):
    scale = q.shape[-1] ** -0.5
    scores = eg.compute(lambda *b, i, j: -scale * eg.sum(lambda d: abs(q[*b, i, d] - k[*b, j, d])))
    return attend(eg, scores, v)


def l1_attention_torch(torch, q, k, v):
    return (torch.cdist(q, k, p=1) * -(q.shape[-1] ** -0.5)).softmax(-1) @ v


def max_plus(eg, a, b):
    return eg.compute(lambda i, j: eg.max(lambda k: a[i, k] + b[k, j]))


def max_plus_torch(torch, a, b):
    return (a[:, :, None] + b).amax(1)


def additive(eg, q, k, v, w):
    scores = eg.compute(lambda b, i, j: eg.sum(lambda d: w[d] * eg.tanh(q[b, i, d] + k[b, j, d])))
    return attend(eg, scores, v)


def additive_torch(torch, q, k, v, w):
    return (torch.tanh(q[:, :, None] + k[:, None]) @ w).softmax(-1) @ v


def convolution(batch, channels, size):
    image, kernel = (batch, channels, size, size), (channels, channels, 3, 3)

    def conv(library, x, w):
        return library.nn.functional.conv2d(x, w, padding=1)

    return Operator(conv, conv, [image, kernel], image, flops=6 * math.prod(image) * channels * 9)


def matmul(m, n, k, equation="mk,nk->mn"):
    def product(library, a, b):
        return library.einsum(equation, a, b)

    sizes = {"m": m, "n": n, "k": k}
    shapes = [tuple(sizes[letter] for letter in term) for term in equation[:5].split(",")]
    return Operator(product, product, shapes, (m, n), flops=6 * m * n * k)


ROWS, HEADS, LONG, SHORT = (8, 256, 1024), (4, 8, 512, 64), (1, 8, 1024, 64), (2, 4, 256, 64)
OPERATORS = {
    "rms_norm": Operator(rms_norm, rms_norm_torch, [ROWS, ROWS[-1:]], ROWS),
    "swiglu": Operator(swiglu, swiglu_torch, [ROWS, ROWS], ROWS),
    "rotary": Operator(rotary, rotary_torch, [HEADS, HEADS[-2:], HEADS[-2:]], HEADS, constants=2),
    "depthwise": Operator(depthwise, depthwise_torch, [ROWS, (ROWS[1], 4)], ROWS),
    "windowed": Operator(windowed, windowed_torch, [LONG] * 3, LONG),
    "l1_attention": Operator(l1_attention, l1_attention_torch, [SHORT] * 3, SHORT),
    "max_plus": Operator(max_plus, max_plus_torch, [(256, 256)] * 2, (256, 256)),
    "additive": Operator(additive, additive_torch, [(8, 128, 64)] * 3 + [(64,)], (8, 128, 64)),
}
CONVOLUTIONS = {
    "conv56": convolution(8, 64, 56),
    "conv28": convolution(8, 128, 28),
    "conv14": convolution(8, 256, 14),
}
