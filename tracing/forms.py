"""Choices that are made while tracing, since a gradient must follow them. The tuner may overrule them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache

from ..dsl.ir.values import Value
from ..graph.choices import Offer
from ..runtime.building import regions_of
from ..schedules import records
from .trace import Trace
from .watched import assume

# What the tuner is trying, in place of the records.
on_trial: ContextVar[Mapping[str, records.Variant] | None] = ContextVar("on_trial", default=None)


def pick_form(
    trace: Trace, name: str, values: Sequence[Value], default: int, others: Sequence[int]
) -> int:
    """As `Regions.pick`. The trace serves calls only until a record says otherwise."""
    machine, tried = trace.device.machine, on_trial.get()

    def chosen(offers: dict[str, Offer] | None = None) -> int:
        variants = records.winners(machine) if tried is None else tried
        return regions_of(variants, offers).pick(name, values, default, others)

    latest = lru_cache(maxsize=1)(lambda changes: chosen())
    assume(lambda: latest(records.changes()))
    return chosen(trace.offers)
