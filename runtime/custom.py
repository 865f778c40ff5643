"""Attaches a user's gradient rule to an operator's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..dsl.dtypes import BOOL
from ..dsl.errors import GradientError
from ..dsl.origin import here, inside_operator
from ..dsl.values import Custom, Input, Value, topological
from .tensor import Tensor, tensor, traced, value_of
from .trace import current_trace
from .trees import flatten, leaves_of, unflatten


def _with_tensors(structure: Any, leaves: Sequence[Any], values: Sequence[Value]) -> Any:
    """The tree, with handles on `values` in place of its tensors."""
    remaining = iter(values)
    return unflatten(
        structure, (traced(next(remaining)) if isinstance(x, Tensor) else x for x in leaves)
    )


def with_custom_gradient(
    f: Callable[..., Any], rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    trace = current_trace()
    assert trace is not None
    given: list[Any] = []
    results: list[Any] = []
    call_structure = flatten((args, kwargs), given)
    # Nodes of their own mark where the operator begins.
    arguments = [value_of(tensor(x)) for x in given if isinstance(x, Tensor)]
    count, start = len(arguments), Input(shape=(), dtype=BOOL).serial
    args, kwargs = _with_tensors(call_structure, given, arguments)
    result_structure = flatten(f(*args, **kwargs), results)
    origin = here()

    def pull_back(
        arguments: Sequence[Value], outputs: Sequence[Value], cotangents: Sequence[Value]
    ) -> list[Value | None]:
        trace.guards.watch_function(rule)
        arguments, steps, checks = arguments[:count], list(arguments[count:]), len(trace.checks)
        args, kwargs = _with_tensors(call_structure, given, arguments)
        dy, y = (_with_tensors(result_structure, results, v) for v in (cotangents, outputs))
        # Inside a scan, each step of the rule must draw its own random numbers.
        outer_steps, trace.steps = trace.steps, steps
        try:
            with inside_operator(origin.operator, backward=True):
                found = leaves_of(rule(dy, y, *args, **kwargs))
        finally:
            trace.steps = outer_steps
        if len(steps) > len(outer_steps) and len(trace.checks) > checks:
            raise GradientError(
                "inside a scan, a custom gradient cannot use a subscript or divisor that needs a "
                "run-time check; guard it with eg.where",
                trace.checks[-1].origin,
            )
        shapes = [getattr(g, "shape", g) for g in found]
        wanted = [argument.shape for argument in arguments]
        if len(found) != len(wanted) or any(
            s not in (None, w) for s, w in zip(shapes, wanted, strict=True)
        ):
            raise GradientError(
                f"the custom gradient of {origin.operator} returned shapes {shapes}, but its tensor "
                f"arguments have shapes {wanted}; return a gradient, or None, for each",
                replace(origin, file=rule.__code__.co_filename, line=rule.__code__.co_firstlineno),
            )
        return [None if g is None else value_of(g) for g in (*found, *[None] * len(steps))]

    outputs = [value_of(x) for x in results if isinstance(x, Tensor)]

    def is_outside(value: Value) -> bool:
        return value.serial < start or isinstance(value, Input)

    hidden = [
        v for v in topological(outputs, stop=is_outside) if is_outside(v) and v not in arguments
    ]
    arguments += trace.steps
    inputs = (*arguments, *hidden, *outputs)
    custom = Custom(
        inputs=inputs, arguments=len(arguments), hidden=len(hidden), rule=pull_back, origin=origin
    )
    return _with_tensors(result_structure, results, custom.parts())
