"""Small passes that take out of a traced graph what it repeats, or no longer needs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...dsl.ir import algebra
from ...dsl.ir.algebra import apply
from ...dsl.ir.conditions import as_masked, pruned, simplified
from ...dsl.ir.expr import TRUE, Expr, point_count, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.segments import summed_accurately
from ...dsl.ir.values import (
    Computed,
    Custom,
    Part,
    Scan,
    Scatter,
    Stage,
    Value,
    identity_of,
    mapped,
    stage_over,
)
from ..network import rebuilt


def drop_gradient_forms(roots: Sequence[Value]) -> list[Value]:
    """Drop what only mattered to differentiation. The results cannot be differentiated."""
    return rebuilt(roots, lambda _, value: _without_gradient_forms(value))


def _without_gradient_forms(value: Value) -> Value:
    if isinstance(value, Part) and isinstance(value.bundle, Custom):
        return value.bundle.results[value.position]
    if isinstance(value, Computed) and any(e.op is Op.DETACH for e in walk(*value.expressions)):
        value = value.rewritten(lambda node, args: args[0] if node.op is Op.DETACH else None)
    if isinstance(value, Stage) and value.reducer is Reducer.LOGSUMEXP:
        return _shifted_logsumexp(value)
    if isinstance(value, Scatter) and value.reducer is Reducer.LOGSUMEXP:
        return _scattered_logsumexp(value)
    return value


def _shifted_logsumexp(stage: Stage) -> Value:
    def derived(body: Expr) -> Stage:
        return replace(mapped(stage, body), order=stage.order)

    peak = replace(stage, reducer=Reducer.MAX, name="")
    shift = derived(_shift(peak))
    weight = apply(Op.EXP, apply(Op.SUB, stage.body, shift.element))
    total = replace(stage, reducer=Reducer.SUM, body=weight, name="")
    return replace(
        derived(apply(Op.ADD, apply(Op.LOG, total.element), shift.element)), name=stage.name
    )


def _scattered_logsumexp(scatter: Scatter) -> Value:
    def derived(body: Expr) -> Stage:
        return replace(mapped(scatter, body), order=scatter.order, index_names=())

    peak = replace(scatter, reducer=Reducer.MAX, name="")
    shift = derived(_shift(peak))
    weight = apply(Op.EXP, apply(Op.SUB, scatter.body, algebra.read(shift, scatter.indices)))
    zeros = derived(algebra.const(0, scatter.dtype))
    total = summed_accurately(replace(peak, reducer=Reducer.SUM, body=weight, base=zeros))
    return replace(
        derived(apply(Op.ADD, apply(Op.LOG, total.element), shift.element)), name=scatter.name
    )


def _shift(peak: Value) -> Expr:
    """What to take from each term before `exp`. An infinite peak would turn into inf - inf."""
    return algebra.masked(apply(Op.LT, apply(Op.ABS, peak.element), math.inf), peak.element)


def share_scans(roots: Sequence[Value]) -> list[Value]:
    """A gradient runs its scan again with more outputs. Let that run serve the original too."""
    widest: dict[Hashable, Scan] = {}

    def note(_: Value, value: Value) -> Value:
        if isinstance(value, Scan):
            widest[value.identity] = max(
                value, widest.get(value.identity, value), key=lambda s: len(s.results)
            )
        return value

    shared: dict[Hashable, Value] = {}

    def share(_: Value, value: Value) -> Value:
        if not isinstance(value, Scan):
            return value
        results = widest[value.identity].results
        if results[: len(value.results)] != value.results:
            return value
        return shared.setdefault((value.identity, value.inputs), replace(value, results=results))

    return rebuilt(rebuilt(roots, note), share)


def merge_equal_values(roots: Sequence[Value]) -> list[Value]:
    """Compute equal values once."""
    first: dict[Hashable, Value] = {}
    return rebuilt(roots, lambda _, value: first.setdefault(value.content, value))


def reduce_once(roots: Sequence[Value]) -> list[Value]:
    """A reduction that ignores an axis, as a product with zeros does, is done once and repeated."""
    return rebuilt(roots, lambda _, value: _reduced_once(value))


def _reduced_once(value: Value) -> Value:
    if not (isinstance(value, Stage) and value.reducer and value.work) or value.sweep:
        return value
    used = [axis for axis in value.axes if axis in value.body.free | value.where.free]
    if point_count(used) == value.size:
        return value
    details = {name: getattr(value, name) for name in ("origin", "order", "scope", "may_recompute")}
    names = dict(zip(value.variables, value.index_names, strict=False))
    once = stage_over(
        used, value.body, value.reducer, value.reduce_axes, value.where, names, **details
    )
    return replace(
        value, body=algebra.read(once, used), reducer=Reducer.NONE, extents=(), where=TRUE
    )


def settle_choices(roots: Sequence[Value]) -> list[Value]:
    """Make the choices that a stage's domain and `where` decide, and turn masks into `where`."""
    return rebuilt(roots, lambda _, value: _settled(value))


def _settled(value: Value) -> Value:
    if not isinstance(value, Stage):
        return value
    body, where = value.body, value.where
    choice = as_masked(body) if value.reducer else None
    if choice and choice[2] is identity_of(value.reducer, value.dtype):
        body, where = choice[1], algebra.both(where, choice[0])
    where = pruned(where, value.domain) if value.reducer else where
    body = simplified(body, algebra.both(where, value.domain))
    return (
        value
        if (body, where) == (value.body, value.where)
        else replace(value, body=body, where=where)
    )
