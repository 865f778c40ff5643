"""`backward()` inside `jit`, where the graph itself is the tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...base.errors import GradientError, TraceError
from ...dsl.ir.values import Value
from ...graph import autodiff
from ...graph.unreached import reached_from
from ..backing import Backing, View
from ..calls.taping import outside_history
from ..differentiate import after_hooks, gradients, hooks_of, seeded, unreached_among, watched_leaf
from ..grad_mode import enable_grad
from ..routes import detached_value
from ..tape import Vertex
from ..tensor import Tensor, tensor_of, value_of
from ..trace import Trace
from .sweep import gradient_sum


class _NeedsArgument(Exception):
    """The trace starts again, with the argument itself in place of its stand-in."""


def require_itself(trace: Trace, backings: Sequence[Backing]) -> None:
    """A stand-in has none of the leaves and the history of its argument."""
    if wanted := trace.tracked_arguments.intersection(backings):
        trace.wanted_as_is |= wanted
        raise _NeedsArgument


def _tracked_behind(trace: Trace, outputs: Sequence[Value]) -> tuple[set[Value], list[Backing]]:
    """Find all that the outputs reach, and the arguments among that which require a gradient."""
    reached = reached_from(outputs, stop=trace.tracked)
    inputs = [x for x, value in trace.initial.items() if value in reached]
    views = [view for view, (_, value) in trace.views.items() if view.is_root and value in reached]
    holders: list[Backing | View] = [*inputs, *views]
    for holder in holders:
        watched_leaf(holder)
    return reached, [x for x in inputs if x in trace.tracked_arguments]


def requires_grad(trace: Trace, x: Tensor) -> bool:
    reached, arguments = _tracked_behind(trace, [live_value(x)])
    return bool(arguments) or not reached.isdisjoint(trace.tracked)


def live_value(x: Tensor) -> Value:
    """Return its value as it is seen outside `no_grad`."""
    with enable_grad():
        return value_of(x)


def leaf_gradients(trace: Trace, ys: Sequence[Tensor], dys: Sequence[Any]) -> dict[Vertex, Tensor]:
    """Compute the gradient of each leaf that the tensors depend on, and of whatever retains one."""
    if trace.steps or trace.instance:
        raise TraceError("backward() cannot be called inside a scan or vmap; use eg.grad there")
    outputs, cotangents = seeded(list(ys), list(dys))
    reached, arguments = _tracked_behind(trace, outputs)
    require_itself(trace, arguments)
    holders = {value: holder for value, holder in trace.tracked.items() if value in reached}
    if not all(map(watched_leaf, holders.values())):
        raise outside_history()
    if not holders:
        raise nothing_requires_grad()
    trace.ends |= reached.difference(holders)
    trace.differentiated.update(
        x for x, value in trace.initial.items() if value in reached and x.leaf
    )
    retained = {value: v for value, v in trace.retained.items() if v.retains and value in reached}
    targets = [*holders, *retained]
    found = map(
        tensor_of, autodiff.gradients(outputs, cotangents, targets, holders, hooks_of(trace))
    )
    totals: dict[Any, Tensor] = {}
    for holder, share in zip(holders.values(), found, strict=False):
        leaf = holder.leaf
        totals[leaf] = gradient_sum(totals[leaf], share) if leaf in totals else share
    totals = {leaf: after_hooks(leaf.hooks, total) for leaf, total in totals.items()}
    return totals | dict(zip(retained.values(), found, strict=True))


def gradients_for(
    trace: Trace, ys: Sequence[Tensor], dys: Sequence[Any], xs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Compute the gradient of each of `xs`, or None if the tensors do not depend on it."""
    found = gradients(list(ys), xs, list(dys))
    unused = set(unreached_among(found))
    return [None if k in unused else gradient for k, gradient in enumerate(found)]


def constant(x: Tensor) -> Tensor:
    """Make a tensor of its own with these elements, through which no gradient passes."""
    return tensor_of(detached_value(value_of(x)))


def nothing_requires_grad() -> GradientError:
    return GradientError(
        "this tensor does not depend on any that requires a gradient; look for a no_grad() or a "
        "detach(), or call .requires_grad_() on what is to be trained"
    )
