"""A scan on a GPU: each block takes one tile through all the steps, with its carries in shared memory."""

from __future__ import annotations

import math

from ...base.integers import rounded_up
from ...dsl.ir import affine
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.scan_kernel import ScanKernel
from ...dsl.ir.values import Shape
from ..loops import Block, Pointer
from ..nest import Nest
from ..places import Placement, Places
from ..scan_kernel import ScanLoops, choose_blocks, task_count
from .builder import VECTOR_BYTES, WARP, GpuBuilder, Grid
from .rows import STEP_SHARED_BYTES, block_loops
from .whole import side_by_side

_TILE_BYTES = 16 << 10  # of its carries


def scan_grids(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    assert isinstance(kernel, ScanKernel)
    tile_bytes = builder.pick("tile_bytes", _TILE_BYTES, (4 << 10, 8 << 10, 32 << 10, 64 << 10))
    blocks = choose_blocks(kernel, tile_bytes, builder.gpu.processors, WARP)
    return _Blocks(builder, kernel, places, blocks).grids()


class _Blocks(ScanLoops[GpuBuilder]):
    def grids(self) -> list[Grid]:
        grid = self.builder.grid(*self.task())
        return [grid, *side_by_side(self.builder, list(self.finishing_nests()))]

    def whole_tile(self) -> Block:
        with self.builder.shared_scope():
            return super().whole_tile()

    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        """What does not fit in shared memory, such as the states between checkpoints, is in global."""
        builder, size = self.builder, rounded_up(math.prod(shape), VECTOR_BYTES)
        if size * dtype.itemsize <= builder.shared_left - STEP_SHARED_BYTES:
            return Placement(builder.shared(dtype, size), shape, corner)
        buffer = builder.workspace(dtype, size * task_count(self.blocks))
        return Placement(Pointer(buffer, affine.times(self.number, size)), shape, corner)

    def nest_loops(self, nest: Nest) -> Block:
        return block_loops(self.builder, nest)
