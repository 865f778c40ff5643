"""Attaches a user's gradient rule to an operator's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..base.errors import GradientError
from ..base.origin import here, inside_operator
from ..dsl.ir.values import Custom, Input, Value, new_scope, topological
from .tensor import Tensor, tensor, tensor_of, value_of
from .trace import current_trace
from .trees import converted, flatten, leaves_of, unflatten

# (cotangents, results, arguments, which of those need a gradient) -> a gradient, or None, for each
PullBack = Callable[
    [list[Tensor], list[Tensor], list[Tensor], Sequence[bool]], Sequence[Tensor | None]
]


def with_pull_back(
    ys: Sequence[Tensor], xs: Sequence[Tensor], pull_back: PullBack, hidden: Sequence[Value] = ()
) -> list[Tensor]:
    """`ys`, with a gradient that goes to `xs` alone. To ask for one of `hidden` through it is an error."""
    trace, origin, count = current_trace(), here(), len(xs)
    assert trace is not None
    trace.has_rules = True

    def rule(
        arguments: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Value],
        wanted: Sequence[bool],
    ) -> list[Value | None]:
        steps, checks = list(arguments[count:]), len(trace.checks)
        dys, ys, xs = (
            [tensor_of(v) for v in vs] for vs in (cotangents, outputs, arguments[:count])
        )
        # Inside a scan, each step of the rule must draw its own random numbers.
        outer_steps, trace.steps = trace.steps, steps
        try:
            with inside_operator(origin.operator, backward=True):
                found = pull_back(dys, ys, xs, wanted[:count])
        finally:
            trace.steps = outer_steps
        if len(steps) > len(outer_steps) and len(trace.checks) > checks:
            raise GradientError(
                "inside a scan, a custom gradient cannot use a subscript or divisor that needs a "
                "run-time check; guard it with eg.where",
                trace.checks[-1].origin,
            )
        pairs = zip(found, arguments, strict=False)
        return [None if dx is None else value_of(dx.to(x.dtype)) for dx, x in pairs]

    arguments = [*map(value_of, xs), *trace.steps]
    inputs = (*arguments, *hidden, *map(value_of, ys))
    custom = Custom(
        inputs=inputs, arguments=len(arguments), hidden=len(hidden), rule=rule, origin=origin
    )
    return [tensor_of(part) for part in custom.parts()]


def _with_tensors(structure: Any, leaves: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    """The tree, with `tensors` in place of its own."""
    remaining = iter(tensors)
    return unflatten(structure, (next(remaining) if isinstance(x, Tensor) else x for x in leaves))


def with_custom_gradient(
    f: Callable[..., Any], rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    given: list[Any] = []
    results: list[Any] = []
    call_structure = flatten((args, kwargs), given)
    # Nodes of their own mark where the operator begins.
    tensors = [x for x in given if isinstance(x, Tensor)]
    arguments = [value_of(tensor(x)) for x in tensors]
    with new_scope() as operator:
        handles = list(map(tensor_of, arguments))
        unused = iter(handles)
        with converted(
            lambda x: next(unused) if isinstance(x, Tensor) else x, (args, kwargs)
        ) as call:
            result_structure = flatten(f(*call[0], **call[1]), results)
        for x, handle, first in zip(tensors, handles, arguments, strict=True):
            if value_of(handle) is not first:
                x.assign(handle)
        ys = [x for x in results if isinstance(x, Tensor)]
        outputs = list(map(value_of, ys))
    origin = here()

    def pull_back(
        dys: list[Tensor], ys: list[Tensor], xs: list[Tensor], _: Sequence[bool]
    ) -> list[Tensor | None]:
        args, kwargs = _with_tensors(call_structure, given, xs)
        dy, y = (_with_tensors(result_structure, results, tensors) for tensors in (dys, ys))
        found = leaves_of(rule(dy, y, *args, **kwargs))
        shapes = [getattr(g, "shape", g) for g in found]
        wanted = [x.shape for x in xs]
        if len(found) != len(wanted) or any(
            s not in (None, w) for s, w in zip(shapes, wanted, strict=True)
        ):
            raise GradientError(
                f"the custom gradient of {origin.operator} returned shapes {shapes}, but its tensor "
                f"arguments have shapes {wanted}; return a gradient, or None, for each",
                replace(origin, file=rule.__code__.co_filename, line=rule.__code__.co_firstlineno),
            )
        return found

    def is_outside(value: Value) -> bool:
        return not value.is_inside(operator) or isinstance(value, Input)

    reached = topological(outputs, stop=is_outside)
    hidden = [v for v in reached if is_outside(v) and v not in arguments]
    ys = with_pull_back(ys, list(map(tensor_of, arguments)), pull_back, hidden)
    return _with_tensors(result_structure, results, ys)
