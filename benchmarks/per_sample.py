"""Times `eg.func` against `torch.func`, eager and compiled: per-sample gradients, jvp, jacrev and hessian.

python benchmarks/per_sample.py [NAME ...] [--eager-only] [--profile]
"""

import argparse
import time
from itertools import pairwise

import numpy as np
import torch

import eingrad as eg

VOCAB, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 256, 64, 128, 4, 2, 32


def transformer(lib, fused=True):
    """The same small language model in either library. PyTorch's fused attention has no forward mode."""
    nn, F = lib.nn, lib.nn.functional

    def attention(q, k, v):
        if fused:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
        return scores.masked_fill(lib.ones(CONTEXT, CONTEXT).triu(1) > 0, -np.inf).softmax(-1) @ v

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x):
            parts = self.qkv(self.first(x)).chunk(3, -1)
            mixed = attention(*(y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in parts))
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.down(F.gelu(self.up(self.second(x))))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
            self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

        def forward(self, tokens):
            return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight)))

    return Transformer()


def perceptron(lib, *widths):
    layers = [(lib.nn.Linear(a, b), lib.nn.Tanh()) for a, b in pairwise(widths)]
    return lib.nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def weights(lib, model, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: lib.tensor(rng.standard_normal(x.shape, np.float32) / x.shape[-1] ** 0.5)
        for name, x in sorted(model.named_parameters())
    }


def some_tokens(lib, seed):
    return lib.tensor(np.random.default_rng(seed).integers(VOCAB, size=(BATCH, CONTEXT)))


def some_points(lib, *shape):
    return lib.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def per_sample(lib, fused=True):
    """The gradient of each sequence's loss, as private training clips it."""
    model = transformer(lib, fused)

    def loss(params, tokens, targets):
        logits = lib.func.functional_call(model, params, tokens[None])[0]
        return lib.nn.functional.cross_entropy(logits, targets)

    f = lib.func.vmap(lib.func.grad(loss), in_dims=(None, 0, 0))
    return f, (weights(lib, model), some_tokens(lib, 1), some_tokens(lib, 2))


def jvp(lib, fused=True):
    """How the logits move along a direction of the weights, as in a Gauss-Newton product."""
    model = transformer(lib, fused and lib is eg)

    def f(params, direction, tokens):
        return lib.func.jvp(
            lambda params: lib.func.functional_call(model, params, tokens), (params,), (direction,)
        )

    return f, (weights(lib, model), weights(lib, model, 1), some_tokens(lib, 1))


def jacrev(lib, fused=True):
    """Each image's Jacobian of a classifier, as a penalty on that needs."""
    model = perceptron(lib, 784, 512, 512, 10)
    each = lib.func.jacrev(lambda params, x: lib.func.functional_call(model, params, x), 1)
    return lib.func.vmap(each, (None, 0)), (weights(lib, model), some_points(lib, 256, 784))


def hessian(lib, fused=True):
    """The second derivatives of a learned potential at many points, as a differential equation needs."""
    model = perceptron(lib, 8, 128, 128, 128, 1)
    each = lib.func.hessian(lambda params, x: lib.func.functional_call(model, params, x)[0], 1)
    return lib.func.vmap(each, (None, 0)), (weights(lib, model), some_points(lib, 1024, 8))


CASES = {case.__name__: case for case in (per_sample, jvp, jacrev, hessian)}


def best_seconds(f, arguments):
    time.sleep(0.25)  # lets the other library's threads stop spinning
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        f(*arguments)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def compare(case, eager_only):
    f, arguments = case(eg)
    forms = {"eingrad": (eg.jit(f), arguments), "PyTorch": case(torch)}
    if case is per_sample:
        forms["PyTorch, plain attention"] = case(torch, fused=False)
    if not eager_only:
        f, arguments = case(torch, fused=False)
        forms["torch.compile"] = torch.compile(f), arguments
    ours, *others = (torch.utils._pytree.tree_leaves(f(*xs)) for f, xs in forms.values())
    for theirs in others:
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a.numpy(), b, rtol=0, atol=1e-4 * b.abs().max().item())
    rounds = [[best_seconds(*form) for form in forms.values()] for _ in range(3)]
    seconds = np.min(rounds, 0)
    times = ", ".join(f"{name} {1e3 * t:.1f} ms" for name, t in zip(forms, seconds, strict=True))
    print(f"{case.__name__}: {times}; {seconds[1:].min() / seconds[0]:.2f}x PyTorch's best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--profile", action="store_true", help="show eingrad's kernels instead")
    options = parser.parse_args()
    for name in options.names:
        if options.profile:
            f, arguments = CASES[name](eg)
            print(eg.profile(f, *arguments))
        else:
            compare(CASES[name], options.eager_only)
