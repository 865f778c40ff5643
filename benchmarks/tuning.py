"""Compares the defaults, what tuning makes of them, and stock MetaSchedule, on the unusual operators.

Each is timed forward and backward. Stock MetaSchedule cannot schedule our row kernels, whose space
grows exponentially with their stages. It is given one reduction and its elementwise tail at a time,
which is how TVM itself would fuse them, and products in the order that they were written. It keeps
our other rewrites, and a kernel for which it finds nothing keeps our default.
"""

import argparse
import os
import statistics
import tempfile
from unittest import mock

import numpy as np
from unusual import KEPT_ASIDE, STUDIED

import eingrad as eg
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.tools.rehearsal import Rehearsal


def best_stock_variants(report):
    """The fastest that it found for each kernel, even where our default beats that."""
    found = {}
    for kernel in report.kernels:
        measured = [r for r in records.trials(kernel.key, host()) if r.seconds and r.variant.trace]
        if measured:
            found[kernel.key] = min(measured, key=lambda record: record.seconds).variant
    return found


def compare(workload, budgets, stock_seconds):
    """Seconds per call under the defaults, after each budget from scratch, and under stock's schedules."""
    f, args = workload.eingrad()
    rehearsal, reports = Rehearsal(f, tuple(args), {}), []
    with tempfile.TemporaryDirectory() as cache:
        programs = [rehearsal.build({})]
        for seconds in budgets:
            os.environ["EINGRAD_CACHE_DIR"] = tempfile.mkdtemp(dir=cache)
            reports.append(eg.tune(f, *args, seconds=seconds))
            programs.append(rehearsal.build(records.winners(host())))
        times = [t.total for t in rehearsal.timings_in_turns(programs, 1, 5)]
        if stock_seconds:
            os.environ["EINGRAD_CACHE_DIR"] = tempfile.mkdtemp(dir=cache)
            with (
                mock.patch("eingrad.graph.planning.fusion._MOST_STEPS", 1),
                mock.patch("eingrad.graph.passes.products.network.MOST_FACTORS", 0),
            ):
                reports.append(eg.tune(f, *args, seconds=stock_seconds, space="stock"))
                programs.append(rehearsal.build(best_stock_variants(reports[-1])))
            # It is timed apart, since its large buffers would flush the cache for the next one.
            times.append(rehearsal.timings(programs[-1], runs=10).total)
    if errors := [kernel.error for report in reports for kernel in report.kernels if kernel.error]:
        print(f"A search ended early: {errors}")
    expected, *others = map(rehearsal.results, programs)
    for results in others:
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3 * np.abs(wanted).max())
    return times, ", ".join(reports[0].rewrites)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(KEPT_ASIDE))
    parser.add_argument("--seconds", type=float, action="append", help="may be given again")
    parser.add_argument("--stock-seconds", type=float, default=0)
    options = parser.parse_args()
    budgets, rows = options.seconds or [30], []
    titles = ["default", *(f"{s:g} s" for s in budgets), *["stock"] * bool(options.stock_seconds)]
    print(f"{'ms':<26}" + "".join(f"{title:>9}" for title in titles))
    for name in options.names:
        times, note = compare((STUDIED | KEPT_ASIDE)[name], budgets, options.stock_seconds)
        print(f"{name:<26}" + "".join(f"{1e3 * t:9.3f}" for t in times) + f"   {note}", flush=True)
        rows.append(times)
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"{'geometric mean':<26}" + "".join(f"{1e3 * t:9.3f}" for t in means))
    print(f"{host().name}, {host().threads} threads")


if __name__ == "__main__":
    main()
