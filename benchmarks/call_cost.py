"""What one call costs, on tensors so small that the kernel's own time is next to nothing."""

import tempfile
import timeit
from pathlib import Path

import torch

import eingrad as eg
from eingrad.schedules.machine import host


@eg.op
def rms_norm(x, w):
    return eg.compute(
        lambda n, d: x[n, d] * w[d] * eg.rsqrt(eg.mean(lambda k: x[n, k] ** 2) + 1e-6)
    )


def main():
    ours = eg.ones(4, 16), eg.ones(16)
    theirs = torch.ones(4, 16, requires_grad=True), torch.ones(16, requires_grad=True)
    with tempfile.TemporaryDirectory() as folder:
        rms_norm.compile(*ours).save(Path(folder, "program"))
        loaded = eg.load(Path(folder, "program"))
    exported = eg.to_torch(rms_norm)

    def native(x, w):
        return torch.nn.functional.rms_norm(x, (16,), w, 1e-6)

    calls = {
        "an operator": lambda: rms_norm(*ours),
        "a loaded program": lambda: loaded(*ours),
        "an exported operator": lambda: exported(*theirs),
        "PyTorch's own": lambda: native(*theirs),
        "an exported operator, with its backward": lambda: exported(*theirs).sum().backward(),
        "PyTorch's own, with its backward": lambda: native(*theirs).sum().backward(),
    }
    for name, call in calls.items():
        call()
        print(f"{name:<42}{min(timeit.repeat(call, number=1000, repeat=5)) * 1e3:6.1f} us")
    print(host())


if __name__ == "__main__":
    main()
