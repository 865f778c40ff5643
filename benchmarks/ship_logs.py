"""Tunes the GPT configurations from scratch, and makes the winners this machine's shipped log."""

import argparse
import os
import tempfile
from pathlib import Path
from unittest import mock

from steps import GPTS, STEPS

import eingrad as eg
from eingrad.runtime.building import plan_for
from eingrad.schedules import records
from eingrad.schedules.machine import host


def keys_in(workload, variants):
    """Those of the regions and the kernels that its step has under these records."""
    step, arguments = workload.eingrad()
    plan = plan_for(step.specialize(arguments, {})[0].computation, host(), variants, offers := {})
    return {*offers, *(kernel.key for kernel in plan.kernels)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="for each configuration")
    seconds = parser.parse_args().seconds
    log = Path(__file__).parents[1] / "tuning_logs" / f"{host().name}.jsonl"
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch("eingrad.schedules.records.shipped_logs", list),
    ):
        os.environ["EINGRAD_CACHE_DIR"] = cache
        for name in GPTS:
            step, arguments = STEPS[name].eingrad()
            print(name, eg.tune(step, *arguments, seconds=seconds), sep="\n", flush=True)
        # A winner that was withdrawn, or whose region a later one took away, is of no use.
        winners = records.winners(host())
        met = {key for name in GPTS for key in keys_in(STEPS[name], winners)}
        found = records.winning_records(host())
        lines = sorted(r.line() for r in found if r.kernel in met and r.variant != records.DEFAULT)
        log.write_text("".join(lines))
        print(f"Wrote {len(lines)} records to {log}")


if __name__ == "__main__":
    main()
