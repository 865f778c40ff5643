"""Writes recurrences from a seed, as source that runs under `eg.scan` and in a loop of PyTorch's."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from support import assert_close

import eingrad as eg

# The state is (b, h, i, j). Each table has the ways to write one part of a step.
DECAYS = [
    "S",
    "0.5 * S",
    "S * g[..., None, None]",
    "a[..., :, None] * S",
    "S * c[..., None, :]",
    "S - S * (a * a)[..., None] * g[..., None, None]",
    "S * rate[:, None, None]",
    "S / (1 + g * g)[..., None, None]",
    "(a[..., :, None] * c[..., None, :]).tanh() * S",
    "(lib.eye(S.shape[2], dtype=S.dtype) - k[..., None] * a[..., None, :] / 4) @ S",
    "lib.where(g[..., None, None] > 1, 0, S)",
]
INPUTS = [
    "k[..., :, None] * v[..., None, :]",
    "lib.einsum('bhi,bhj->bhij', k * g[..., None], v)",
    "k.unsqueeze(-1) @ v.unsqueeze(-2) - a[..., None] * c[..., None, :]",
    "k[:, :1, :, None] * (v @ W)[..., None, :]",
    "k[..., None] * (v - lib.einsum('bhi,bhij->bhj', k, S))[..., None, :] / 4",
    "(S @ W).tanh()",
    "k[..., None] * W[(g.sum() > 0).long()]",
    "S.mean(0) / 2 + v[..., None, :]",
]
OUTPUTS = [
    "lib.einsum('bhi,bhij->bhj', q, N)",
    "(q[..., None, :] @ S).squeeze(-2)",
    "(N * c[..., None, :]).sum(-1).tanh()",
    "(q[..., None] * (S + k[..., None] * v[..., None, :])).sum(-2) / (1 + (q * z).sum(-1, True) ** 2)",
    "(N * q[..., None]).sum((0, 2))",
    "N.amax(-1)",
    "N",
    "(N * q[..., None]).sum((1, 2)) @ W + z.sum()",
]
SHAPES = {"q": "bhi", "k": "bhi", "a": "bhi", "v": "bhj", "c": "bhj", "g": "bh"}


@contextmanager
def rewriting_eagerly():
    """Inside, scans that are small enough for a test are chunked and checkpointed too."""
    settings = {
        "scans.linear": {
            "CHUNK_SIZES": (3,),
            "_LEAST_CARRIED": 0,
            "_MOST_GROWTH": 8,
            "_MOST_COST": float("inf"),
            "_MOST_TRIED_COST": float("inf"),
        },
        "scans.nesting": {
            "_LEAST_SAVED_BYTES": 0,
            "_LEAST_STEPS": 4,
            "_LEAST_CHUNKS": 4,
            "_CARRY_OVER_SLICES": 0.5,
        },
        "scans.low_rank": {"_LEAST_GAIN": 1},
        "scans.gradient": {"_LEAST_KEPT_TERMS": 4},
    }
    with ExitStack() as stack:
        for module, values in settings.items():
            stack.enter_context(mock.patch.multiple(f"eingrad.graph.{module}", **values))
        yield


def in_a_loop(step, carry, xs, reverse):
    outputs = []
    for x in list(zip(*xs, strict=True))[:: -1 if reverse else 1]:
        carry, y = step(carry, x)
        outputs.append(y)
    return carry, torch.stack(outputs[:: -1 if reverse else 1])


@dataclass
class Recurrence:
    source: str
    arrays: list

    @classmethod
    def generated(cls, seed):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        size = {"b": rng.choice([1, 2, 3]), "h": rng.choice([1, 2, 5])}
        size |= {
            "i": rng.choice([1, 4, 7]),
            "j": rng.choice([2, 8, 19]),
            "t": rng.choice([1, 6, 11, 20]),
        }
        source = f"""
def f(lib, scan, S, z, W, rate, *xs):
    def step(carry, x):
        (S, z), ({", ".join(SHAPES)}) = carry, x
        N = {rng.choice(DECAYS)} + {rng.choice(INPUTS[:4] * 2 + INPUTS[4:])}
        return (N, {rng.choice(["z", "a * z + k", "z + k * k", "z * g[..., None]"])}), {rng.choice(OUTPUTS)}
    (S, z), y = scan(step, (S, z), xs, reverse={rng.random() < 0.3})
    return S, z, y
"""
        letters = ["bhij", "bhi", "jj", "h", *(f"t{axes}" for axes in SHAPES.values())]
        arrays = [numbers.uniform(-1.1, 1.1, [size[n] for n in axes]) for axes in letters]
        for decays in (arrays[6], arrays[9]):
            decays[numbers.random(decays.shape) < 0.1] = 0
        if seed % 5 == 4:  # so large that the plain steps take over
            arrays[6].flat[0] = arrays[9].flat[0] = 3
        return cls(source, arrays)

    def results(self, lib, scan, gradients, inputs, order):
        """The values, and then the gradients of a loss on whatever came before, `order` times."""
        names = {}
        exec(self.source, names)
        found = latest = list(names["f"](lib, scan, *inputs))
        for _ in range(order):
            latest = list(gradients(sum((x + x * x / 8).sum() for x in latest), inputs))
            found = found + latest
        return found

    def check(self, order=1, device="cpu"):
        def theirs(loss, inputs):
            return torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)

        inputs = [torch.tensor(x, requires_grad=True) for x in self.arrays]
        expected = self.results(torch, in_a_loop, theirs, inputs, order)
        ours = eg.jit(lambda *inputs: self.results(eg, eg.scan, eg.gradients, inputs, order))
        try:
            found = ours(*(eg.tensor(x, device=device) for x in self.arrays))
            for actual, wanted in zip(found, expected, strict=True):
                assert_close(actual, wanted.detach(), 1e-9)
        except Exception as error:
            error.add_note(f"{self.source}with shapes {[x.shape for x in self.arrays]}")
            raise
