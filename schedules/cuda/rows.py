"""Runs a kernel's steps together in one block, one tile of their shared axes at a time.

Values that pass between steps live in shared memory. A step that reduces over a tiled axis adds
each tile's share to its block's own partial result, and a second launch joins those. So norms,
losses and attention need no atomics, in either direction, and runs repeat.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.expr import ZERO
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.values import Value, identity_of
from ..loops import Block, Pointer, flattened, let, loop
from ..nest import Nest, Placement, accumulator_type, box_of, filling, finishing, nest_of
from ..tiling import (
    Axis,
    AxisBoxes,
    Tiles,
    Tiling,
    axis_stride,
    block_size,
    has_reuse_along,
    is_uneven,
    reducing_steps,
    step_points,
)
from .builder import BARRIER, WARP, GpuBuilder, Grid
from .product import Product
from .spread import Spread
from .whole import whole_nest

# What the steps need for themselves: staged tiles, or a group's totals. Fusion leaves this much.
STEP_SHARED_BYTES = 32 << 10
_MOST_PARTIAL_BYTES = 256 << 20


def row_kernel(
    builder: GpuBuilder, kernel: Kernel, places: Mapping[Value, Placement]
) -> list[Grid]:
    return _RowKernel(builder, kernel, places, _choose_tiling(builder, kernel)).grids()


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
    blocks = builder.gpu.processors * builder.pick("processor_blocks", 2, (1, 2, 4, 8))
    affordable = _MOST_PARTIAL_BYTES // sum(step.leader.nbytes for step in partial)
    chunks = max(min(ceil_div(blocks, tasks), tiling.serial_tiles, affordable), 1)
    return replace(tiling, chunks=chunks, interleaved=chunks > 1 and is_uneven(kernel))


def _block_loops(builder: GpuBuilder, nest: Nest) -> Block:
    """A nest on one block. It ends with a barrier, so the next one sees its results."""
    if not (roles := nest.contraction):
        return [*Spread(builder, nest).loops(), BARRIER]
    product = Product(builder, nest, roles)
    body = product.tile()
    for var in reversed(product.variables):
        body = loop(var, body)
    return body


class _RowKernel:
    def __init__(
        self, builder: GpuBuilder, kernel: Kernel, places: Mapping[Value, Placement], tiling: Tiling
    ) -> None:
        self._builder, self._kernel, self._places, self._tiling = builder, kernel, places, tiling
        self._tiles = Tiles(builder, kernel, tiling)
        self._setup: Block = []
        self._partials: dict[Step, Placement] = {}

    def grids(self) -> list[Grid]:
        builder, tiles = self._builder, self._tiles
        body = tiles.each(self._tile)
        block, digits = flattened(builder, [*tiles.parallel.values(), tiles.chunk])
        grids = [builder.grid(block, let(digits, self._setup + body))]
        builder.label = "finish."
        for step, partial in self._partials.items():
            grids += whole_nest(
                builder, finishing(builder, step, {}, self._places, partial, tiles.chunk)
            )
        return grids

    def _tile(self, starts: AxisBoxes) -> Block:
        builder, kernel = self._builder, self._kernel
        places, body = dict(self._places), []
        with builder.shared_scope():
            for position, step in enumerate(kernel.steps):
                builder.label = f"step{position}."
                boxes = self._tiles.boxes(step, starts)
                for stage in step.stages:
                    if stage in kernel.passed and stage not in places:
                        shape, corner = box_of(stage, boxes)
                        places[stage] = Placement(
                            builder.shared(stage.dtype, math.prod(shape)), shape, corner
                        )
                nest, indices = nest_of(builder, step, boxes, places)
                if not boxes.keys() <= set(step.leader.axes):
                    nest = nest.accumulating(self._partial(step, nest), indices)
                body += _block_loops(builder, nest)
        return body

    def _partial(self, step: Step, nest: Nest) -> Placement:
        """The whole of the step's result, once for each chunk. A block clears its own part."""
        if step not in self._partials:
            builder, leader, chunk = self._builder, step.leader, self._tiles.chunk
            turns = ceil_div(self._tiling.serial_tiles, chunk.extent)
            dtype = leader.dtype if step.contraction else accumulator_type(nest, turns)
            pointer = Pointer(
                builder.workspace(dtype, chunk.extent * leader.size),
                affine.times(chunk, leader.size),
            )
            self._partials[step] = place = Placement(pointer, leader.shape)
            boxes = self._tiles.task_boxes(step)
            own = [boxes.get(axis, (ZERO, axis.extent)) for axis in leader.axes]
            self._setup += _block_loops(
                builder, filling(builder, place, identity_of(leader.reducer, dtype), own)
            )
        return self._partials[step]
