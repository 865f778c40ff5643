"""Tunes the GPT configurations from scratch, and adds the winners to this machine's shipped log."""

import argparse
import os
import tempfile
from pathlib import Path
from unittest import mock

from steps import GPTS, STEPS

import eingrad as eg
from eingrad.schedules.machine import host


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
        print(f"Wrote {eg.export_tuning(log)} records to {log}")


if __name__ == "__main__":
    main()
