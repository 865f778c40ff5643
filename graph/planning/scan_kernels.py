"""Makes a scan one kernel, unless its steps are so large that launching them costs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...dsl.ir.kernel import Kernel
from ...dsl.ir.scan_kernel import ScanKernel
from ...dsl.ir.values import Part, Scan, Scatter, Value
from ..computation import Computation
from .plan import Job, Limits, Plan, Storage, live_results
from .splits import find_splits

_MOST_STEPS = 96  # they are compiled as one function, and share no code
_MOST_PART_BYTES = 2 << 20  # that one part of a step may write, and still gain from its cache
_LAUNCHED = "launched a step at a time, as its step does not suit one kernel"

Planner = Callable[[Computation, Limits], Plan]


def compile_scans(plan: Plan, make_plan: Planner) -> Plan:
    """Replace each scan that should be one kernel by that kernel."""
    # The kernel works on a tile that is in cache as a whole, so no two of its steps need be fused.
    limits = replace(plan.limits, row_bytes=0, plenty_of_rows=math.inf, is_in_kernel=True)
    jobs = []
    for job in plan.jobs:
        if isinstance(scan := job.task, Scan) and scan.length:
            kernel = _scan_kernel(scan, job.writes, lambda body: make_plan(body, limits))
            if kernel and (plan.limits.is_in_kernel or _is_worthwhile(kernel, plan.limits)):
                job = Job(kernel, kernel.inputs, job.writes)
            elif _LAUNCHED not in scan.remark:
                scan.remark = "; ".join(filter(None, (scan.remark, _LAUNCHED)))
        jobs.append(job)
    return replace(plan, jobs=jobs)


def _scan_kernel(
    scan: Scan, parts: tuple[Any, ...], make_plan: Callable[[Computation], Plan]
) -> ScanKernel | None:
    live, count = live_results(scan, parts), scan.carries
    given = scan.live[1] if scan.live else scan.results  # its loop leaves out the idle steps
    stacked = [given[k] for k in live[count:]]
    carried = dict[Value, Value](zip(scan.params, given[:count], strict=False))
    plan = make_plan(Computation(scan.params, stacked, carried))
    body = [job.task for job in plan.jobs if isinstance(job.task, Kernel)]
    is_simple = all(isinstance(kernel, ScanKernel) or len(kernel.steps) == 1 for kernel in body)
    positions = [live.index(part.position) for part in parts if isinstance(part, Part)]
    if len(body) < len(plan.jobs) or not is_simple or len(set(positions)) < len(parts):
        return None

    params: Any = tuple(plan.computation.inputs)
    holder: dict[Storage, Value] = {plan.storage[param]: param for param in params}
    overwrites: dict[Value, Value] = {}
    for value in (value for kernel in body for value in kernel.outputs):
        if old := holder.get(plan.storage[value]):
            overwrites[value] = old
        holder[plan.storage[value]] = value
    results = (*plan.computation.updates.values(), *plan.computation.outputs)
    steps = tuple(step for kernel in body for step in kernel.steps)
    only_if = dict[Value | None, Value](zip(scan.params, params, strict=True)).get(scan.only_if)
    own = replace(scan, params=params, results=results, only_if=only_if)
    own = replace(own, live=scan.live and (scan.live[0], results))
    kernel = ScanKernel(steps, parts, (), own, tuple(positions), tuple(body), overwrites)
    return replace(kernel, splits=find_splits(kernel))


def _is_worthwhile(kernel: ScanKernel, limits: Limits) -> bool:
    stages = kernel.stages
    if len(kernel.steps) > _MOST_STEPS or not all(stage.work and stage.size for stage in stages):
        return False
    if not limits.scatters_in_scans and any(isinstance(stage, Scatter) for stage in stages):
        return False
    if sum(step.leader.work for step in kernel.steps) <= limits.small_scan_step:
        return True
    parts = math.prod(split.extent for split in kernel.splits)
    part_bytes = sum(
        stage.nbytes
        // math.prod(s.extent for s in kernel.splits if s.variables.get(stage) in stage.axes)
        for stage in stages
    )
    return parts >= limits.least_rows and part_bytes <= _MOST_PART_BYTES
