"""How a kernel's shared axes are cut into tiles, and the tiles dealt to threads or blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..base.integers import ceil_div, rounded_up
from ..dsl.ir import affine, algebra
from ..dsl.ir.conditions import granule, is_blockwise
from ..dsl.ir.expr import TRUE, Expr, reads
from ..dsl.ir.kernel import Kernel, Step
from ..dsl.ir.values import Stage
from .loops import Block, Builder, let, loop, share, turns
from .nest import Boxes
from .ranges import Span, tiles

Axis = tuple[Expr, ...]  # a shared axis: its variable in each step
AxisBoxes = Mapping[Axis, tuple[Expr, int]]


@dataclass(frozen=True)
class Tiling:
    """A tile is one value of each `parallel` and `serial` axis, and `block` values of `blocked`.

    A task is one value of the parallel axes, and one of `chunks` shares of the remaining tiles.
    """

    parallel: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    blocked: Axis
    block: int
    chunks: int = 1
    interleaved: bool = False  # deal tiles in turns, as their work is uneven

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


def axis_stride(kernel: Kernel, axis: Axis) -> int:
    """The axis's stride in the largest tensor that it runs along."""
    found = [(0, 0)]
    for step, var in zip(kernel.steps, axis, strict=True):
        for access in (
            step.leader.element,
            *(read for stage in step.stages for read in stage.reads),
        ):
            address = affine.without_mod(affine.flat_index(access.args, access.value.shape))
            if c := abs(affine.coefficient(address, var)):
                found.append((access.value.size, c))
    return max(found)[1]


def has_reuse_along(kernel: Kernel, axis: Axis) -> bool:
    return any(
        step.contraction and (var not in step.contraction.batch)
        for step, var in zip(kernel.steps, axis, strict=True)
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
    return any(
        s.where is not TRUE or (isinstance(s, Stage) and s.domain is not TRUE)
        for s in kernel.stages
    )


def is_uneven_along(kernel: Kernel, axis: Axis) -> bool:
    """Whether data gives some values of the axis more terms than others, as lengths do in a batch."""
    return any(
        var in term.free and not term.free <= {var} and reads(term)
        for step, var in zip(kernel.steps, axis, strict=True)
        for term in algebra.conjuncts(step.leader.where)
    )


class Tiles:
    """The variables that name a task, and the loop over its tiles."""

    def __init__(self, builder: Builder, kernel: Kernel, tiling: Tiling) -> None:
        self._builder, self._kernel, self._tiling = builder, kernel, tiling
        self.parallel = {axis: builder.var(axis[0].extent) for axis in tiling.parallel}
        self.serial = {axis: builder.var(axis[0].extent) for axis in tiling.serial}
        self.chunk = builder.var(tiling.chunks)

    def boxes(self, step: Step, boxes: AxisBoxes) -> Boxes:
        """The boxes by the step's own variables."""
        position = self._kernel.steps.index(step)
        return {axis[position]: box for axis, box in boxes.items()}

    def task_boxes(self, step: Step) -> Boxes:
        return self.boxes(step, {axis: (var, 1) for axis, var in self.parallel.items()})

    def each(self, tile_body: Callable[[AxisBoxes], Block]) -> Block:
        """`tile_body` for each tile of one task."""
        builder, tiling = self._builder, self._tiling
        single: AxisBoxes = {axis: (var, 1) for axis, var in (self.parallel | self.serial).items()}

        def blocked(start: Expr, length: int) -> Block:
            return tile_body(
                {**single, tiling.blocked: (start, length)} if tiling.blocked else single
            )

        count = tiling.serial_tiles
        tile, block = builder.var(count), builder.var(tiling.blocks)
        extent = tiling.blocked[0].extent if tiling.blocked else 1
        start = affine.times(block, tiling.block)
        body = tiles(builder, extent, tiling.block, Span(start, affine.plus(start, 1), 1), blocked)
        variables = (*self.serial.values(), block)
        digits = affine.unflatten(tile, [var.extent for var in variables])
        body = let(dict(zip(variables, digits, strict=True)), body)
        if not tiling.interleaved:
            return loop(tile, body, *share(count, self.chunk, tiling.chunks))
        return turns(builder, tile, self.chunk, body)
