"""The row kernel on a GPU: a task is one block, with shared memory between the steps.

Each block has its own partial results, and a second launch joins those. So norms, losses and
attention need no atomics, in either direction, and runs repeat.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.values import Shape
from ..loops import Block, Pointer, flattened, let, loop
from ..nest import Nest, filling
from ..places import Boxes, Placement, Places, box_of
from ..ranges import Span, tiles
from ..row_kernel import RowKernel
from ..tiling import (
    Axis,
    AxisBoxes,
    Tiling,
    axis_stride,
    block_size,
    has_reuse_along,
    is_uneven,
    reducing_steps,
    step_points,
    streamed_tiling,
)
from .builder import BARRIER, VECTOR_BYTES, WARP, GpuBuilder, Grid
from .product import Product
from .spread import Spread
from .whole import side_by_side

# What the steps need for themselves: staged tiles, or a group's totals. Fusion leaves this much.
STEP_SHARED_BYTES = 32 << 10
_MOST_PARTIAL_BYTES = 256 << 20
_MOST_NEAR_BYTES = (
    32 << 10
)  # of partial results in shared memory, which leaves room for more blocks
_ALIGNMENT_BYTES = 1 << 10
_WIDEST_CARRIED = 256


def row_kernel(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    return _GpuRows(builder, kernel, places, _choose_tiling(builder, kernel)).grids()


def streamed_rows(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    """A streamed kernel whose sums all go one way."""
    return _GpuRows(builder, kernel, places, _streamed_tiling(builder, kernel)).grids()


def sweep_in_shared_memory(
    builder: GpuBuilder, kernel: Kernel, places: Places, batch: AxisBoxes, top: Expr, height: int
) -> Block:
    """So many of such a kernel's rows, from `top` on, on the block that is being written."""
    tiling = _streamed_tiling(builder, kernel)
    rows = _GpuRows(builder, kernel, places, tiling)

    def sweep(start: Expr, count: int) -> Block:
        return rows.sweep({**batch, tiling.blocked: (start, count)})

    span = Span(top, affine.plus(top, height), height)
    return tiles(builder, tiling.blocked[0].extent, tiling.block, span, sweep)


def _streamed_tiling(builder: GpuBuilder, kernel: Kernel) -> Tiling:
    """Each block takes one tile, as large as its shared memory allows."""
    tiling = streamed_tiling(kernel)
    outer, inner = tiling.blocked[0].extent, tiling.streamed[0].extent
    tasks = math.prod(axis[0].extent for axis in tiling.parallel)
    sums = reducing_steps(kernel, tiling.streamed)
    carried = {stage for step in sums for stage in step.stages}
    # A sum that is no contraction may be kept in a wider type, and a shift has its scale beside it.
    row_bytes = sum(
        stage.nbytes * (1 if step.contraction else 2) // (tasks * outer)
        for step in sums
        for stage in step.stages
        if not _is_wide(kernel, step)
    )
    point_bytes = sum(value.dtype.itemsize for value in kernel.passed - carried)
    # A deep product is bound by loading its operands, so it wants the largest tiles.
    is_deep = any(stage.work > _WIDEST_CARRIED * tasks * outer * inner for stage in kernel.stages)
    is_ample = tasks * outer >= 128 * builder.gpu.processors // 2
    block = builder.pick("block", 128 if is_deep and is_ample else 64, (16, 32, 64, 128))
    stretch = builder.pick("stretch", 128 if is_deep else 64, (32, 64, 128))
    room = builder.shared_left - STEP_SHARED_BYTES - _ALIGNMENT_BYTES
    while block > 1 and block * (row_bytes + stretch * point_bytes) > room:
        block //= 2
    tiling = replace(tiling, block=min(block, outer), stretch=min(stretch, inner))
    return replace(tiling, chunks=tiling.blocks)


def _is_wide(kernel: Kernel, step: Step) -> bool:
    """Whether a streamed sum has so many outputs to a row that shared memory would hold too few rows."""
    shared = {axis[kernel.steps.index(step)] for axis in kernel.shared_axes}
    return math.prod(var.extent for var in step.leader.axes if var not in shared) > _WIDEST_CARRIED


def _choose_tiling(builder: GpuBuilder, kernel: Kernel) -> Tiling:
    strides = {axis: axis_stride(kernel, axis) for axis in kernel.shared_axes}
    reused = [axis for axis in strides if has_reuse_along(kernel, axis)]
    # A contraction needs many rows at once, so its longest axis of reuse is cut last.
    innermost = max(reused, key=lambda axis: axis[0].extent, default=())
    order = sorted(strides, key=lambda axis: (axis is innermost, -strides[axis]))
    points = max(map(step_points, kernel.steps))
    nbytes = sum(value.nbytes for value in kernel.passed.difference(kernel.outputs))
    room = builder.gpu.shared_bytes - STEP_SHARED_BYTES
    target = builder.threads * builder.pick("thread_points", 16, (4, 8, 32, 64))

    single: list[Axis] = []
    blocked: Axis = ()
    block = 1
    for axis in order:
        extent = axis[0].extent
        points, nbytes = points // extent, nbytes // extent
        fitting = room // max(nbytes, 1)
        if axis is innermost:
            wanted = builder.pick("block_rows", 64, (16, 32, 64, 128))
        else:
            wanted = 1 if innermost else max(target // max(points, 1), WARP * (strides[axis] == 1))
        block = min(wanted, fitting, extent)
        if block <= 1:
            single.append(axis)
            continue
        if block < extent:
            blocked, block = axis, 1 << block.bit_length() - 1
            if axis is not innermost and strides[axis] > 1:
                block = min(block_size(extent, block, 1), fitting)
        break

    serial = tuple(axis for axis in single if reducing_steps(kernel, axis))
    parallel = tuple(axis for axis in single if axis not in serial)
    tiling = Tiling(parallel, serial, blocked, block if blocked else 1)
    partial = {step for axis in (*serial, blocked) if axis for step in reducing_steps(kernel, axis)}
    if not partial:
        return replace(tiling, chunks=tiling.serial_tiles)
    tasks = math.prod(axis[0].extent for axis in parallel)
    # It takes about half of a multiprocessor's threads to keep memory busy.
    default = 2 if any(step.contraction for step in kernel.steps) else 4
    blocks = builder.gpu.processors * builder.pick("processor_blocks", default, (1, 2, 4, 8))
    affordable = _MOST_PARTIAL_BYTES // sum(step.leader.nbytes for step in partial)
    chunks = max(min(ceil_div(blocks, tasks), tiling.serial_tiles, affordable), 1)
    return replace(tiling, chunks=chunks, interleaved=chunks > 1 and is_uneven(kernel))


def _tile_bytes(kernel: Kernel, tiling: Tiling) -> int:
    """Of what one tile passes between steps."""
    nbytes = sum(value.nbytes for value in kernel.passed.difference(kernel.outputs))
    cut = (axis for axis in (*tiling.parallel, *tiling.serial, tiling.blocked) if axis)
    return nbytes // math.prod(axis[0].extent for axis in cut) * tiling.block + _ALIGNMENT_BYTES


def block_loops(builder: GpuBuilder, nest: Nest) -> Block:
    """A nest on one block. It ends with a barrier, so the next one sees its results."""
    if not (roles := nest.contraction):
        return [*Spread(builder, nest).loops(), BARRIER]
    product = Product(builder, nest, roles)
    body = product.tile()
    for var in reversed(product.variables):
        body = loop(var, body)
    return body


class _GpuRows(RowKernel[GpuBuilder]):
    def __init__(self, builder: GpuBuilder, kernel: Kernel, places: Places, tiling: Tiling) -> None:
        super().__init__(builder, kernel, places, tiling)
        # For the partial results that a block keeps in shared memory: their places in global memory.
        self._published: dict[Step, Placement] = {}
        self._near: dict[Step, Placement] = {}
        room = builder.shared_left - STEP_SHARED_BYTES - _tile_bytes(kernel, tiling)
        room = min(room, _MOST_NEAR_BYTES) if self.partial_terms > 1 else 0
        tiled = (axis for axis in (*tiling.serial, tiling.blocked) if axis)
        partial = {step for axis in tiled for step in reducing_steps(kernel, axis)}
        for step in (step for step in kernel.steps if step in partial):
            shape, corner = box_of(step.leader, self.tiles.task_boxes(step))
            dtype = self.partial_type(step)
            if (nbytes := math.prod(shape) * dtype.itemsize + VECTOR_BYTES) <= room:
                self._near[step], room = self.scratch(dtype, shape, corner), room - nbytes

    def grids(self) -> list[Grid]:
        builder, body = self.builder, self.task()
        for step, published in self._published.items():
            body += block_loops(builder, self._copying(step, self.partials[step], published))
            self.partials[step] = published
        block, digits = flattened(builder, [*self.tiles.parallel.values(), self.tiles.chunk])
        grid = builder.grid(block, let(digits, body))
        return [grid, *side_by_side(builder, list(self.finishing_nests(lambda step: {})))]

    def _own_box(self, step: Step) -> list[tuple[Expr, int]]:
        shape, corner = box_of(step.leader, self.tiles.task_boxes(step))
        return list(zip(corner, shape, strict=True))

    def _copying(self, step: Step, source: Placement, to: Placement) -> Nest:
        axes = [self.builder.var(length) for _, length in self._own_box(step)]
        indices = [
            affine.plus(start, var)
            for (start, _), var in zip(self._own_box(step), axes, strict=True)
        ]
        return Nest(
            tuple(var for var in axes if var is not ZERO),
            (to.store(indices, source.load(indices)),),
        )

    def carried_in(self, step: Step, dtype: DType, boxes: Boxes) -> Placement:
        """A wide one is in global memory. No other block has the same rows."""
        if not _is_wide(self.kernel, step):
            return super().carried_in(step, dtype, boxes)
        if len(step.stages) == 1:
            return self.places[step.leader]
        return Placement(
            Pointer(self.builder.workspace(dtype, step.leader.size)), step.leader.shape
        )

    def sweep(self, starts: AxisBoxes) -> Block:
        with self.builder.shared_scope():
            return super().sweep(starts)

    def tile(self, starts: AxisBoxes) -> Block:
        with self.builder.shared_scope():
            return super().tile(starts)

    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        return Placement(self.builder.shared(dtype, math.prod(shape)), shape, corner)

    def nest_loops(self, nest: Nest, starts: AxisBoxes) -> Block:
        return block_loops(self.builder, nest)

    @property
    def partial_terms(self) -> int:
        return ceil_div(self.tiling.serial_tiles, self.tiling.chunks)

    def new_partial(self, step: Step, dtype: DType, empty: Expr) -> Placement:
        """It is the whole of the step's result, once for each chunk. A block clears its own part."""
        builder, leader, chunk = self.builder, step.leader, self.tiles.chunk
        buffer = builder.workspace(
            leader.dtype if step in self._near else dtype, chunk.extent * leader.size
        )
        place = Placement(Pointer(buffer, affine.times(chunk, leader.size)), leader.shape)
        if step in self._near:
            self._published[step], place = place, self._near[step]
        self.setup += block_loops(builder, filling(builder, place, empty, self._own_box(step)))
        return place
