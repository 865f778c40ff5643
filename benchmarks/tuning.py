"""Compares the default schedules, ours after tuning, and stock MetaSchedule after ten times as long.

Each operator is timed forward and backward. Stock MetaSchedule
cannot schedule our row kernels, whose space grows exponentially with their stages. It is given one
reduction and its elementwise tail at a time, which is how TVM itself would fuse them. A kernel for
which it finds nothing keeps our default.
"""

import argparse
import os
import statistics
import tempfile
from unittest import mock

import numpy as np
from operators import OPERATORS, convolution, matmul

import eingrad as eg
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.tools.rehearsal import Rehearsal

WORKLOADS = {
    "matmul 768x512x128": matmul(768, 512, 128),
    "matmul 700x533x200": matmul(700, 533, 200),
    "matmul 257x1000x333, A.T": matmul(257, 1000, 333, "km,kn->mn"),
    "conv 4x48x27x27": convolution(4, 48, 27),
    **{name: OPERATORS[name] for name in ("rms_norm", "depthwise", "max_plus", "l1_attention")},
}


def best_stock_variants(report):
    """The fastest that it found for each kernel, even where our default beats that."""
    found = {}
    for kernel in report.kernels:
        measured = [r for r in records.trials(kernel.key, host()) if r.seconds and r.variant.trace]
        if measured:
            found[kernel.key] = min(measured, key=lambda record: record.seconds).variant
    return found


def compare(workload, seconds, stock_seconds):
    f, args = workload.eingrad()
    rehearsal = Rehearsal(f, tuple(args), {})
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EINGRAD_CACHE_DIR"] = f"{cache}/ours"
        ours = eg.tune(f, *args, seconds=seconds)
        programs = [rehearsal.build({}), rehearsal.build(records.winners(host()))]
        os.environ["EINGRAD_CACHE_DIR"] = f"{cache}/stock"
        with mock.patch("eingrad.graph.planning.fusion._MOST_STEPS", 1):
            stock = eg.tune(f, *args, seconds=stock_seconds, space="stock")
            variants = best_stock_variants(stock)
            programs.append(rehearsal.build(variants))
    if errors := [
        kernel.error for report in (ours, stock) for kernel in report.kernels if kernel.error
    ]:
        print(f"A search ended early: {errors}")
    expected, *others = map(rehearsal.results, programs)
    for results in others:
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3 * np.abs(wanted).max())
    # Stock's program is timed apart, since its large buffers would flush the cache for the next one.
    times = [t.total for t in rehearsal.timings_in_turns(programs[:2], 2, 5)]
    times.append(rehearsal.timings(programs[2], runs=10).total)
    trials = [sum(kernel.trials for kernel in report.kernels) for report in (ours, stock)]
    note = f"{trials[0]} trials in {ours.seconds:.1f} s; stock {trials[1]} in {stock.seconds:.1f} s"
    return times, f"{note}, on {len(variants)} of {len(stock.kernels)} kernels"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--stock-seconds", type=float, default=200)
    options = parser.parse_args()
    print(f"{'ms':<26}{'default':>9}{'ours':>9}{'stock':>9}")
    rows = []
    for name in options.names:
        times, note = compare(WORKLOADS[name], options.seconds, options.stock_seconds)
        print(f"{name:<26}" + "".join(f"{1e3 * t:9.3f}" for t in times) + f"   {note}", flush=True)
        rows.append(times)
    gains = (statistics.geometric_mean(row[k] / row[1] for row in rows) for k in (0, 2))
    print("Ours is {:.3f}x the default and {:.2f}x stock, in geometric mean".format(*gains))
    print(f"{host().name}, {host().threads} threads")


if __name__ == "__main__":
    main()
