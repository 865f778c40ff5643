"""A PyTorch user's own training loop, with only its imports changed: step by step, and under `jit`.

Usage: python benchmarks/training_loops.py [STEP ...]
"""

import sys
import time

import models
import numpy as np
import torch
from steps import ADAMW, STEPS

import eingrad as eg

TURNS, LEAST_TURN_SECONDS = 5, 0.5


def loop_body(library, workload, zeroes_first=True):
    model = workload.model(library)
    with library.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(library.tensor(models.initial_weights(name, parameter.shape)))
    fastest = {"fused": True} if library is torch else {}
    opt = library.optim.AdamW(model.parameters(), **ADAMW, **fastest)

    def step(inputs, targets):
        if zeroes_first:
            opt.zero_grad()
        logits = model(inputs).flatten(0, -2)
        loss = library.nn.functional.cross_entropy(logits, targets.flatten())
        loss.backward()
        library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        if not zeroes_first:
            opt.zero_grad()
        return loss.detach()

    return step, tuple(map(library.tensor, workload.data()))


def compiled(step, arguments):
    return eg.jit(step), arguments


def turn(step, arguments):
    seconds = []
    while sum(seconds) < LEAST_TURN_SECONDS:
        start = time.perf_counter()
        step(*arguments)
        seconds.append(time.perf_counter() - start)
    return np.median(seconds)


def main(names):
    for name in names:
        workload = STEPS[name]
        forms = {
            "PyTorch eager": loop_body(torch, workload),
            "step by step": loop_body(eg, workload),
            "jit, zero_grad first": compiled(*loop_body(eg, workload)),
            "jit, zero_grad last": compiled(*loop_body(eg, workload, zeroes_first=False)),
            "jit, eg.gradients": workload.eingrad(),
        }
        # By the sixth call, nothing is interpreted any more.
        losses = [[step(*arguments).item() for _ in range(6)] for step, arguments in forms.values()]
        # After a few steps of Adam, a network with batch norm has magnified every rounding.
        compared = 1 if getattr(workload, "options", {}).get("dropout") else 3
        np.testing.assert_allclose(np.array(losses)[:, :compared] / losses[0][:compared], 1, 1e-2)
        times = np.median([[turn(*form) for form in forms.values()] for _ in range(TURNS)], 0)
        for form, seconds in zip(forms, times, strict=True):
            print(f"{name:8}{form:24}{seconds * 1e3:8.1f} ms{times[0] / seconds:7.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or ["char", "llama", "gpt2", "resnet"])
