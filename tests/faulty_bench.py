"""A bench whose first candidates hang, crash, give wrong results and fail to build, each for real."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

from eingrad.schedules.records import DEFAULT
from eingrad.tools.tuning.bench import Bench

FAULTS = {
    "hang": lambda table: time.sleep(3600),
    "crash": lambda table: ctypes.string_at(0),
    "wrong": lambda table: None,  # and so very fast
    "unbuildable": None,
}


class FaultyBench(Bench):
    def _compiled(self, variant):
        binary = super()._compiled(variant)
        if variant == DEFAULT:
            return binary
        # Links outlive the process, so a restarted worker goes on with the same faults.
        for name, fault in FAULTS.items():
            claim = Path(os.environ["EINGRAD_CACHE_DIR"], name)
            with contextlib.suppress(FileExistsError):
                claim.symlink_to(repr(variant.decisions))
            if str(claim.readlink()) == repr(variant.decisions):
                binary.function = fault
                return fault and binary
        return None if os.environ.get("ALL_CANDIDATES_FAIL") else binary
