"""Runs one workload on one system, whenever `run.py` gives it a turn."""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

IMPORTS = {
    "eingrad": ("eingrad", "tvm"),
    "eager": ("torch", "torch._dynamo"),  # an optimizer imports the second
    "compile": ("torch", "torch._dynamo"),
    "jax": ("jax",),
}
CHECKED_CALLS = 3
LEAST_TURN_SECONDS = 0.6


def memory(field):
    """Resident bytes now (VmRSS), or at their peak (VmHWM). Linux only."""
    status = Path("/proc/self/status")
    return (
        int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1]) << 10 if status.exists() else 0
    )


def digest(result):
    """A loss itself, or the norm of each array."""
    arrays = result if isinstance(result, tuple | list) else [result]
    return [float(np.linalg.norm(np.asarray(x, np.float64).ravel())) for x in arrays]


def reply(**answer):
    print(json.dumps(answer), file=sys.__stdout__, flush=True)


def main(name, system):
    sys.stdout = sys.stderr
    workload, library = WORKLOADS[name], system.partition("+")[0]
    for module in IMPORTS[library]:
        importlib.import_module(module)
    imported, start = memory("VmRSS"), time.perf_counter()
    if library in ("eager", "compile"):
        step, arguments = workload.torch(compiled=library == "compile")
    else:
        step, arguments = getattr(workload, library)()
    results = digest(step(*arguments))
    first = time.perf_counter() - start
    for _ in range(CHECKED_CALLS - 1):
        step(*arguments)
    peak = memory("VmHWM") - imported
    reply(first=first, results=results + digest(step(*arguments)), memory=peak)
    for _ in sys.stdin:
        seconds = []
        while sum(seconds) < LEAST_TURN_SECONDS:
            start = time.perf_counter()
            step(*arguments)
            seconds.append(time.perf_counter() - start)
        reply(seconds=float(np.median(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
