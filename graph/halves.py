"""Cuts a graph with its gradients in two, for a caller that has the cotangents only later.

The passes run on the whole, so what is kept, computed again or streamed is as in a compiled step.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ..dsl.ir import algebra
from ..dsl.ir.expr import Expr, walk
from ..dsl.ir.operations import Op
from ..dsl.ir.values import (
    Bundle,
    Computed,
    Input,
    Part,
    Scatter,
    Sizes,
    Stage,
    Value,
    filled,
    topological,
)
from .computation import Computation


@dataclass(frozen=True)
class Halves:
    """The forward half gives the results, and then what it keeps for the backward half.

    That one takes the forward's inputs, the cotangents, and then what was kept.
    """

    forward: Computation
    backward: Computation
    cotangents: Sequence[Value]
    kept: Sequence[Value]

    def given_only(self, given: Sequence[bool]) -> Computation:
        """The backward half, with nothing that comes of the other cotangents. It may ignore some inputs."""
        missing = [x for x, is_given in zip(self.cotangents, given, strict=True) if not is_given]
        if not missing:
            return self.backward
        return self.backward.with_roots(_without(self.backward.roots, missing, self.cotangents))


def halves_of(whole: Computation, results: int, cotangents: int) -> Halves:
    """`whole` has so many `results` before its gradients, and its last inputs are the `cotangents`."""
    inputs, seeds = whole.inputs[:-cotangents], whole.inputs[-cotangents:]
    order = topological(whole.roots)
    late = _after(order, seeds)
    first, later = ([c for c in whole.checks if (c.flag in late) is side] for side in (False, True))
    forward = replace(whole, inputs=inputs, outputs=whole.outputs[:results], checks=first)
    backward = replace(whole, outputs=whole.outputs[results:], updates={}, checks=later)
    early = _with_companions(forward.roots, order, late)
    assert early.isdisjoint(late)
    # State will have changed by then, and a result is the caller's to change, so those are copied.
    kept: dict[Value, Value] = {}
    new: dict[Value, Value] = {}

    def is_kept(value: Value) -> bool:
        if isinstance(value, Input):
            return value in whole.updates
        return value in early and not _is_tile(value) and not _is_filled(value)

    for value in topological(backward.roots, stop=is_kept):
        if is_kept(value):
            new[value] = kept[value] = Input(
                shape=value.shape, dtype=value.dtype, origin=value.origin, name=value.name
            )
        else:
            new[value] = value.with_operands(new.__getitem__)
    backward = backward.with_roots([new[root] for root in backward.roots])
    return Halves(
        replace(forward, outputs=[*forward.outputs, *kept]),
        replace(backward, inputs=[*inputs, *seeds, *kept.values()]),
        seeds,
        list(kept),
    )


def inputs_used(computation: Computation) -> list[int]:
    used = set(topological(computation.roots))
    return [k for k, x in enumerate(computation.inputs) if x in used or isinstance(x, Sizes)]


def _after(order: Sequence[Value], sources: Collection[Value]) -> set[Value]:
    """The sources, and all that is computed from one."""
    found = set(sources)
    for value in order:
        if not found.isdisjoint(value.operands):
            found.add(value)
    return found


def _with_companions(
    roots: Sequence[Value], order: Sequence[Value], late: Collection[Value]
) -> set[Value]:
    """What the roots need, and the other results of its scans and sweeps, which come for next to nothing."""
    early = set(topological(roots))
    sweeps = {value.sweep.name for value in early if isinstance(value, Stage) and value.sweep}

    def is_companion(value: Value) -> bool:
        if isinstance(value, Stage) and value.sweep and value not in late:
            return value.sweep.name in sweeps and not _is_tile(value)
        return isinstance(value, Part) and value.bundle in early

    early = set(topological(chain(roots, filter(is_companion, order))))
    return early | {value for value in order if isinstance(value, Part) and value.bundle in early}


def _is_tile(value: Value) -> bool:
    """Of a sweep, which never stores it. The backward half gets a sweep of its own."""
    sweep = value.sweep if isinstance(value, Stage) else None
    return sweep is not None and max(sweep.slots) < len(value.shape)


def _is_filled(value: Value) -> bool:
    return isinstance(value, Stage) and not value.reducer and value.body.op is Op.CONST


def _without(
    roots: Sequence[Value], missing: Collection[Value], cotangents: Collection[Value]
) -> list[Value]:
    """Drop the terms that come of the missing cotangents alone. A zero would not do: 0 * inf is NaN."""
    order = topological(roots)
    touched, live = _after(order, missing), _after(order, set(cotangents) - set(missing))
    gone: set[Value] = set()
    new: dict[Value, Value] = {}

    def zeros(value: Value) -> Value:
        details = {name: getattr(value, name) for name in ("origin", "order", "may_recompute")}
        return filled(value.shape, 0, value.dtype, **details)

    def pruned(value: Computed) -> Value:
        has_gone: set[Expr] = set()
        has_live: set[Expr] = set()
        for node in walk(*value.expressions):
            sources = {node.value} if node.op is Op.READ else set()
            if not (gone.isdisjoint(sources) and has_gone.isdisjoint(node.args)):
                has_gone.add(node)
            if not (live.isdisjoint(sources) and has_live.isdisjoint(node.args)):
                has_live.add(node)

        def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            if node in has_gone and node not in has_live and node.dtype.is_floating_point:
                return algebra.const(0, node.dtype)
            return algebra.read(new[node.value], args) if node.op is Op.READ else None

        own = value.rewritten(rule)
        if isinstance(own, Scatter):
            return (
                new[own.base] if algebra.is_const(own.body, 0) else replace(own, base=new[own.base])
            )
        return own

    for value in order:
        if value in touched and value not in live:
            gone.add(value)
            new[value] = value if isinstance(value, Bundle) else zeros(value)
        elif value in touched and isinstance(value, Computed):
            new[value] = pruned(value)
        else:
            new[value] = value.with_operands(new.__getitem__)
    return [new[root] for root in roots]
