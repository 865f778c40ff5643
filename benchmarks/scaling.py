"""How the cost of a step grows with its layers, and that of a user's attention with its window."""

import time

import numpy as np
from operators import alibi_capped_window
from steps import Step

import eingrad as eg
from eingrad.graph.pipeline import make_plan


def trace_and_plan(layers):
    step, arguments = Step(12, 65, 64, 128, 4, layers).eingrad()
    start = time.perf_counter()
    plan = make_plan(step.specialize(arguments, {})[0].computation)
    return time.perf_counter() - start, len({kernel.key for kernel in plan.kernels})


def attention(window):
    @eg.jit
    def step(*inputs):
        # The norm stands between the two passes, as the rest of a network would.
        return eg.gradients(alibi_capped_window(eg, *inputs, window).square().sum().sqrt(), inputs)

    inputs = list(np.random.default_rng(0).standard_normal((3, 1, 8, 2048, 64), np.float32))
    return eg.profile(step, *inputs).seconds, step.compile(*inputs).memory_bytes


def main():
    runs = [(trace_and_plan(4), trace_and_plan(40)) for _ in range(3)]
    for layers, results in zip((4, 40), zip(*runs, strict=True), strict=True):
        seconds, kernels = sorted(results)[1]
        print(f"{layers} layers: {seconds:.2f} s to trace and plan, {kernels} distinct kernels")
    print("Attention over 8 heads at context 2,048, whose scores would take 128 MiB:")
    for window in (128, 256, 512, 1024):
        seconds, memory = attention(window)
        print(f"window {window}: {1e3 * seconds:.1f} ms, {memory / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
