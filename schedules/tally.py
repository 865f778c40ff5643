"""Counts what a schedule's loops do, by following a few thousand random paths through them.

What data decides is taken to need all of its work, except under a lone flag, which marks an exception.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..dsl.ir import algebra, primitives
from ..dsl.ir.dtypes import BOOL, DType
from ..dsl.ir.expr import Expr, walk
from ..dsl.ir.operations import Op
from ..dsl.ir.primitives import Array
from .loops import Assign, Buffer, Call, For, If, Let, Pointer, Statement, lane_of
from .nest import loads

_PATHS = 8192
_MOVES = (Op.LOAD, Op.CONST)


@dataclass
class Tally:
    """`instructions` are those on floats, by type. `loaded` and `stored` count elements."""

    instructions: Counter[DType] = field(default_factory=Counter)
    multiply_adds: float = 0  # among those
    calls: Counter[str] = field(default_factory=Counter)
    loaded: Counter[Buffer] = field(default_factory=Counter)
    stored: Counter[Buffer] = field(default_factory=Counter)
    passed: Counter[tuple[str, Buffer]] = field(default_factory=Counter)  # to calls, by address


def tally(body: Sequence[Statement], variables: Sequence[Expr]) -> Tally:
    """For all values of the variables together, such as a GPU's blocks and threads."""
    counter = _Counter()
    for var in variables:
        body = [For(var, algebra.const(0, var.dtype), algebra.const(var.extent, var.dtype), body)]
    counter.enter(body, {}, np.ones(_PATHS))
    return counter.tally


def _is_known(e: Expr) -> bool:
    return all(x.dtype is BOOL and x.value.size == 1 for x in loads(e))


def _evaluated(root: Expr, at: Mapping[Expr, Array]) -> Array:
    values: dict[Expr, Array] = {}
    for node in walk(root, stop=lambda e: e.op is Op.LOAD):
        args = [values[arg] for arg in node.args if node.op is not Op.LOAD]
        if node.op is Op.VAR:
            values[node] = at[node]
        elif node.op in _MOVES:
            values[node] = np.asarray(node.op is Op.CONST and node.value, node.dtype.numpy)
        elif node.op is Op.LINEAR:
            values[node] = np.asarray(sum(map(np.multiply, node.value[0], args)) + node.value[1])
        else:
            values[node] = primitives.evaluate(node.op, args, node.dtype)
    return values[root]


class _Counter:
    def __init__(self) -> None:
        self.tally, self._rng = Tally(), np.random.default_rng(0)

    def enter(self, body: Sequence[Statement], at: Mapping[Expr, Array], weights: Array) -> None:
        """Each path stands for so many runs of `body`, with the variables `at` these values."""
        times = round(weights.mean())
        for statement in body if weights.any() else ():
            match statement:
                case For(var, start, stop, inner):
                    first = _evaluated(start, at) if _is_known(start) else start.lo
                    count = np.maximum(
                        (_evaluated(stop, at) if _is_known(stop) else stop.hi) - first, 0
                    )
                    # Evenly spread, in a new order.
                    own = first + self._rng.permutation(_PATHS) * count // _PATHS
                    self.enter(inner, {**at, var: own}, weights * count)
                case If(condition, inner, otherwise, is_rare):
                    known = algebra.all_of(filter(_is_known, algebra.conjuncts(condition)))
                    holds = _evaluated(known, at) & (not is_rare)
                    self.enter(inner, at, weights * holds)
                    self.enter(otherwise, at, weights * ~holds)
                case Let(values, inner):
                    own_values = {var: _evaluated(e, at) for var, e in values.items()}
                    self.enter(inner, {**at, **own_values}, weights)
                case Assign(stores):
                    self._count([store.value for store in stores], times)
                    for store in stores:
                        self.tally.stored[store.buffer] += times * _width(store.address)
                case Call(name, arguments):
                    self.tally.calls[name] += times
                    self._count([e for e in arguments if isinstance(e, Expr)], times)
                    for pointer in (e for e in arguments if isinstance(e, Pointer)):
                        self.tally.passed[name, pointer.buffer] += times

    def _count(self, roots: Sequence[Expr], times: int) -> None:
        for node in walk(*roots):
            count = times * _width(node)
            if node.op is Op.LOAD:
                self.tally.loaded[node.value] += count
            elif node.dtype.is_floating_point and node.args:
                self.tally.instructions[node.dtype.working] += count * primitives.COST.get(
                    node.op, 1
                )
                self.tally.multiply_adds += count * (node.op is Op.FMA)


def _width(e: Expr) -> int:
    return lanes.extent if (lanes := lane_of(e)) else 1
