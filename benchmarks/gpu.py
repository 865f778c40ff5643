"""Times a GPT's training step on a GPU against PyTorch eager and torch.compile, in turns.

By default it is GPT-2 124M in bfloat16, at context 1,024 and batch 16. It needs a CUDA build of PyTorch.
"""

import argparse
import statistics
import sys
import time

import numpy as np
from steps import GPU_STEP, STEPS

import eingrad as eg
from eingrad.runtime.registry import as_device

CHECKED_STEPS = 3


def seconds_per_call(f, arguments, count):
    start = time.perf_counter()
    for _ in range(count):
        result = f(*arguments)
    first = result[0] if isinstance(result, tuple) else result
    first[(0,) * first.ndim].item()  # waits for the GPU
    return (time.perf_counter() - start) / count


def median_seconds(systems, rounds, calls):
    """For one call of each system, a function and its arguments. They take turns."""
    turns = [[seconds_per_call(*one, calls) for one in systems.values()] for _ in range(rounds)]
    return dict(zip(systems, map(statistics.median, zip(*turns, strict=True)), strict=True))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=STEPS, help="a smaller configuration")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument(
        "--peers", nargs="*", choices=("eager", "compile"), default=["eager", "compile"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--export", metavar="LOG", help="add the tuning records to this log")
    options = parser.parse_args(argv)
    workload, device = STEPS.get(options.name, GPU_STEP), as_device("cuda")

    systems = {"eingrad": workload.eingrad("cuda", options.dtype)}
    step, arguments = systems["eingrad"]
    if options.tune:
        print(eg.tune(step, *arguments, seconds=options.tune))
    if options.export:
        eg.export_tuning(options.export)
    systems |= {
        peer: workload.torch(peer == "compile", "cuda", options.dtype) for peer in options.peers
    }
    losses = {
        name: [f(*args).item() for _ in range(CHECKED_STEPS)] for name, (f, args) in systems.items()
    }
    tolerance = max(workload.tolerance, 2e-2 * (options.dtype == "bfloat16"))
    if not all(np.allclose(own, losses["eingrad"], rtol=tolerance) for own in losses.values()):
        sys.exit(f"the losses differ: {losses}")

    times = median_seconds(systems, options.rounds, options.steps)
    print(eg.profile(step, *arguments))
    for name, seconds in times.items():
        rate, ratio = workload.flops / seconds / 1e12, seconds / times["eingrad"]
        print(f"{name:<8}{1e3 * seconds:9.2f} ms {rate:7.1f} TFLOP/s {ratio:6.2f}x eingrad's time")
    print(f"{device.model} ({device.machine}), {options.dtype}")


if __name__ == "__main__":
    main()
