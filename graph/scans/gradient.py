"""Derives a scan's gradient as another scan, which runs the other way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...dsl.ir.algebra import apply, cast, cost, masked
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import (
    Input,
    Scan,
    Stage,
    Value,
    filled,
    mapped,
    new_scope,
    topological,
)
from ..network import replayed
from .building import make_scan, placeholder
from .rounding import unrounded

Differentiate = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]

# A sum is kept for the backward scan if it has so many terms, and is at most so many times the carries.
_LEAST_KEPT_TERMS, _MOST_KEPT_SIZE = 128, 4
_LEAST_KEPT_COST = 12  # instructions for each element, such as those of `exp`


@new_scope()
def scan_gradients(
    scan: Scan,
    cotangents: Mapping[int, Value],
    active: Callable[[Value], bool],
    differentiate: Differentiate,
) -> list[Value | None]:
    """Derive a gradient, or None, for each of the scan's inputs.

    The forward scan also stacks the carry that enters each step. The backward scan recomputes each
    step from that carry, less its costly sums, and differentiates it,
    summing the gradients of shared values as it goes.
    """
    origin = replace(scan.origin, backward=True)
    count, whole_from = scan.carries, scan.carries + scan.sequences
    costly = _costly_values(scan)
    recording = replace(scan, results=(*scan.results, *scan.params[:count], *costly))
    recorded = recording.parts()[len(scan.results) :]
    entering = recorded[:count]

    sliced = {
        placeholder(p): v
        for p, v in zip(scan.params, (*entering, *scan.inputs[count:whole_from]), strict=False)
    }
    step_inputs = [*sliced, *scan.inputs[whole_from:]]
    # Each input gets a node of its own, in case one tensor is passed in twice.
    floats = [
        k
        for k, v in enumerate(scan.inputs)
        if v.dtype.is_floating_point and (k < count or active(v))
    ]
    for k in floats:
        step_inputs[k] = mapped(step_inputs[k], step_inputs[k].element)
    again = replayed(scan.results, dict(zip(scan.params, step_inputs, strict=True)))
    results = [again[result] for result in scan.results]
    kept = {again[value]: placeholder(value) for value in costly}
    sliced |= zip(kept.values(), recorded[count:], strict=True)

    def zeros(like: Value) -> Value:
        return filled(like.shape, 0, like.dtype.working, origin=origin)

    carried = [k for k in floats if k < count]
    carries = {
        placeholder(scan.params[k]): cotangents.get(k)
        or filled(scan.params[k].shape, 0, scan.params[k].dtype)
        for k in carried
    }
    stacked = [k for k in cotangents if k >= count]
    incoming = {placeholder(cotangents[k], sliced=True): cotangents[k] for k in stacked}
    step_gradients = differentiate(
        [results[k] for k in carried + stacked],
        [*carries, *incoming],
        [step_inputs[k] for k in floats],
    )
    step_gradients = _substituted(step_gradients, kept)
    if carries and all(carry.dtype.working is carry.dtype for carry in carries):
        step_gradients = unrounded(step_gradients, next(iter(carries)).scope)
    by_input = dict(zip(floats, step_gradients, strict=True))

    summed = [k for k in floats if k >= whole_from]
    per_step = [k for k in floats if count <= k < whole_from]
    sums = {placeholder(start): start for start in (zeros(scan.params[k]) for k in summed)}
    for k, so_far in zip(summed, sums, strict=True):
        term = cast(by_input[k].element, so_far.dtype)
        by_input[k] = mapped(by_input[k], apply(Op.ADD, so_far.element, term))
    order = carried + summed + per_step
    only_if = dict[Value | None, Value](zip(scan.params, scan.inputs, strict=True)).get(
        scan.only_if
    )
    parts = make_scan(
        carries | sums,
        sliced | incoming,
        [by_input[k] for k in order],
        scan.length,
        not scan.reverse,
        origin,
        only_if=only_if,
    )
    if only_if:
        parts = [mapped(part, masked(only_if.element, part.element)) for part in parts]
    found = dict(zip(order, parts, strict=True))
    return [found.get(k) for k in range(len(scan.inputs))]


def _costly_values(scan: Scan) -> list[Value]:
    """Find what a step computes that is cheaper to store than to compute again, such as its products."""
    largest = _MOST_KEPT_SIZE * sum(carry.size for carry in scan.params[: scan.carries])

    def is_costly(stage: Stage) -> bool:
        if stage.reducer:
            return stage.reducer is Reducer.SUM and stage.work >= _LEAST_KEPT_TERMS * stage.size
        return (
            scan.is_chunk and stage.dtype.is_floating_point and cost(stage.body) >= _LEAST_KEPT_COST
        )

    values = topological(scan.results)
    return [v for v in values if isinstance(v, Stage) and 0 < v.size <= largest and is_costly(v)]


def _substituted(roots: Sequence[Value], replacements: Mapping[Value, Input]) -> list[Value]:
    """The roots, reading these placeholders in place of values of the same scope."""
    new: dict[Value, Value] = dict(replacements)
    scope = next((value.scope for value in replacements), None)
    for value in topological(
        roots, stop=lambda v: v in new or scope is None or not v.is_inside(scope)
    ):
        if value not in new and not new.keys().isdisjoint(value.operands):
            new[value] = value.with_operands(lambda v: new.get(v, v))
    return [new.get(root, root) for root in roots]
