"""Attaches a user's gradient rule to an operator's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..dsl.errors import GradientError
from ..dsl.origin import here, inside_operator
from ..dsl.values import Custom, Value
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
    given: list[Any] = []
    results: list[Any] = []
    call_structure = flatten((args, kwargs), given)
    # Nodes of their own mark where the operator begins.
    arguments = [value_of(tensor(x)) for x in given if isinstance(x, Tensor)]
    args, kwargs = _with_tensors(call_structure, given, arguments)
    result_structure = flatten(f(*args, **kwargs), results)
    origin = here()

    def pull_back(
        arguments: Sequence[Value], outputs: Sequence[Value], cotangents: Sequence[Value]
    ) -> list[Value | None]:
        trace = current_trace()
        assert trace is not None
        trace.guards.watch_function(rule)
        args, kwargs = _with_tensors(call_structure, given, arguments)
        dy, y = (
            _with_tensors(result_structure, results, values) for values in (cotangents, outputs)
        )
        with inside_operator(origin.operator, backward=True):
            found = leaves_of(rule(dy, y, *args, **kwargs))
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
        return [None if g is None else value_of(g) for g in found]

    outputs = [value_of(x) for x in results if isinstance(x, Tensor)]
    custom = Custom(
        inputs=(*arguments, *outputs), arguments=len(arguments), rule=pull_back, origin=origin
    )
    return _with_tensors(result_structure, results, custom.parts())
