"""Proves that a maximum's gradient cancels, as it does where it only keeps `exp` in range.

Add `t` to one element of the maximum. If each later value then changes by a known multiple of `t`,
or by a known power of `exp(t)`, and the results do not change at all, no gradient reaches it. That
saves finding the term that won, for which the terms would have to be kept.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..dsl.ir import algebra
from ..dsl.ir.expr import Expr, walk
from ..dsl.ir.operations import Op, Reducer
from ..dsl.ir.values import Stage, Value
from .network import Graph


class _Change(NamedTuple):
    """The value gains `rate * t`, or if it `scales`, the factor `exp(rate * t)`."""

    scales: bool
    rate: float
    position: tuple[Expr, ...]  # of the element that `t` was added to


class _Unknown(Exception):
    """A value changes in some other way."""


def idle_maxima(
    graph: Graph, outputs: Collection[Value], active: Collection[Value], targets: Collection[Value]
) -> set[Value]:
    """The maxima, and values made from one alone, that `outputs` do not depend on.

    Equal ones cancel only together, so none of them is idle if one is a target.
    """
    alike: dict[object, list[Value]] = {}
    peaks: set[Value] = set()
    for value in graph:
        if not isinstance(value, Stage) or value not in active:
            continue
        follows = not value.reducer and any(
            v in peaks and v.size == value.size for v in value.operands
        )
        # `max(dim)` reads the element at a position from data.
        is_picked = not value.reducer and value.body.op is Op.READ and len(value.reads) > 1
        is_peak = value.reducer in (Reducer.MAX, Reducer.MIN) or is_picked
        if is_peak or follows:
            alike.setdefault(value.content, []).append(value)
        if is_peak or (follows and len(value.operands) == 1):
            peaks.add(value)
    number = {value: k for k, value in enumerate(graph)} if alike else {}
    groups = (same for same in alike.values() if set(same).isdisjoint(targets))
    return {v for same in groups if _is_idle(same, graph, number, outputs) for v in same}


def _is_idle(
    same: Sequence[Value], graph: Graph, number: Mapping[Value, int], outputs: Collection[Value]
) -> bool:
    changes = {value: _Change(False, 1.0, value.axes) for value in same}
    waiting = {reader for value in same for reader in graph.successors(value)}
    while waiting:
        waiting.remove(value := min(waiting, key=number.__getitem__))
        try:
            change = _of_stage(value, changes)
        except _Unknown:
            return False
        if change:
            changes[value] = change
            waiting.update(graph.successors(value))
    return changes.keys().isdisjoint(outputs)


def _of_stage(value: Value, changes: Mapping[Value, _Change]) -> _Change | None:
    if not isinstance(value, Stage):
        raise _Unknown
    found: dict[Expr, _Change | None] = {}
    for node in walk(value.body, value.where):
        if node.op is Op.READ and (change := changes.get(node.value)):
            at = dict(zip(node.value.axes, node.args, strict=True))
            found[node] = change._replace(
                position=tuple(algebra.substitute_all(change.position, at))
            )
        else:
            found[node] = _of_node(node, [found[arg] for arg in node.args])
    if (change := found[value.body]) and value.reducer:
        kept = Reducer.SUM if change.scales else Reducer.LOGSUMEXP
        is_one_t = all(index.free.isdisjoint(value.reduce_axes) for index in change.position)
        if not is_one_t or value.reducer not in (kept, Reducer.MAX, Reducer.MIN):
            raise _Unknown
    return change


def _of_node(node: Expr, changes: Sequence[_Change | None]) -> _Change | None:
    known = [change for change in changes if change]
    if not known:
        return None
    first, op = known[0], node.op
    if any(change._replace(rate=first.rate) != first for change in known):
        raise _Unknown
    rates = [change.rate if change else 0.0 for change in changes]
    numbers = [arg.value for arg in node.args if arg.op is Op.CONST]
    rate = None
    if op is Op.CAST and node.dtype.is_floating_point:
        rate = first.rate
    elif op is Op.SELECT:
        rate = _common(zip(node.args[1:], rates[1:], strict=True), first.scales)
    elif op is (Op.LOG if first.scales else Op.EXP):
        return first._replace(scales=not first.scales)
    elif op in (Op.LT, Op.LE, Op.EQ):
        rate = None if _common(zip(node.args, rates, strict=True), first.scales) is None else 0.0
    elif first.scales:
        if op in (Op.MUL, Op.DIV):
            rate = rates[0] + rates[1] * (1 if op is Op.MUL else -1)
        elif op in (Op.ADD, Op.SUB, Op.NEG):
            rate = _common(zip(node.args, rates, strict=True), True)
    elif op in (Op.ADD, Op.SUB):
        rate = rates[0] + rates[1] * (1 if op is Op.ADD else -1)
    elif op is Op.NEG:
        rate = -first.rate
    elif op is Op.MUL and numbers:
        rate = first.rate * numbers[0]
    elif op is Op.DIV and changes[0] and numbers and numbers[0]:
        rate = first.rate / numbers[0]
    if rate is None or not math.isfinite(rate):
        raise _Unknown
    return first._replace(rate=rate) if rate else None


def _common(parts: Iterable[tuple[Expr, float]], scales: bool) -> float | None:
    """The rate that all have. Zero may be taken to scale by any, and infinity to move by any."""
    neutral = (0.0,) if scales else (math.inf, -math.inf)
    rates = {rate for e, rate in parts if not (e.op is Op.CONST and e.value in neutral)}
    return rates.pop() if len(rates) == 1 else None
