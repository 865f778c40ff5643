"""Compares the defaults, what tuning makes of them, and stock MetaSchedule, on the unusual operators.

Each is timed forward and backward. Stock MetaSchedule cannot schedule our row kernels, whose space
grows exponentially with their stages. It is given one reduction and its elementwise tail at a time,
which is how TVM itself would fuse them, and products in the order that they were written. It keeps
our other rewrites, and a kernel for which it finds nothing keeps our default.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from unusual import KEPT_ASIDE, STUDIED

import eingrad as eg
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.tools.rehearsal import Rehearsal


def search_once(f, args, folder, **options):
    """From an empty cache, in `folder`, which stays the cache. Returns the changes to the plan."""
    os.environ["EINGRAD_CACHE_DIR"] = str(folder)
    if not (done := folder / "rewrites.txt").exists():
        folder.mkdir(parents=True)  # what an unfinished search left would add to the budget
        report = eg.tune(f, *args, **options)
        if errors := [kernel.error for kernel in report.kernels if kernel.error]:
            print(f"A search ended early: {errors}")
        done.write_text(", ".join(report.rewrites))
    return done.read_text()


def best_stock_variants(plan):
    """The fastest that it found for each kernel, even where our default beats that."""
    found = {}
    for kernel in plan.kernels:
        measured = [r for r in records.trials(kernel.key, host()) if r.seconds and r.variant.trace]
        if measured:
            found[kernel.key] = min(measured, key=lambda record: record.seconds).variant
    return found


def compare(workload, folder, budgets, stock_seconds):
    """Seconds per call under the defaults, after each budget from scratch, and under stock's schedules."""
    f, args = workload.eingrad()
    os.environ["EINGRAD_CACHE_DIR"] = str(folder / "default")
    rehearsal, notes = Rehearsal(f, tuple(args), {}), []
    programs = [rehearsal.build({})]
    for seconds in budgets:
        notes.append(search_once(f, args, folder / f"{seconds:g}", seconds=seconds))
        programs.append(rehearsal.build(records.winners(host())))
    times = [t.total for t in rehearsal.timings_in_turns(programs, 1, 5)]
    if stock_seconds:
        with (
            mock.patch("eingrad.graph.planning.fusion._MOST_STEPS", 1),
            mock.patch("eingrad.graph.passes.products.network.MOST_FACTORS", 0),
        ):
            own = folder / f"stock-{stock_seconds:g}"
            search_once(f, args, own, seconds=stock_seconds, space="stock")
            programs.append(rehearsal.build(best_stock_variants(rehearsal.plan({}))))
        # It is timed apart, since its large buffers would flush the cache for the next one.
        times.append(rehearsal.timings(programs[-1], runs=10).total)
    expected, *others = map(rehearsal.results, programs)
    for results in others:
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3 * np.abs(wanted).max())
    return times, " | ".join(notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(KEPT_ASIDE))
    parser.add_argument("--seconds", type=float, nargs="*", default=[30], help="the budgets")
    parser.add_argument("--stock-seconds", type=float, default=0)
    parser.add_argument("--keep", help="a folder of searches; those that it has are only timed")
    options = parser.parse_args()
    budgets, rows = options.seconds, []
    titles = ["default", *(f"{s:g} s" for s in budgets), *["stock"] * bool(options.stock_seconds)]
    print(f"{'ms':<26}" + "".join(f"{title:>9}" for title in titles))
    keeping = (
        contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory()
    )
    with keeping as folder:
        for name in options.names:
            workload = (STUDIED | KEPT_ASIDE)[name]
            times, note = compare(workload, Path(folder, name), budgets, options.stock_seconds)
            print(f"{name:<26}" + "".join(f"{1e3 * t:9.3f}" for t in times), " ", note, flush=True)
            rows.append(times)
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"{'geometric mean':<26}" + "".join(f"{1e3 * t:9.3f}" for t in means))
    print(f"{host().name}, {host().threads} threads")


if __name__ == "__main__":
    main()
