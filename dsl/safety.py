"""No read leaves its tensor: static subscripts are proved here, and the rest get a run-time check."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..base.errors import BoundsError, DivisionError, Error, ShapeError
from ..base.origin import Origin
from .capture import describe
from .ir import algebra
from .ir.conditions import eliminate, guards_of, impossible
from .ir.dtypes import BOOL
from .ir.expr import FALSE, TRUE, Expr, in_order, make, walk
from .ir.hoisting import Hoister
from .ir.interpreter import evaluate
from .ir.lengths import assumed
from .ir.operations import Op, Reducer
from .ir.printing import format_expr
from .ir.segments import fixed_indices
from .ir.values import Check, Value

_MOST_POINTS_TO_TRY = 1 << 24


def _is_static(e: Expr) -> bool:
    return not any(node.op in (Op.READ, Op.REDUCE) for node in walk(e))


def _stays_inside(index: Expr, size: int) -> bool:
    """Whether it does so in this call, whatever guards it. If so, the trace serves only such calls."""
    first, last = index.ends
    return assumed([first, size - 1 - last])


def _anywhere(condition: Expr, variables: Collection[Expr]) -> Expr:
    """Whether the condition holds for some values of the variables."""
    over = (Reducer.MAX, tuple(in_order(variables)))
    return make(Op.REDUCE, (condition, TRUE), BOOL, over) if variables else condition


class Safety:
    """Walks expressions whose extents are known, and collects their run-time checks."""

    def __init__(self, hoister: Hoister, sites: Mapping[Expr, Origin]) -> None:
        self._hoister, self._sites = hoister, sites
        self._faults: dict[Expr, Check] = {}

    @property
    def checks(self) -> list[Check]:
        return list(self._faults.values())

    def inspect(self, root: Expr, outer: Expr = TRUE) -> None:
        for node, guard in guards_of(root, outer, stop=lambda e: e.op is Op.REDUCE).items():
            if guard is FALSE:
                continue
            origin = self._sites.get(node, self._hoister.origin)
            if node.op is Op.READ:
                self.require_inside(node.value, node.args, guard, origin)
            elif node.op is Op.REDUCE:
                self._inspect_reduction(node, guard)
            elif node.op in (Op.FLOORDIV, Op.MOD) and node.dtype.is_integer:
                divisor = node.args[1]
                if divisor.lo <= 0 <= divisor.hi:
                    fault = algebra.both(guard, algebra.apply(Op.EQ, divisor, 0))
                    self._check(fault, DivisionError, "integer division by zero", origin)

    def _inspect_reduction(self, node: Expr, guard: Expr) -> None:
        body, where = node.args
        if fixed_indices(guard, node.free):
            # Ask once for each node whether it has an edge, or the check would loop over pairs of edges.
            guard, stuck = eliminate(guard, guard.free - node.free)
            guard = algebra.both(guard, _anywhere(stuck, stuck.free - node.free))
        if all(var.extent != 0 for var in node.value[1]):
            # The conjuncts that use no data guard those that do: `(j < n) & mask[j]` is safe.
            self.inspect(
                where, algebra.all_of((guard, *filter(_is_static, algebra.conjuncts(where))))
            )
            self.inspect(body, algebra.both(guard, where))

    def require_inside(
        self, tensor: Value, indices: Sequence[Expr], guard: Expr, origin: Origin
    ) -> None:
        for axis, (index, size) in enumerate(zip(indices, tensor.shape, strict=True)):
            outside = algebra.negation(algebra.inside([index], [size]))
            if outside is FALSE or impossible(algebra.both(guard, outside)):
                continue
            place = f"axis {axis} of {describe(tensor)}"
            fault = algebra.both(guard, outside)
            if not _is_static(index):
                message = f"a subscript from data is out of range for {place}"
                self._check(fault, BoundsError, message, origin)
            elif not any(node.span for node in walk(fault)):
                self._prove(index, outside, guard, place, origin)
            elif not _stays_inside(index, size):
                subscript = format_expr(index, self._hoister.names)
                self._check(fault, BoundsError, f"subscript {subscript} is outside {place}", origin)

    def _prove(self, index: Expr, outside: Expr, guard: Expr, place: str, origin: Origin) -> None:
        """Settle by trying every point what the algebra could not."""
        fault = algebra.all_of((outside, *filter(_is_static, algebra.conjuncts(guard))))
        if math.prod(var.extent for var in fault.free) > _MOST_POINTS_TO_TRY:
            fault = algebra.both(*eliminate(fault, fault.free - index.free))
        variables, names = in_order(fault.free), self._hoister.names
        advice = "guard the read with eg.where, or limit the range with shape= or where="
        if math.prod(var.extent for var in variables) > _MOST_POINTS_TO_TRY:
            message = f"cannot prove that {format_expr(index, names)} stays inside {place}"
            raise BoundsError(f"{message}; {advice}", origin)
        faults, values = evaluate((fault, index), variables, {})
        if faults.any():
            point = np.unravel_index(faults.argmax(), faults.shape)
            at = ", ".join(
                f"{names.get(var)} = {k}"
                for var, k in zip(variables, point, strict=True)
                if var in index.free
            )
            reach = f" is {values[point]} at {at}, which" if at else ""
            message = f"subscript {format_expr(index, names)}{reach} is outside {place}"
            raise BoundsError(f"{message}; {advice}", origin)

    def _check(self, fault: Expr, error: type[Error], message: str, origin: Origin) -> None:
        if fault is not FALSE and fault not in self._faults:
            flag = self._hoister.stage((), _anywhere(fault, fault.free))
            self._faults[fault] = Check(flag, error, message, origin)


def require_terms(roots: Sequence[Expr], origin: Origin) -> None:
    """The largest element of an empty axis does not exist. (`where=` may still leave no terms.)"""
    for node in walk(*roots):
        extreme = node.op is Op.REDUCE and node.value[0] in (Reducer.MAX, Reducer.MIN)
        if extreme and any(not var.extent for var in node.value[1]):
            raise ShapeError(f"cannot take the {node.value[0]} over an axis of size 0", origin)
