"""Goes through a plan for a machine that is not at hand, and has its back end estimate each launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..codegen.backends import backend_for
from ..codegen.cache import Request
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.values import Scan
from ..graph.planning.plan import Plan
from ..runtime.launch_list import requests_for
from ..schedules.choices import Choices
from ..schedules.estimates import Estimate
from ..schedules.machine import Machine
from ..schedules.records import Variant


@dataclass(frozen=True)
class Estimated:
    """Some kernels with the same code, which share their `launches`. A scan may repeat them all."""

    kernel: Kernel
    count: int
    launches: list[Estimate]
    repeats: int


def estimated(plan: Plan, machine: Machine, variants: Mapping[str, Variant]) -> Iterator[Estimated]:
    backend, known = backend_for(machine), dict[tuple[str, int], list[Estimate]]()
    for request, count, repeats in _batches(plan, iter(requests_for(plan, machine, variants)), 1):
        if (key := (request.key, count)) not in known:
            choices = Choices(dict(request.variant.decisions))
            schedule = backend.schedule(request.kernel, choices, dict(request.aliases))
            known[key] = backend.estimates(schedule, count)
        yield Estimated(request.kernel, count, known[key], repeats)


def _batches(
    plan: Plan, requests: Iterator[Request], repeats: int
) -> Iterator[tuple[Request, int, int]]:
    for batch in plan.batches:
        if isinstance(scan := plan.jobs[batch[0]].task, Scan):
            yield from _batches(plan.bodies[scan], requests, repeats * scan.length)
            continue
        for _, group in itertools.groupby(itertools.islice(requests, len(batch)), lambda r: r.key):
            first, *others = group
            yield first, 1 + len(others), repeats
