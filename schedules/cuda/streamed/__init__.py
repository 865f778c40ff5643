"""Streamed kernels with their scores and totals in registers, as FlashAttention-2 has them.

A block takes some rows along all the columns, and each of its warps a strip of those rows. Only the
products' operands pass through shared memory. A kernel that has other steps than those of `roles.py`, or
no half types, runs as a row kernel.
"""

from __future__ import annotations

import contextlib
from functools import reduce

from ....base.integers import ceil_div, rounded_up
from ....dsl.ir import affine, algebra
from ....dsl.ir.conditions import is_affine
from ....dsl.ir.dtypes import BOOL, INT32
from ....dsl.ir.expr import ZERO, Expr, make, reads
from ....dsl.ir.kernel import Kernel
from ....dsl.ir.operations import Op
from ...loops import Assign, Block, Call, flattened, let, when
from ...places import Places, with_loads
from ...ranges import span_of, strengthened
from ...tiling import AxisBoxes, Tiles, one_way, streamed_tiling
from ..builder import WARP, GpuBuilder, Grid
from ..multipliers import FRAGMENT, HALF_PADDING
from ..rows import STEP_SHARED_BYTES, streamed_rows, sweep_in_shared_memory
from ..staging import Pipeline, Staged, Transfer
from .roles import Frame, Part, Role, Unsuited
from .stretch import Stretch
from .strip import Strip

_SPARE_REGISTERS = 48  # for addresses, fragments and arithmetic
# What a thread can have if two blocks share a multiprocessor, and if one has it, less a margin.
_REGISTER_BUDGETS = {2: 128, 1: 240}


def streamed_grids(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    """A launch for each direction computes the scores twice, but leaves no sums for blocks to share."""
    grids = []
    for number, way in enumerate(one_way(kernel)):
        builder.label, sweep = f"way{number}.", None
        with contextlib.suppress(Unsuited):
            sweep = _Sweep(builder, way, places)
        if sweep and builder.pick("in_registers", 1, (0, 1)):
            grids.append(sweep.grid())
        else:
            grids += streamed_rows(builder, way, places)
    return grids


class _Sweep:
    def __init__(self, builder: GpuBuilder, kernel: Kernel, places: Places) -> None:
        self._builder, self._kernel, self._places = builder, kernel, places
        self._tiling = streamed_tiling(kernel)
        self._frame = frame = Frame(builder, kernel, self._tiling)
        self._tiles = Tiles(builder, kernel, places, self._tiling)
        self._height = builder.threads // WARP * FRAGMENT
        self._lefts = {
            part: self._staged(part, part.left, frame.row, self._height)
            for part in frame.having(Role.SCORES)
        }
        fitting = [
            (residents, stretch)
            for residents, budget in _REGISTER_BUDGETS.items()
            for stretch in (64, 32, 16)[: 4 - residents]
            if self._registers(stretch) <= budget
            and self._shared_bytes(stretch, 2) <= builder.gpu.shared_for(residents)
        ]
        if not fitting:
            raise Unsuited
        self._stretch = builder.pick("columns", fitting[0][1], (stretch for _, stretch in fitting))
        self._residents = max(count for count, stretch in fitting if stretch == self._stretch)

    def _registers(self, stretch: int) -> int:
        carried = (rounded_up(p.feature.extent, FRAGMENT) for p in self._frame.having(Role.CARRIED))
        return (sum(carried) + len(self._lefts) * stretch) // 2 + _SPARE_REGISTERS

    def _shared_bytes(self, stretch: int, copies: int) -> int:
        rights = self._distinct_rights(stretch).values()
        return sum(s.nbytes for s in self._lefts.values()) + copies * sum(s.nbytes for s in rights)

    def _staged(self, part: Part, halves: tuple[Expr, ...], axis: Expr, size: int) -> Staged:
        parts, deep = (
            with_loads(halves, self._places, {}),
            rounded_up(part.feature.extent, FRAGMENT),
        )
        return Staged(self._builder, parts, axis, part.feature, size, deep, HALF_PADDING)

    def _distinct_rights(self, stretch: int) -> dict[object, Staged]:
        return {
            (part.right, part.feature): self._staged(part, part.right, self._frame.column, stretch)
            for part in self._frame.parts
            if part.right
        }

    def grid(self) -> Grid:
        builder, frame = self._builder, self._frame
        tile = builder.var(ceil_div(frame.row.extent, self._height))
        top = affine.times(tile, self._height)
        batch: AxisBoxes = {axis: (frame.variables[axis], 1) for axis in self._tiling.parallel}
        strip = Strip(builder, frame, self._places, top, self._stretch)
        with builder.shared_scope():
            body = self._stage_lefts(top) + strip.clear() + self._along_columns(strip, batch, top)
        body += strip.join_rows() + self._finish(strip, batch, top)
        block, digits = flattened(builder, [*(var for var, _ in batch.values()), tile])
        return builder.grid(block, let(digits, body), self._residents)

    def _stage_lefts(self, top: Expr) -> Block:
        """The pipeline's first barrier shows them to the other threads."""
        body: Block = []
        for staged in self._lefts.values():
            staged.allocate(1)
            transfer = Transfer(self._builder, staged)
            body += transfer.start(ZERO, (top, ZERO)) + transfer.finish(ZERO)
        return body

    def _along_columns(self, strip: Strip, batch: AxisBoxes, top: Expr) -> Block:
        builder, frame, tiling, stretch = self._builder, self._frame, self._tiling, self._stretch
        step = builder.var(ceil_div(frame.column.extent, stretch))
        start, distinct = affine.times(step, stretch), self._distinct_rights(stretch)

        def may_have_terms(first: Expr, rows: int) -> Expr:
            boxes = {**batch, tiling.blocked: (first, rows), tiling.streamed: (start, stretch)}
            return self._tiles.may_have_terms(boxes)

        offset = builder.var(self._height)
        at = {frame.row: affine.plus(top, offset)}
        spans = [
            span_of(frame.column, self._loaded(self._bounds(part), at), [offset])
            for part in frame.parts
            if part.is_reduction
        ]
        most = builder.gpu.shared_for(self._residents)
        counts = [count for count in (2, 3, 4) if self._shared_bytes(stretch, count) <= most]
        pipeline = Pipeline(
            builder,
            [(staged, (start, ZERO)) for staged in distinct.values()],
            builder.pick("buffers", 2, counts),
            step,
            affine.floordiv(reduce(affine.smaller, (span.start for span in spans)), stretch),
            affine.ceildiv(reduce(affine.larger, (span.stop for span in spans)), stretch),
            may_have_terms(top, self._height),
        )
        rights = {p: distinct[p.right, p.feature] for p in frame.parts if p.right}
        rights |= {part: rights[part].turned() for part in frame.having(Role.CARRIED)}

        def work(known: Expr | None) -> Block:
            return Stretch(strip, start, known, self._lefts, rights, pipeline.turn).statements()

        # Only a stretch that meets a bound, or the end, tests its elements.
        bounds = algebra.all_of(self._bounds(part) for part in frame.parts if part.is_reduction)
        row, column = builder.var(FRAGMENT), builder.var(stretch)
        at = {frame.row: affine.plus(strip.top, row), frame.column: affine.plus(start, column)}
        exists = affine.less(at[frame.column], affine.integer(frame.column.extent))
        is_inside = strengthened(algebra.both(self._loaded(bounds, at), exists), (row, column))
        use = when(may_have_terms(strip.top, FRAGMENT), when(is_inside, work(bounds), work(None)))
        arrived = [Call("eg_end_copies"), Call("eg_await_copies<0>")]
        return [*arrived, *pipeline.around(use)]

    def _bounds(self, part: Part) -> Expr:
        """The conjuncts of its `where` that can be settled for a whole tile by its corners."""
        frame, terms = self._frame, algebra.conjuncts(part.where)
        return algebra.all_of(
            term
            for term in filter(is_affine, terms)
            if all(
                access.value not in self._kernel.stages
                and access.free.isdisjoint((frame.row, frame.column))
                for access in reads(term)
            )
        )

    def _loaded(self, e: Expr, at: dict[Expr, Expr]) -> Expr:
        return with_loads([algebra.substitute(e, at)], self._places, {})[0]

    def _finish(self, strip: Strip, batch: AxisBoxes, top: Expr) -> Block:
        """Store the totals, unless one is NaN and may not deserve it: then the block starts again.

        A masked term is a zero times the other factor, which need not be finite. Nor can an infinity be
        split into parts. The row kernel has what it takes to go term by term.
        """
        builder, parts = self._builder, self._frame.parts
        is_masked = any(part.leader.where.free or reads(part.where) for part in parts if part.right)
        if not is_masked and all(len(part.left + part.right) <= 2 for part in parts):
            return strip.store()
        flag = builder.local(BOOL, 1)
        vote = make(Op.CALL, (algebra.cast(flag.load(ZERO), INT32),), INT32, "__syncthreads_or")
        with builder.rarely(max(builder.most_shared, 2 * STEP_SHARED_BYTES)):
            again = sweep_in_shared_memory(
                builder, self._kernel, self._places, batch, top, self._height
            )
        voted = Assign([flag.store(ZERO, vote)])
        return [
            *strip.find_nan(flag),
            voted,
            *when(flag.load(ZERO), again, strip.store(), is_rare=True),
        ]
