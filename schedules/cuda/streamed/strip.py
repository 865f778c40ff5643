"""What one warp does: it takes a strip of 16 rows along the columns, with everything in registers.

A thread has the elements that a tensor core gives it: of two rows, 8 apart, two columns in every 8. A
tensor core takes its left operand in that same pattern, so scores pass to the next product where they are.
"""

from __future__ import annotations

from collections.abc import Mapping

from ....base.integers import ceil_div
from ....dsl.ir import affine, algebra
from ....dsl.ir.algebra import apply
from ....dsl.ir.dtypes import FLOAT32
from ....dsl.ir.expr import FALSE, ZERO, Expr
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Value, identity_of
from ...loops import Assign, Block, Pointer, lane, let, unrolled, when
from ...nest import accumulator_type_for, combined
from ...places import Places, with_loads
from ..builder import WARP, GpuBuilder
from ..multipliers import FRAGMENT
from ..spread import exchanged
from .roles import Frame, Part, Role


class Strip:
    """`top` is the block's first row, and a stretch has so many columns."""

    def __init__(
        self, builder: GpuBuilder, frame: Frame, places: Places, top: Expr, stretch: int
    ) -> None:
        self.builder, self.frame, self.places, self.stretch = builder, frame, places, stretch
        warp, quad, self.member = affine.unflatten(builder.thread, (builder.threads // WARP, 8, 4))
        self.offset = affine.times(warp, FRAGMENT)
        self.top = affine.plus(top, self.offset)
        self.lower = builder.var(2)  # which of the thread's rows
        self._row = affine.combine((1, self.top), (8, self.lower), (1, quad))
        self.totals = {part: self._new_totals(part) for part in frame.parts if part.is_reduction}

    def _new_totals(self, part: Part) -> Pointer:
        if part.role is Role.CARRIED:
            return self.builder.local(FLOAT32, 8 * ceil_div(part.feature.extent, FRAGMENT))
        stretches = ceil_div(self.frame.column.extent, self.stretch)
        dtype = accumulator_type_for(part.leader.reducer, part.leader.element, stretches)
        return self.builder.local(dtype, 2)

    def filled(self, registers: Pointer, value: Expr) -> Block:
        slot = self.builder.var(registers.buffer.size)
        return unrolled(slot, [Assign([registers.store(slot, value)])])

    def clear(self) -> Block:
        return [
            statement
            for part, own in self.totals.items()
            for statement in self.filled(own, identity_of(part.leader.reducer, own.buffer.dtype))
        ]

    def each_row(self, body: Block) -> Block:
        """A row past the end repeats the last one, and is never stored."""
        row = self.frame.row
        last = affine.integer(row.extent - 1)
        return unrolled(self.lower, let({row: affine.smaller(self._row, last)}, body))

    def join_rows(self) -> Block:
        """Give each of a row's four threads its whole totals."""
        parts = self.frame.having(Role.ROW_TOTAL)
        return [s for part in parts for s in self.joined(part, self.totals[part])]

    def joined(self, part: Part, shares: Pointer) -> Block:
        own = shares.load(self.lower)
        steps = (combined(part.leader.reducer, own, exchanged(own, bit)) for bit in (1, 2))
        return unrolled(self.lower, [Assign([shares.store(self.lower, e)]) for e in steps])

    def find_nan(self, flag: Pointer) -> Block:
        body: Block = [Assign([flag.store(ZERO, FALSE)])]
        for totals in self.totals.values():
            slot = self.builder.var(totals.buffer.size)
            is_nan = algebra.negation(apply(Op.EQ, totals.load(slot), totals.load(slot)))
            body += unrolled(
                slot, [Assign([flag.store(ZERO, algebra.either(flag.load(ZERO), is_nan))])]
            )
        return body

    def store(self) -> Block:
        """Run the rest of each reduction's step on its totals."""
        body: Block = []
        for part, totals in self.totals.items():
            if part.role is Role.ROW_TOTAL:
                stores = self._stores(part, totals.load(self.lower), {})
                body += when(affine.is_zero(self.member), stores)
                continue
            # Two neighbours are stored at once, unless the last pair would be incomplete.
            width, eighth = part.feature.extent, self.builder.var(totals.buffer.size // 4)
            count = 2 - width % 2
            odd, first = self.builder.var(2 // count), self.builder.var(width // count)
            number = affine.floordiv(affine.combine((8, eighth), (2, self.member), (1, odd)), count)
            slot = affine.combine((4, eighth), (2, self.lower), (1, odd), (1, lane(count)))
            feature = affine.combine((count, first), (1, lane(count)))
            stores = let(
                {first: number}, self._stores(part, totals.load(slot), {part.feature: feature})
            )
            exists = affine.less(number, affine.integer(first.extent))
            body += unrolled(eighth, unrolled(odd, when(exists, stores)))
        exists = affine.less(self._row, affine.integer(self.frame.row.extent))
        return self.each_row(when(exists, body))

    def _stores(self, part: Part, total: Expr, at: Mapping[Expr, Expr]) -> Block:
        axes = [algebra.substitute(part.framed(axis), at) for axis in part.leader.axes]
        stores = [
            self.places[stage].store(axes, algebra.substitute(value, at))
            for stage, value in self.following(part, total).items()
            if stage in self.frame.kernel.outputs
        ]
        return [Assign(stores)] if stores else []

    def following(self, part: Part, total: Expr) -> dict[Value, Expr]:
        """The values of a step's stages, given what its reduction gave."""
        values: dict[Value, Expr] = {part.leader: algebra.cast(total, part.leader.dtype)}
        for stage in part.step.stages[1:]:
            (values[stage],) = with_loads([part.framed(stage.body)], self.places, values)
        return values
