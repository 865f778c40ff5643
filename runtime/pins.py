"""Applies the schedules that users have pinned to their functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from ..base.errors import ArgumentError
from ..codegen.backends import backend_for
from ..codegen.cache import Request
from ..dsl.ir.kernel import Kernel
from ..graph.computation import Computation
from ..schedules.choices import Choices, Options
from ..schedules.pinning import Schedule, kernels_for, require_offered
from ..schedules.records import Variant


def _options(request: Request, variant: Variant) -> Options:
    if variant.trace:
        return {}
    choices = Choices(dict(variant.decisions))
    backend_for(request.machine).schedule(request.kernel, choices, dict(request.aliases))
    return choices.options


def schedule_of(request: Request) -> Schedule:
    kernel = request.kernel
    own = replace(request, kernel=kernel.detached(), shifted=None)
    options = lru_cache(partial(_options, own))
    return Schedule(kernel.name, kernel.key, kernel.form, kernel.origin, request.variant, options)


def pinned_in(computation: Computation) -> list[tuple[Schedule, str]]:
    """Each with the operator under whose name its function was traced."""
    return [(schedule, name) for pins, name in computation.pins for schedule in pins.schedules]


def with_pins(requests: Sequence[Request], computation: Computation) -> list[Request]:
    """A pin counts for more than a tuning record, and one that does not apply raises."""
    kernels = [request.kernel for request in requests]
    pinned: dict[Kernel, Schedule] = {}
    for schedule, operator in pinned_in(computation):
        pinned |= dict.fromkeys(kernels_for(schedule, operator, kernels), schedule)
    found = list(requests)
    for k, request in enumerate(requests):
        if (own := pinned.get(request.kernel)) is not None:
            if own.variant.trace and own.key != request.kernel.key:
                raise ArgumentError(
                    f"TVM's schedule for {own.name} is pinned, and fits no other sizes"
                )
            decisions = dict(own.variant.decisions)
            require_offered(request.kernel.name, decisions, _options(request, own.variant))
            found[k] = replace(request, variant=own.variant, is_pinned=True)
    return found
