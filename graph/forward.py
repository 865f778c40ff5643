"""Forward mode: one sweep from the values that move to the outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..base.errors import GradientError
from ..dsl.derive.tangent import Tangent, push_forward
from ..dsl.ir.values import (
    Computed,
    Custom,
    Input,
    Part,
    Scan,
    Scope,
    Value,
    mapped,
    new_scope,
    topological,
)
from .autodiff import gradients, require_no_hidden_inputs, smooth_operands, zeros_like
from .dependence import dependents, dependents_in_step
from .invariance import idle_maxima
from .linearity import is_linear
from .network import Graph, graph_of, replayed
from .scans.building import make_scan, placeholder


def tangents(outputs: Sequence[Value], given: Mapping[Value, Value]) -> list[Value | None]:
    """How each output moves when the keys of `given` move by its values; None if it does not."""
    graph = graph_of(outputs)
    active = dependents(outputs, given, smooth_operands)
    active -= idle_maxima(graph, set(outputs), active, given)
    found = {value: Tangent(tangent) for value, tangent in given.items()}
    of_bundles: dict[Value, Sequence[Value | None]] = {}
    for value in _on_the_way(graph, outputs, active):
        if value in given:
            continue
        if isinstance(value, Part):
            if value.bundle in of_bundles and (part := of_bundles[value.bundle][value.position]):
                found[value] = Tangent(part)
            continue
        if found.keys().isdisjoint(value.operands):
            continue
        made: Sequence[Value | None] = ()
        with new_scope() as scope:
            if isinstance(value, Scan):
                made = of_bundles[value] = _of_scan(value, found)
            elif isinstance(value, Custom):
                made = of_bundles[value] = _of_custom(value, graph, found)
            elif isinstance(value, Computed) and (tangent := push_forward(value, found)):
                found[value], made = tangent, [tangent.value]
        _run_beside(value, filter(None, made), scope)
    return [found[output].value if output in found else None for output in outputs]


def _run_beside(value: Value, roots: Iterable[Value], scope: Scope) -> None:
    """What was just made for a value's tangent runs when the value does, so no activation waits for it."""
    for new in topological(roots, stop=lambda v: not v.is_inside(scope)):
        if new.is_inside(scope):
            new.order = value.order


def _on_the_way(graph: Graph, outputs: Sequence[Value], active: set[Value]) -> list[Value]:
    """The values whose tangents are needed, operands first. Those inside a custom operator are not."""
    needed = active.intersection(outputs)
    for value in reversed(list(graph)):
        if value in needed:
            operands = smooth_operands(value)
            if isinstance(value, Custom):
                operands = operands[: value.arguments + value.hidden]
            needed.update(active.intersection(operands))
    return [value for value in graph if value in needed]


def _of_scan(scan: Scan, found: Mapping[Value, Tangent]) -> list[Value | None]:
    """Another scan, which has the first one's carries and sequences, and then their tangents."""
    count, whole_from = scan.carries, scan.carries + scan.sequences
    moving = dependents_in_step(scan, found, smooth_operands)
    carries: dict[Input, Value] = {}
    sequences: dict[Input, Value] = {}

    def in_step(position: int, whole: Value) -> Value:
        if position >= whole_from:  # a node of its own, in case one tensor is passed in twice
            return mapped(whole, whole.element)
        param = placeholder(whole, sliced=position >= count)
        (carries if position < count else sequences)[param] = whole
        return param

    with new_scope():
        inputs = [in_step(k, x) for k, x in enumerate(scan.inputs)]
        given = {
            inputs[k]: in_step(k, found[x].value if x in found else zeros_like(x))
            for k, x in enumerate(scan.inputs)
            if scan.params[k] in moving
        }
        again = replayed(scan.results, dict(zip(scan.params, inputs, strict=True)))
        results = [again[result] for result in scan.results]
        pushed = tangents(results, given)
        wanted = [k for k, x in enumerate(pushed) if (scan.params[k] in moving if k < count else x)]
        own = [pushed[k] or zeros_like(results[k]) for k in wanted]
    only_if = scan.only_if and again[scan.only_if]
    parts = make_scan(
        carries,
        sequences,
        results[:count] + own,
        scan.length,
        scan.reverse,
        scan.origin,
        only_if=only_if,
    )
    by_position = dict(zip(wanted, parts[count:], strict=True))
    return [by_position.get(k) for k in range(len(results))]


def _of_custom(custom: Custom, graph: Graph, found: Mapping[Value, Tangent]) -> list[Value | None]:
    """The rule maps cotangents back, so its own gradient maps tangents forward."""
    require_no_hidden_inputs(custom, found.__contains__)
    arguments = custom.inputs[: custom.arguments]
    used = {part.position: part for part in graph.successors(custom) if isinstance(part, Part)}
    outputs = [used.get(k, part) for k, part in enumerate(custom.parts())]
    cotangents: list[Value] = [mapped(y, zeros_like(y).element) for y in outputs]
    pulled = custom.rule(arguments, outputs, cotangents, [x in found for x in arguments])
    pairs = [
        (dx, found[x].value) for x, dx in zip(arguments, pulled, strict=False) if dx and x in found
    ]
    smooth = [dy for dy in cotangents if dy.dtype.is_floating_point]
    if not is_linear([dx for dx, _ in pairs], smooth):
        raise GradientError(
            f"the custom gradient of {custom.origin.operator} is not linear in its cotangent, so "
            "no forward derivative agrees with it; use grad, vjp or jacrev",
            custom.origin,
        )
    pushed = gradients([dx for dx, _ in pairs], [tangent for _, tangent in pairs], smooth)
    by_cotangent = dict(zip(smooth, pushed, strict=True))
    return [by_cotangent.get(dy) for dy in cotangents]
