"""`checkpoint`: a function whose intermediates are computed again for the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from ..base.errors import ArgumentError
from ..base.origin import here
from ..dsl.ir.values import Custom, Input, Stage, Value, new_scope, topological
from ..graph import autodiff
from ..graph.passes.ragged.exact import with_exact_sizes
from .differentiate import is_smooth
from .function import jit
from .tensor import tensor_of, value_of
from .trace import current_trace
from .trees import flatten, unflatten

Params = ParamSpec("Params")
Result = TypeVar("Result")


def checkpoint(f: Callable[Params, Result]) -> Callable[Params, Result]:
    """Make a function like `f` that keeps only what it reads, and runs again for the backward pass.

    The second run has the same random draws, and none of the first one's writes. Outside `jit`, `f` is
    compiled, as if it were under `jit` itself.

    >>> block = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4))
    >>> eg.checkpoint(block)(eg.ones(2, 4)).sum().backward()
    >>> block[0].weight.grad.shape
    (64, 4)
    """
    if not callable(f):
        raise ArgumentError(f"checkpoint takes a function, not a {type(f).__name__}")

    @functools.wraps(f, updated=())
    def checkpointed(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        result: Result = _recomputed(f, *args, **kwargs)
        return result

    return checkpointed


@jit
def _recomputed(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trace = current_trace()
    leaves: list[Any] = []
    assert trace is not None
    with new_scope() as scope:
        structure = flatten(f(*args, **kwargs), leaves)

    def is_outside(value: Value) -> bool:
        # What has a hook or a `grad` of its own must stay one value.
        is_watched = value in trace.tracked or value in trace.retained
        return not value.is_inside(scope) or isinstance(value, Input) or is_watched

    own = {k: value_of(x) for k, x in enumerate(leaves) if is_smooth(x) and x.is_traced}
    own = {k: value for k, value in own.items() if not is_outside(value)}
    arguments = list(filter(is_outside, topological(own.values(), stop=is_outside)))
    symbols = trace.symbols

    def rule(
        given: Sequence[Value], _: object, cotangents: Sequence[Value], wanted: Sequence[bool]
    ) -> list[Value | None]:
        starts, ends = arguments, list(own.values())
        if symbols and (now := current_trace()) and not now.symbols:  # it is for one call's sizes
            exact = with_exact_sizes(ends, now.numbers[now.first_size :]).__getitem__  # type: ignore[arg-type]
            starts, ends = list(map(exact, starts)), list(map(exact, ends))
        new = dict(zip(starts, given, strict=True))
        for value in topological(ends, stop=new.__contains__):
            if value not in new:
                new[value] = _again(value.with_operands(new.__getitem__))
        targets = [x for x, is_wanted in zip(given, wanted, strict=True) if is_wanted]
        outputs = [new[value] for value in ends]
        found = iter(autodiff.gradients(outputs, cotangents, targets, ends=set(given)))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    inputs = (*arguments, *own.values())
    custom = Custom(inputs=inputs, arguments=len(arguments), hidden=0, rule=rule, origin=here())
    for k, part in zip(own, custom.parts(), strict=True):
        leaves[k] = tensor_of(part)
    return unflatten(structure, leaves)


def _again(value: Value) -> Value:
    return (
        replace(value.renewed(), is_recomputation=True)
        if isinstance(value, Stage)
        else value.renewed()
    )
