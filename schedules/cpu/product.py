"""A contraction taken apart: its operands, its conditions, and the shape of its register tile.

Any reduction with the index pattern of a matrix product is one, whatever its arithmetic.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import LEAST_BLOCK, bound_on, granule, is_blockwise
from ...dsl.ir.contraction import Contraction
from ...dsl.ir.expr import TRUE, ZERO, Expr, make, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.primitives import COST
from ...dsl.ir.values import identity_of
from ..loops import PAGE, flattened, live_points, stride
from ..nest import Nest, loads
from ..ranges import SPARE_ROOM, Span, span_of, split_limits
from .builder import CpuBuilder, scattered
from .packing import Operand
from .register_tile import Conditions

_DEPTH_GRANULE = 16  # a multiple of every vector width
_LARGEST_WINDOW = 27
_BANDS = (64, 48, 32, LEAST_BLOCK)
MOST_THIN_ROWS = 8
_FMA_LATENCY = 8  # accumulators that it takes to keep the multipliers busy
_LOAD_COST = 0.25  # in multiply-adds, of a vector of the right operand that streams past a tile


def _window_size(reduce_axes: Sequence[Expr]) -> int:
    """The points of the last reduce axes, as far as they are few enough to unroll."""
    sizes = itertools.accumulate((var.extent for var in reduce_axes[:0:-1]), operator.mul)
    return max((size for size in sizes if size <= _LARGEST_WINDOW), default=1)


def _divides(e: Expr, var: Expr) -> bool:
    return any(affine.is_division(node) and var in node.free for node in walk(e))


def _joined(
    builder: CpuBuilder, nest: Nest, group: Sequence[Expr], condition: Literal["domain", "where"]
) -> tuple[Expr, Nest]:
    """One variable for the group. It counts only the points below the limits in that condition."""
    stops, rest = {}, getattr(nest, condition)
    for var in group:
        span, rest = split_limits(rest, var, rest.free - {var})
        stops[var] = affine.larger(span.stop, ZERO)
    if all(stop.op is Op.CONST for stop in list(stops.values())[1:]):
        flat, digits = flattened(builder, group)
        return flat, nest.substituted(digits)
    flat, digits, count = live_points(builder, stops)
    digits = {var: affine.smaller(e, affine.integer(var.extent - 1)) for var, e in digits.items()}
    limited = {condition: algebra.both(rest, affine.less(flat, count))}
    return flat, replace(nest, **limited).substituted(digits)  # type: ignore[arg-type]


class Product:
    """One contraction, over rows `m`, columns `n` and depth `k`. Its batch axes are left to the caller."""

    def __init__(self, builder: CpuBuilder, nest: Nest, roles: Contraction) -> None:
        self.builder = builder
        self.period = _window_size(nest.reduce_axes)
        self.m, nest = _joined(builder, nest, roles.rows, "domain")
        self.n, nest = _joined(builder, nest, roles.columns, "domain")
        self.k, nest = _joined(builder, nest, nest.reduce_axes, "where")
        # A tile may run past the limits of its outputs, so those of the domain only end loops.
        self.rows, domain = split_limits(nest.domain, self.m, (self.n,))
        self.columns, domain = split_limits(domain, self.n, (self.m,))
        self.limited_depths, where = split_limits(nest.where, self.k, (self.m, self.n))
        if self.limited_depths.stop.lo < 1:  # a tile takes one step at least
            self.limited_depths, where = Span.of(self.k), nest.where
        self.whole = replace(nest, axes=(self.m, self.n), reduce_axes=(self.k,))
        self.nest = nest = replace(self.whole, where=where, domain=domain)
        # The conditions that change only between blocks. No register tile straddles two of those.
        self.flags = algebra.all_of(
            term
            for term in algebra.conjuncts(algebra.both(nest.where, nest.domain))
            if self._is_flag(term)
        )
        self.conditions, self.body = self._sorted_conditions()
        self.left, self.right = self._operands(self.m, self.n), self._operands(self.n, self.m)
        self.tile_rows, self.tile_columns = self._tile_shape()

    def _is_flag(self, term: Expr) -> bool:
        if term.free.isdisjoint((self.m, self.n)):  # along the depth, a block needs no alignment
            return granule(term, self.k) >= LEAST_BLOCK
        is_aligned = granule(term, self.n) % self.builder.machine.lanes(self.nest.body.dtype) == 0
        return is_aligned and is_blockwise(term, (self.m, self.n, self.k))

    def _sorted_conditions(self) -> tuple[Conditions, Expr]:
        m, n, k, body = self.m, self.n, self.k, self.nest.body
        of_outputs, bounds, flags, masks, folded = [], [], [], [], []
        for term in algebra.conjuncts(self.nest.where):
            if k not in term.free:
                of_outputs.append(term)
            elif bound_on(k, term) and all(stride(term.args[0], var) is not None for var in (m, n)):
                bounds.append(term)
            elif term in algebra.conjuncts(self.flags):
                flags.append(term)
            elif term in self.nest.zeroed_terms:
                folded.append(term)
            elif self.nest.is_dot and (factors := self._zeroed(body.args, term)):
                body = make(Op.MUL, factors, body.dtype)
                folded.append(term)
            else:
                masks.append(term)
        # In the body, a mask's own operands are packed like any others.
        body = algebra.select(
            algebra.all_of(masks), body, identity_of(self.nest.reducer, body.dtype)
        )
        return Conditions(*map(algebra.all_of, (of_outputs, bounds, flags, folded))), body

    def _zeroed(self, factors: tuple[Expr, ...], mask: Expr) -> tuple[Expr, ...] | None:
        """The factors with the mask on one of them, if that leaves it an operand that can be packed."""
        for position, factor in enumerate(factors):
            used = (factor.free | mask.free) & {self.m, self.n}
            if len(used) == 1 and self.k in factor.free:
                return (*factors[:position], algebra.masked(mask, factor), *factors[position + 1 :])
        return None

    def _operands(self, axis: Expr, other: Expr) -> list[Operand]:
        """The largest parts of the body that vary with `axis` and the depth, but not with `other`."""

        def is_whole(node: Expr) -> bool:
            return other not in node.free or node.op is Op.LOAD

        return [
            Operand(node, axis, self.k, self.period if _divides(node, self.k) else 1)
            for node in walk(self.body, stop=is_whole)
            if other not in node.free and {axis, self.k} <= node.free and loads(node)
        ]

    @property
    def _flagged_rows(self) -> int:
        """A number of rows that have the same flags; 0 if all have."""
        high = granule(self.flags, self.m)
        return high and next(rows for rows in _BANDS if high % rows == 0)

    @property
    def band(self) -> int:
        """The rows that stay together: one tile, or several with a short last one, to fill a mask's block."""
        is_straddling = granule(self.flags, self.m) % self.tile_rows
        return self._flagged_rows if is_straddling else self.tile_rows

    @property
    def _most_rows(self) -> int:
        """Rows that lie unevenly take a register each, and those a page apart take the ways of one set."""
        steps = [stride(address, self.m) for operand in self.left for address in operand.addresses]
        per_page = PAGE // self.body.dtype.itemsize
        return 8 if any(step is None or (step and step % per_page == 0) for step in steps) else 12

    def _tile_shape(self) -> tuple[int, int]:
        builder, machine = self.builder, self.builder.machine
        lanes = machine.lanes(self.body.dtype)
        packed = {operand.expr for operand in (*self.left, *self.right)}
        arithmetic = sum(
            COST.get(node.op, 1)
            for node in walk(self.body, stop=lambda e: e in packed or e.op is Op.LOAD)
            if node not in packed
        )
        is_dot = self.nest.reducer is Reducer.SUM and arithmetic == 1
        needed = ceil_div(self.n.extent, lanes * (SPARE_ROOM if loads(self.columns.stop) else 1))
        wide = granule(self.flags, self.n)
        widths = [count for count in range(1, min(needed, 4) + 1) if wide % (count * lanes) == 0]
        vectors = builder.pick(
            "tile_vectors",
            max(count for count in widths if count <= machine.registers // 8),
            widths,
        )
        # Besides the accumulators, registers must hold one row of the right operand and a broadcast.
        budget = (
            machine.registers - vectors - 1
            if is_dot
            else machine.registers // 2
            if arithmetic < 16
            else 4
        )
        fitting = max(min(budget // vectors, self.m.extent), 1)

        def cycles(rows: int) -> float:
            whole, rest = divmod(self._flagged_rows or self.m.extent, rows)
            latency = _FMA_LATENCY + 1 if is_dot else 0
            heights = [(whole, rows), (bool(rest), rest)]
            return sum(
                count * (max(height * vectors, latency) + _LOAD_COST * vectors)
                for count, height in heights
            )

        rows = builder.pick(
            "tile_rows",
            min(range(min(fitting, self._most_rows), 0, -1), key=cycles),
            (r for r in (2, 3, 4, 5, 6, 8, 12) if r <= fitting + 2),
        )
        return rows, vectors * lanes

    @property
    def skipped(self) -> Expr:
        """The conditions by position alone that leave out whole depths, for all outputs alike."""
        terms = algebra.conjuncts(algebra.both(self.conditions.bounds, self.conditions.flags))
        return algebra.all_of(
            t for t in terms if t.free.isdisjoint(self.nest.axes) and not loads(t)
        )

    @property
    def depths(self) -> Span:
        """The depths up to a limit that data sets for all outputs alike. There is at least one."""
        terms = algebra.conjuncts(self.conditions.bounds)
        limits = (term for term in terms if loads(term) and term.free.isdisjoint(self.nest.axes))
        stop = span_of(self.k, algebra.all_of(limits)).stop
        return self.limited_depths & Span(
            ZERO, affine.larger(stop, affine.integer(1)), self.k.extent
        )

    @property
    def depth_granule(self) -> int:
        return math.lcm(_DEPTH_GRANULE, self.period)

    def is_thin(self) -> bool:
        """Whether it has so few rows that packing a transposed right operand would cost the most."""
        builder, nest = self.builder, self.nest
        lanes = builder.machine.lanes(self.body.dtype)
        addresses = [access.args[0] for access in loads(self.body)]
        return (
            nest.is_unconditional
            and self.m.extent <= MOST_THIN_ROWS
            and self.k.extent >= 4 * lanes
            and not scattered(addresses, self.k, lanes, builder)
            and bool(builder.pick("thin", 1, (0, 1)))
        )

    @property
    def is_narrow(self) -> bool:
        return self.n.extent <= 2 * self.tile_columns

    @property
    def wanted(self) -> Expr:
        """A tile leaves out what this rules out. It goes through the terms under any other mask."""
        known = self.conditions
        return algebra.both(self.nest.domain, known.of_outputs, known.bounds, known.flags)

    @property
    def is_dense(self) -> bool:
        return self.wanted is TRUE
