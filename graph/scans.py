"""Builds scans, and derives a scan's gradient as another scan that runs the other way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..base.origin import Origin
from ..dsl.ir.algebra import apply, cast
from ..dsl.ir.operations import Op
from ..dsl.ir.values import Computed, Input, Scan, Value, filled, mapped, new_scope, topological

Differentiate = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]


def placeholder(like: Value, sliced: bool = False) -> Input:
    """What one step sees of a carry, or, sliced, of a sequence."""
    return Input(shape=like.shape[sliced:], dtype=like.dtype, origin=like.origin, name=like.name)


def make_scan(
    carries: Mapping[Input, Value],
    sequences: Mapping[Input, Value],
    results: Sequence[Value],
    length: int,
    reverse: bool,
    origin: Origin,
) -> list[Value]:
    """Build a scan, and return its last carries and then its stacked outputs.

    Each mapping goes from a placeholder to the value that it stands for. The placeholders and the
    step must have been made in a scope of their own. What the results use that depends on no
    placeholder is computed once, outside the loop.
    """
    varying: dict[Value, Value] = {param: param for param in (*carries, *sequences)}
    shared: dict[Value, Input] = {}
    step = next(iter(varying)).scope

    def inside(value: Value) -> Value:
        if value in varying:
            return varying[value]
        return shared.setdefault(value, placeholder(value))

    for value in topological(results, stop=lambda v: not v.is_inside(step)):
        if value not in varying and (
            any(operand in varying for operand in value.operands) or _is_constant(value)
        ):
            varying[value] = value.with_operands(inside)
    own_results = tuple(map(inside, results))
    return Scan(
        origin=origin,
        inputs=(*carries.values(), *sequences.values(), *shared),
        params=(*carries, *sequences, *shared.values()),
        results=own_results,
        carries=len(carries),
        sequences=len(sequences),
        length=length,
        reverse=reverse,
    ).parts()


def _is_constant(value: Value) -> bool:
    return isinstance(value, Computed) and not value.operands


@new_scope()
def scan_gradients(
    scan: Scan,
    cotangents: Mapping[int, Value],
    active: Callable[[Value], bool],
    differentiate: Differentiate,
) -> list[Value | None]:
    """Derive a gradient, or None, for each of the scan's inputs.

    The forward scan also stacks the carry that enters each step. The backward scan recomputes each
    step from that carry and differentiates it, summing the gradients of shared values as it goes.
    """
    origin = replace(scan.origin, backward=True)
    count, whole_from = scan.carries, scan.carries + scan.sequences
    recording = replace(scan, results=(*scan.results, *scan.params[:count]))
    entering = recording.parts()[len(scan.results) :]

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
    results = _replayed(scan, step_inputs)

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
    by_input = dict(zip(floats, step_gradients, strict=True))

    summed = [k for k in floats if k >= whole_from]
    per_step = [k for k in floats if count <= k < whole_from]
    sums = {placeholder(start): start for start in (zeros(scan.params[k]) for k in summed)}
    for k, so_far in zip(summed, sums, strict=True):
        term = cast(by_input[k].element, so_far.dtype)
        by_input[k] = mapped(by_input[k], apply(Op.ADD, so_far.element, term))
    order = carried + summed + per_step
    parts = make_scan(
        carries | sums,
        sliced | incoming,
        [by_input[k] for k in order],
        scan.length,
        not scan.reverse,
        origin,
    )
    found = dict(zip(order, parts, strict=True))
    return [found.get(k) for k in range(len(scan.inputs))]


def _replayed(scan: Scan, inputs: Sequence[Value]) -> list[Value]:
    """The results of one step on other inputs, as new nodes."""
    new: dict[Value, Value] = dict(zip(scan.params, inputs, strict=True))
    for value in topological(scan.results):
        if value not in new:
            new[value] = value.with_operands(new.__getitem__).renewed()
    return [new[result] for result in scan.results]
