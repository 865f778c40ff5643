"""`backward()` inside `jit`, where the graph itself is the tape."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from ...base.errors import GradientError, TraceError
from ...dsl.ir.values import Value
from ...graph import autodiff
from ...graph.unreached import reached_from
from ..backing import Backing, View
from ..calls.taping import outside_history
from ..differentiate import (
    after_hooks,
    gradients_of,
    hooks_of,
    seeded,
    unreached_among,
    watched_leaf,
)
from ..grad_mode import differentiating
from ..routes import before_overlooked_writes, detached_value
from ..tape import Leaf, Vertex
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
    reached, arguments = _tracked_behind(trace, [differentiating(value_of)(x)])
    for backing, value in trace.initial.items() if trace.listener else ():
        if backing.memory and value in reached and trace.listener:
            trace.listener.read_field(backing, "has_vertex")
    return bool(arguments) or not reached.isdisjoint(trace.tracked)


def live_value(x: Tensor) -> Value:
    """Return its value as gradients see it, whatever the mode."""
    with differentiating:
        return before_overlooked_writes(value_of(x))


def vertex_in(trace: Trace, x: Tensor) -> Vertex | None:
    return watched_leaf(x.view_ or x.backing) or trace.retained.get(live_value(x))


def leaf_gradients(
    trace: Trace, ys: Sequence[Tensor], dys: Sequence[Any], chosen: Container[Vertex | None] | None
) -> dict[Vertex, Tensor]:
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
    if any(_has_own_use(view) and trace.views[view][1] in reached for view in trace.views):
        raise TraceError(
            "a view from outside jit has a hook, or retains its grad; do that inside too"
        )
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
    totals |= dict(zip(retained.values(), found, strict=True))
    return {
        vertex: after_hooks(vertex.hooks if type(vertex) is Leaf else (), total)
        for vertex, total in totals.items()
        if chosen is None or vertex in chosen
    }


def _has_own_use(view: View) -> bool:
    return bool(view.derived and (view.derived[1].hooks or view.derived[1].retains))


def gradients_for(
    trace: Trace, ys: Sequence[Tensor], dys: Sequence[Any], xs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Compute the gradient of each of `xs`, or None if the tensors do not depend on it."""
    found, targets = gradients_of(list(ys), xs, list(dys)), set(map(live_value, xs))
    if not all(x.is_traced for x in xs):  # a history from outside may lead to those too
        trace.open_ends |= reached_from(list(map(value_of, ys)), stop=targets) - targets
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
