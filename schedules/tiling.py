"""How a kernel's shared axes are cut into tiles, and the tiles dealt to threads or blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..base.integers import ceil_div, rounded_up
from ..dsl.ir import affine, algebra
from ..dsl.ir.conditions import granule, is_blockwise
from ..dsl.ir.expr import FALSE, TRUE, ZERO, Expr, point_count, reads
from ..dsl.ir.kernel import Kernel, Step
from ..dsl.ir.values import Stage, topological
from .loops import Block, Builder, let, live_points, loop, share, turns, when
from .places import Boxes, Places, with_loads
from .ranges import Span, is_limit, relaxed, split_limits, tiles

_ENOUGH_USES = 64  # of a read within one row, for other rows to add nothing
_MOST_TILE_FLAGS = 64  # of a blockwise mask, that are worth testing to skip a stretch

Axis = tuple[Expr, ...]  # a shared axis: its variable in each step
AxisBoxes = Mapping[Axis, tuple[Expr, int]]


@dataclass(frozen=True)
class Tiling:
    """A tile is one value of each `parallel` and `serial` axis, and `block` values of `blocked`.

    A task is one value of the parallel axes, and one of `chunks` shares of the remaining tiles.
    In a streamed kernel, a tile goes through the `streamed` axis in order, `stretch` values at a time.
    With a `strip`, it takes so many of the blocked values through each stretch at a time.
    """

    parallel: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    blocked: Axis
    block: int
    chunks: int = 1
    interleaved: bool = False  # deal tiles in turns, as their work is uneven
    streamed: Axis = ()
    stretch: int = 1
    strip: int = 0

    @property
    def blocks(self) -> int:
        return ceil_div(self.blocked[0].extent, self.block) if self.blocked else 1

    @property
    def serial_tiles(self) -> int:
        return self.blocks * math.prod(axis[0].extent for axis in self.serial)


def reducing_steps(kernel: Kernel, axis: Axis) -> list[Step]:
    return [
        step for step, var in zip(kernel.steps, axis, strict=True) if var not in step.leader.axes
    ]


def streamed_tiling(kernel: Kernel) -> Tiling:
    """Which way a streamed kernel's loops are nested. The target chooses the sizes.

    With sums in both directions the longer axis is outside, as only the sums over the inner axis
    are finished tile by tile.
    """
    *batch, rows, columns = kernel.shared_axes
    outer, inner = rows, columns
    is_wide = columns[0].extent >= rows[0].extent or not reducing_steps(kernel, columns)
    if reducing_steps(kernel, rows) and is_wide and not kernel.shifts:
        outer, inner = columns, rows
    return Tiling(tuple(batch), (), outer, 1, streamed=inner)


def one_way(kernel: Kernel) -> list[Kernel]:
    """A streamed kernel as one for each direction of its sums. Neither needs partial results."""
    parts = []
    for axis in kernel.shared_axes[-2:]:
        ends = {stage for step in reducing_steps(kernel, axis) for stage in step.stages}
        needed = set(topological(ends, stop=lambda value: value not in kernel.stages))
        own = [k for k, step in enumerate(kernel.steps) if not needed.isdisjoint(step.stages)]
        if own:
            parts.append(
                Kernel(
                    tuple(kernel.steps[k] for k in own),
                    tuple(output for output in kernel.outputs if output in ends),
                    tuple(tuple(shared[k] for k in own) for shared in kernel.shared_axes),
                )
            )
    return parts


def _strides(kernel: Kernel, axis: Axis) -> list[tuple[int, int]]:
    """The size of each tensor that the axis runs along, and its stride there."""
    found = [(0, 0)]
    for step, var in zip(kernel.steps, axis, strict=True):
        for access in (
            step.leader.element,
            *(read for stage in step.stages for read in stage.reads),
        ):
            address = affine.without_mod(affine.flat_index(access.args, access.value.shape))
            if c := abs(affine.coefficient(address, var)):
                found.append((access.value.size, c))
    return found


def axis_stride(kernel: Kernel, axis: Axis) -> int:
    """The axis's stride in the largest tensor that it runs along."""
    return max(_strides(kernel, axis))[1]


def is_transposed(kernel: Kernel, axis: Axis) -> bool:
    """Whether the axis is contiguous in one of the large tensors, and not in another."""
    return least_stride(kernel, axis) == 1


def least_stride(kernel: Kernel, axis: Axis) -> float:
    """The axis's shortest stride in the large tensors, or infinity if they all agree on it."""
    found = _strides(kernel, axis)
    large = {c for size, c in found if 4 * size >= max(found)[0]}
    return min(large) if len(large) > 1 else math.inf


def has_reuse_along(kernel: Kernel, axis: Axis) -> bool:
    return any(
        step.contraction and (var not in step.contraction.batch)
        for step, var in zip(kernel.steps, axis, strict=True)
    )


def reuse_within(kernel: Kernel, axis: Axis, outer: Sequence[Axis]) -> int:
    """The shortest side that a product keeps, in one value of this axis and of the `outer` ones."""
    sides = []
    for number, step in enumerate(kernel.steps):
        if roles := step.contraction:
            gone = {own[number] for own in (axis, *outer)}
            groups = roles.rows, roles.columns, step.leader.variables[len(step.leader.shape) :]
            sides += [point_count(set(own) - gone) for own in groups if axis[number] in own]
    return min(sides)


def within_row(kernel: Kernel, step: Step, variables: Iterable[Expr]) -> int:
    """How many points some of a step's variables have, for one value of the shared axes."""
    shared = {axis[kernel.steps.index(step)] for axis in kernel.shared_axes}
    return math.prod(var.extent for var in variables if var not in shared)


def shares_reads_along(kernel: Kernel, axis: Axis) -> bool:
    """Whether the first step's terms read what ignores the axis, as a matrix's rows do a vector."""
    leader = (step := kernel.steps[0]).leader
    streamed = (access for access in leader.reads if not access.free <= set(leader.axes))
    return any(
        within_row(kernel, step, set(leader.axes) - access.free) < _ENOUGH_USES
        for access in streamed
        if axis[0] not in access.free
    )


def is_side_of_cells(kernel: Kernel, axis: Axis, inner: Sequence[Axis]) -> bool:
    """Whether the first step multiplies two reads, of which one ignores this axis and one an inner axis."""
    leader = kernel.steps[0].leader
    streamed = [access for access in leader.reads if not access.free <= set(leader.axes)]
    own = (other[0] for other in inner if other[0] in leader.axes)
    return (
        len(streamed) == 2
        and leader.where is getattr(leader, "zeroed", TRUE)
        and any(
            (axis[0] in a.free, var in a.free, axis[0] in b.free, var in b.free)
            == (True, False, False, True)
            for var in own
            for a, b in (streamed, streamed[::-1])
        )
    )


def step_points(step: Step) -> int:
    """A measure of a step's size. A contraction reuses what it reads, so it counts as that."""
    leader = step.leader
    return max(v.size for v in (leader, *leader.operands)) if step.contraction else leader.work


def block_size(extent: int, wanted: int, unit: int) -> int:
    """A size near the wanted one. One that divides the extent saves compiling a last, shorter tile."""
    if wanted >= extent:
        return extent
    nearby = range(max(wanted * 2 // 3 // unit, 1) * unit, wanted * 3 // 2 + 1, unit)
    dividing = [size for size in nearby if extent % size == 0]
    return min(dividing, key=lambda size: abs(size - wanted), default=rounded_up(wanted, unit))


def mask_block(kernel: Kernel, axis: Axis) -> int:
    """How many values of the axis share the flags of all blockwise masks; 0 if there are none."""
    return math.gcd(
        *(
            granule(term, var)
            for step, var in zip(kernel.steps, axis, strict=True)
            for term in algebra.conjuncts(algebra.all_of(step.leader.expressions[1:]))
            if is_blockwise(term, [var])
        )
    )


def is_uneven(kernel: Kernel) -> bool:
    """Whether conditions give some tiles less work than others. A limit only makes them fewer."""
    terms = (t for stage in kernel.stages for t in algebra.conjuncts(stage.needed))
    return not all(len(term.free) == 1 and is_limit(term, *term.free) for term in terms)


def stop_of(kernel: Kernel, axis: Axis, places: Places) -> Expr:
    """Where the axis ends in this call: no stage has any work from there on."""
    stops = []
    for step, var in zip(kernel.steps, axis, strict=True):
        for stage in step.stages if var in step.leader.axes else (step.leader,):
            condition = (
                stage.domain if isinstance(stage, Stage) and var in stage.axes else stage.where
            )
            terms = algebra.conjuncts(condition)
            known = (t for t in terms if all(e.value in kernel.inputs for e in reads(t)))
            (limits,) = with_loads(
                [algebra.all_of(t for t in known if t.free == {var})], places, {}
            )
            stops.append(split_limits(limits, var, ())[0].stop)
    return affine.larger(stops[0], ZERO) if len(set(stops)) == 1 else affine.integer(axis[0].extent)


def is_uneven_along(kernel: Kernel, axis: Axis) -> bool:
    """Whether data gives some values of the axis more terms than others, as lengths do in a batch."""
    return any(
        var in term.free and not term.free <= {var} and reads(term)
        for step, var in zip(kernel.steps, axis, strict=True)
        for term in algebra.conjuncts(step.leader.where)
    )


class Tiles:
    """The variables that name a task, and the loop over its tiles."""

    def __init__(self, builder: Builder, kernel: Kernel, places: Places, tiling: Tiling) -> None:
        self._places = places
        self._builder, self._kernel, self._tiling = builder, kernel, tiling
        self.parallel = {axis: builder.var(axis[0].extent) for axis in tiling.parallel}
        self.serial = {axis: builder.var(axis[0].extent) for axis in tiling.serial}
        self.chunk = builder.var(tiling.chunks)

    def stop(self, axis: Axis) -> Expr:
        return stop_of(self._kernel, axis, self._places)

    def boxes(self, step: Step, boxes: AxisBoxes) -> Boxes:
        """The boxes by the step's own variables."""
        position = self._kernel.steps.index(step)
        return {axis[position]: box for axis, box in boxes.items()}

    def task_boxes(self, step: Step) -> Boxes:
        return self.boxes(step, {axis: (var, 1) for axis, var in self.parallel.items()})

    def stretches(self, starts: AxisBoxes, tile_body: Callable[[AxisBoxes], Block]) -> Block:
        """`tile_body` for each stretch of the streamed axis in which some reduction may have a term."""
        return self._pieces(starts, self._tiling.streamed, self._tiling.stretch, tile_body)

    def strips(self, starts: AxisBoxes, tile_body: Callable[[AxisBoxes], Block]) -> Block:
        """Likewise for each strip of the tile."""
        return self._pieces(starts, self._tiling.blocked, self._tiling.strip, tile_body)

    def _pieces(
        self, starts: AxisBoxes, axis: Axis, size: int, body: Callable[[AxisBoxes], Block]
    ) -> Block:
        first, extent = starts.get(axis, (ZERO, axis[0].extent))

        def piece(start: Expr, length: int) -> Block:
            boxes = {**starts, axis: (affine.plus(first, start), length)}
            return when(self.may_have_terms(boxes), body(boxes))

        return tiles(self._builder, extent, size, Span(ZERO, affine.integer(extent), extent), piece)

    def may_have_terms(self, boxes: AxisBoxes) -> Expr:
        """False only if no reduction over one of these axes has a term in the boxes."""
        offsets = {axis: self._builder.var(length) for axis, (_, length) in boxes.items()}
        result = FALSE
        for number, step in enumerate(self._kernel.steps):
            leader = step.leader
            at = {axis[number]: affine.plus(boxes[axis][0], offsets[axis]) for axis in boxes}
            if not at.keys() <= set(leader.axes):
                terms = algebra.conjuncts(algebra.substitute(leader.where, at))
                known = (t for t in terms if all(e.value in self._kernel.inputs for e in reads(t)))
                (where,) = with_loads([algebra.all_of(known)], self._places, {})
                inner = {*offsets.values(), *leader.variables}
                result = algebra.either(result, relaxed(where, inner, most_flags=_MOST_TILE_FLAGS))
        return result

    def each(self, tile_body: Callable[[AxisBoxes], Block]) -> Block:
        """`tile_body` for each tile of one task."""
        builder, tiling = self._builder, self._tiling
        single: AxisBoxes = {axis: (var, 1) for axis, var in (self.parallel | self.serial).items()}

        def blocked(start: Expr, length: int) -> Block:
            return tile_body(
                {**single, tiling.blocked: (start, length)} if tiling.blocked else single
            )

        block = builder.var(tiling.blocks)
        extent = tiling.blocked[0].extent if tiling.blocked else 1
        start = affine.times(block, tiling.block)
        body = tiles(builder, extent, tiling.block, Span(start, affine.plus(start, 1), 1), blocked)
        stops = {var: self.stop(axis) for axis, var in self.serial.items()}
        end = self.stop(tiling.blocked) if tiling.blocked else affine.integer(1)
        tile, digits, count = live_points(
            builder, stops | {block: affine.ceildiv(end, tiling.block)}
        )
        body = let(digits, body)
        if not tiling.interleaved:
            return loop(tile, body, *share(count, self.chunk, tiling.chunks))
        return turns(builder, tile, self.chunk, body, count)
