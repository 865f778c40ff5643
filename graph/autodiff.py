"""Reverse mode: one sweep from the outputs back to the values of interest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace

from ..base.errors import GradientError
from ..dsl.derive.derivative import Cotangent, gradient_operands, pull_back, total
from ..dsl.ir.values import Bundle, Computed, Custom, Part, Scan, Value, filled, recomputing
from .invariance import idle_maxima
from .network import graph_of, in_source_order
from .scans.gradient import scan_gradients


@recomputing()
def gradients(
    outputs: Sequence[Value],
    cotangents: Sequence[Value],
    targets: Sequence[Value],
    ends: Container[Value] = (),
    hooks: Mapping[Value, Callable[[Value], Value]] = {},
) -> list[Value]:
    """The gradient of `sum(output * cotangent)`, over all the outputs, for each target.

    Nothing passes on from the `ends`. A value's hook gets its gradient, and gives the one to go on with.
    """
    graph = graph_of(outputs, stop=ends.__contains__)
    active = set(targets)
    for value in graph:
        if value not in ends and not active.isdisjoint(smooth_operands(value)):
            active.add(value)
    if active.isdisjoint(hooks):  # a hook may change a gradient that would have cancelled
        active -= idle_maxima(graph, set(outputs), active, targets)

    shares: dict[Value, list[Cotangent]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        shares[output].append(Cotangent(cotangent))
    totals: dict[Value, Value] = {}
    parts: dict[Value, dict[int, Value]] = defaultdict(dict)
    # The reverse of the source's order frees activations as soon as they can be.
    for value in reversed(in_source_order(graph)):
        if value not in active:
            continue
        found: Iterator[tuple[Value, Cotangent]] = iter(())
        if value in shares:
            summed = total(value, shares.pop(value))
            if value in hooks:
                summed = Cotangent(hooks[value](summed.value))
            totals[value] = summed.value
            if value in ends:
                continue
            if isinstance(value, Part):
                parts[value.bundle][value.position] = summed.value
            elif isinstance(value, Computed):
                found = pull_back(value, summed, active.__contains__)
        elif isinstance(value, Bundle) and value in parts:
            own_parts = {p.position: p for p in graph.successors(value) if isinstance(p, Part)}
            found = _pull_back_bundle(value, own_parts, parts.pop(value), active.__contains__)
        for operand, share in found:
            shares[operand].append(share)
    return [totals.get(target) or zeros_like(target) for target in targets]


def zeros_like(value: Value) -> Value:
    return filled(value.shape, 0, value.dtype, origin=replace(value.origin, backward=True))


def smooth_operands(value: Value) -> Sequence[Value]:
    if isinstance(value, Computed):
        return gradient_operands(value)
    return value.operands if isinstance(value, Bundle) or value.dtype.is_floating_point else ()


def _pull_back_bundle(
    bundle: Bundle,
    parts: dict[int, Part],
    cotangents: dict[int, Value],
    active: Callable[[Value], bool],
) -> Iterator[tuple[Value, Cotangent]]:
    results: Sequence[Value | None]
    if isinstance(bundle, Scan):
        results = scan_gradients(bundle, cotangents, active, gradients)
    else:
        assert isinstance(bundle, Custom)
        arguments = bundle.inputs[: bundle.arguments]
        require_no_hidden_inputs(bundle, active)
        outputs = [parts.get(k, part) for k, part in enumerate(bundle.parts())]
        given = [cotangents.get(k) or zeros_like(output) for k, output in enumerate(outputs)]
        results = bundle.rule(arguments, outputs, given, list(map(active, arguments)))
    for operand, gradient in zip(bundle.inputs, results, strict=False):
        if gradient is not None and active(operand):
            yield operand, Cotangent(gradient)


def require_no_hidden_inputs(custom: Custom, active: Callable[[Value], bool]) -> None:
    """A custom gradient covers the arguments only. Anything else would silently get none."""
    if any(map(active, custom.inputs[custom.arguments :][: custom.hidden])):
        raise GradientError(
            f"operator {custom.origin.operator} has a custom gradient, but reads a tensor that is "
            "not one of its arguments and needs a gradient; pass it as an argument",
            custom.origin,
        )
