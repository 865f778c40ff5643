"""A product, all that is computed from it element by element, and the reductions that read that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property

from ....dsl.ir import affine, algebra
from ....dsl.ir.conditions import implies, pruned, simplified
from ....dsl.ir.expr import TRUE, Expr, Role, in_order, reads, walk
from ....dsl.ir.lengths import capacities
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.solver import solve
from ....dsl.ir.values import Computed, Stage, Value, topological
from ...network import Graph

_FEW = 8  # a stage that is so many times smaller than the product only picks elements from it
_MOST_REPEATED_COST = 8


class NotStreamed(Exception):
    """Its message completes the sentence "It is not streamed, as ..."."""


def is_long_product(value: Value, shortest: float) -> bool:
    """Whether it is a contraction that is larger than its operands, with some long axis."""
    return (
        isinstance(value, Stage)
        and max(capacities(value.shape), default=0) >= shortest
        and value.dtype.is_floating_point
        and value.contraction is not None
        and all(operand.size < value.size for operand in value.operands)
    )


@dataclass(frozen=True)
class Frame:
    """The variables in which a region is written: a batch of matrices, whose rows are the long ones.

    Each stands for one group of the product's axes, taken as the digits of a number.
    """

    groups: tuple[tuple[Expr, ...], ...]

    @cached_property
    def variables(self) -> tuple[Expr, ...]:
        extents = (math.prod(axis.extent for axis in group) for group in self.groups)
        return tuple(affine.variable(k, extent, Role.SPARE) for k, extent in enumerate(extents))

    @property
    def row(self) -> Expr:
        return self.variables[-2]

    @property
    def column(self) -> Expr:
        return self.variables[-1]

    def extras(self, variables: Sequence[Expr], first: int = 0) -> dict[Expr, Expr]:
        """New names for further variables. They go by position, so that equal sums look alike."""
        return {
            var: affine.variable(slot, var.extent, Role.SPARE)
            for slot, var in enumerate(variables, len(self.groups) + first)
        }

    def position(self, access: Expr) -> list[Expr]:
        """Where in the frame a read of the product is."""
        return [
            affine.flat_index([access.args[a.value.slot] for a in group], [a.extent for a in group])
            for group in self.groups
        ]

    def is_matrix(self, e: Expr) -> bool:
        """Whether it varies along rows and along columns, and with nothing outside the frame."""
        return {self.row, self.column} <= e.free <= set(self.variables)


@dataclass(frozen=True)
class Reduction:
    """A reduction in a frame's variables. The first of `summed` is the frame's row or column."""

    reducer: Reducer
    body: Expr
    where: Expr
    summed: tuple[Expr, ...]
    extras: tuple[Expr, ...] = ()  # its axes besides the frame's


class Region:
    """`members` are the product and the elementwise stages after it, and `readers` read those.

    Values that are `taken` have been streamed with another product, and no longer read this one.
    """

    def __init__(
        self, product: Stage, graph: Graph, roots: Collection[Value], taken: Container[Value]
    ) -> None:
        self.product = product
        self.members: set[Value] = {product}
        found: dict[Value, None] = {}
        waiting: list[Value] = [product]
        while waiting:
            for value in graph.successors(waiting.pop()):
                if value in self.members or value in taken:
                    continue
                is_map = isinstance(value, Stage) and not value.reducer
                if is_map and value.size * _FEW > product.size:
                    self.members.add(value)
                    waiting.append(value)
                else:
                    found[value] = None
        self.readers = sorted((v for v in found if isinstance(v, Stage)), key=lambda v: v.order)
        self.is_needed_whole = len(self.readers) < len(found) or not self.members.isdisjoint(roots)
        self.peaks = [reader for reader in self.readers if reader.reducer is Reducer.MAX]

    @cached_property
    def frame(self) -> Frame:
        """Its columns are the side of the product that a maximum runs along."""
        roles = self.product.contraction
        assert roles
        rows, columns = roles.rows, roles.columns
        for peak in self.peaks[:1]:
            for access in self.accesses(self.expanded(peak))[:1]:
                if not access.args[rows[-1].value.slot].free.isdisjoint(peak.reduce_axes):
                    rows, columns = columns, rows
        # Rows are better as one axis, unless a bound or some product's batch follows one of theirs.
        is_bounded = any(
            e.op is Op.NONNEGATIVE and len(e.free) > 1 for r in self.readers for e in walk(r.where)
        )
        products = (stage.contraction for stage in (self.product, *self.readers))
        if is_bounded or any(own.batch for own in products if own):
            batch = in_order((*roles.batch, *rows[:-1]))
            return Frame((*((axis,) for axis in batch), rows[-1:], columns))
        return Frame((rows, columns))

    @property
    def is_banded(self) -> bool:
        """Whether bounds on both sides leave a row only a small part of its terms, as a window does."""
        for reader in self.readers[:1]:
            bounds = [t.args[0] for t in algebra.conjuncts(reader.where) if t.op is Op.NONNEGATIVE]
            widths = (affine.plus(a, b) for a, b in itertools.combinations(bounds, 2))
            length = self.frame.column.capacity
            return any(e.op is Op.CONST and e.value * _FEW < length for e in widths)
        return False

    def only_picks(self, reader: Stage) -> bool:
        """Whether it reads a few elements, such as the targets' logits, and not whole matrices."""
        matrix = self.frame.row.capacity * self.frame.column.capacity
        return not reader.reducer or reader.work * _FEW < matrix

    def expanded(self, reader: Computed) -> list[Expr]:
        """Its body and its condition, with the members written out down to the product."""
        return written_out((reader.body, reader.where), self.members.__contains__)

    def accesses(self, expressions: Sequence[Expr]) -> list[Expr]:
        return [access for access in reads(*expressions) if access.value is self.product]

    def framed(
        self,
        reducer: Reducer,
        body: Expr,
        where: Expr,
        axes: Sequence[Expr],
        summed: Sequence[Expr],
    ) -> tuple[Reduction, list[Expr], list[Expr]]:
        """Split a reduction into one along a side of the frame, and one over what that leaves.

        Returns the first, the subscripts at which the second reads it, and the second's variables.
        """
        frame = self.frame
        access, *others = self.accesses((body, where))
        if others:
            raise NotStreamed("one term reads several of its elements")
        position = frame.position(access)
        placing = in_order(frozenset().union(*(e.free for e in position)))
        preimage = solve(placing, position, frame.variables)
        if preimage.free or preimage.searched:
            raise NotStreamed("a reduction reads an element of it many times")

        def is_reduced(side: int) -> bool:
            own, rest = position[side].free, position[:side] + position[side + 1 :]
            return own <= set(summed) and all(own.isdisjoint(e.free) for e in rest)

        sides = len(position) - 1, len(position) - 2
        if (side := next(filter(is_reduced, sides), None)) is None:
            raise NotStreamed("something needs a value for each of its elements")
        # What lies outside the product would be lost, and a row outside it would get zero.
        is_within = implies(where, algebra.inside(access.args, self.product.shape))
        across = [k for k in range(len(position)) if k != side and reducer is not Reducer.SUM]
        rows = algebra.inside(
            [position[k] for k in across], [frame.variables[k].extent for k in across]
        )
        if not (is_within and implies(TRUE, rows)):
            raise NotStreamed("a reduction also has terms from outside it, as after `cat` or `pad`")
        kept, gone = ([v for v in group if v.free and v not in placing] for group in (axes, summed))
        extras, inner = frame.extras(kept), frame.extras(gone, len(kept))
        body, where = written_out(
            algebra.substitute_all((body, where), preimage.values | extras | inner), self._is_cheap
        )
        where = pruned(algebra.both(where, preimage.guard))
        along = (frame.variables[side], *inner.values())
        first = Reduction(reducer, simplified(body, where), where, along, tuple(extras.values()))
        left = [var for var in summed if var in placing and var not in position[side].free]
        return first, [*position[:side], *position[side + 1 :], *kept], left

    def _is_cheap(self, value: Value) -> bool:
        """Whether a stage that is no member is better computed in each tile, as a mask or a bias is."""
        if not isinstance(value, Stage) or value.reducer:
            return False
        if 2 * value.size > self.product.size:  # a slice of it may be a little smaller
            return True
        return (
            value.size >= self.frame.row.capacity * self.frame.column.capacity
            and algebra.cost(value.body) <= _MOST_REPEATED_COST
            and all(v.size * _FEW <= value.size or self._is_cheap(v) for v in value.operands)
        )


def written_out(roots: Sequence[Expr], wanted: Callable[[Value], bool]) -> list[Expr]:
    """The expressions, with the bodies of the wanted elementwise stages in place of their reads."""

    def is_kept(value: Value) -> bool:
        return not (isinstance(value, Stage) and not value.reducer and wanted(value))

    bodies: dict[Value, Stage] = {}

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return bodies[node.value].at(args) if node.op is Op.READ and node.value in bodies else None

    for value in topological((access.value for access in reads(*roots)), stop=is_kept):
        if isinstance(value, Stage) and not is_kept(value):
            bodies[value] = value.rewritten(rule)
    return algebra.rewrite_all(roots, rule)
