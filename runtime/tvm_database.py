"""Records from the stock search space, as one of MetaSchedule's databases."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import tvm
from tvm.s_tir.meta_schedule.arg_info import ArgInfo
from tvm.s_tir.meta_schedule.database import JSONDatabase, TuningRecord

from ..codegen.backends import backend_for
from ..codegen.tir import Tir
from ..dsl.ir.kernel import Kernel
from ..schedules import records
from ..schedules.machine import Machine
from ..schedules.records import Variant
from ..schedules.search import replayed


def _measured(kernel: Kernel, machine: Machine) -> dict[Variant, float]:
    """The latest time of each stock trace that ran and was right."""
    won = [record for record in records.winning_records(machine) if record.kernel == kernel.key]
    latest = {r.variant: r.seconds for r in (*records.trials(kernel.key, machine), *won)}
    return {variant: seconds for variant, seconds in latest.items() if variant.trace and seconds}


def write_database(kernels: Iterable[Kernel], machine: Machine, folder: Path) -> dict[str, Tir]:
    """Add to the database in `folder`. Returns the workloads that have records, by kernel key."""
    backend, workloads = backend_for(machine), {}
    target = backend.exported_target()
    folder.mkdir(parents=True, exist_ok=True)
    database = JSONDatabase(work_dir=str(folder))
    for kernel in {kernel.key: kernel for kernel in kernels}.values():
        measured = _measured(kernel, machine)
        if not measured or (function := backend.stock_workload(kernel)) is None:
            continue
        module, traces = tvm.IRModule({"main": function}), []
        for variant, seconds in measured.items():
            try:
                traces.append((replayed(module, variant.trace).trace, seconds))
            except (ValueError, TypeError, RuntimeError):  # a record that no longer fits the space
                continue
        if not traces:
            continue
        workloads[kernel.key], workload = module, database.commit_workload(module)
        arguments = ArgInfo.from_prim_func(function)
        present = {str(r.trace) for r in database.get_top_k(workload, len(database) + 1)}
        for trace, seconds in traces:
            if str(trace) not in present:
                record = TuningRecord(trace, workload, [seconds], target, arguments)
                database.commit_tuning_record(record)
    return workloads
