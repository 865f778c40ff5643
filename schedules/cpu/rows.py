"""The row kernel on a CPU: a task runs on one thread, with scratch that stays in its cache."""

from __future__ import annotations

import math

from ...dsl.ir import affine
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import TRUE, ZERO, Expr
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.values import Shape
from ..loops import Block, let, live_points
from ..nest import Nest, filling, loads
from ..places import Placement, Places, box_of
from ..ranges import nested
from ..row_kernel import RowKernel
from ..tiling import AxisBoxes, Tiling, is_uneven_along, one_way
from .builder import CpuBuilder
from .product import Product
from .product_loops import Setup, product_loops
from .tiling import CONFLICTING_PITCH, choose_tiling, has_large_partials
from .vector import vector_loops

_ROW_PADDING = 16


def serial_loops(builder: CpuBuilder, nest: Nest) -> Block:
    """A nest on the current thread."""
    if not (roles := nest.contraction):
        return vector_loops(builder, nest)
    product = Product(builder, nest, roles)
    return nested(roles.batch, TRUE, product_loops(product))


def row_kernel(builder: CpuBuilder, kernel: Kernel, places: Places) -> Block:
    tiling = choose_tiling(builder, kernel)
    if not (tiling.streamed and has_large_partials(kernel, tiling)):
        return _CpuRows(builder, kernel, places, tiling).loops()
    body = []
    for number, part in enumerate(one_way(kernel)):
        builder.label = f"way{number}."
        body += _CpuRows(builder, part, places, choose_tiling(builder, part)).loops()
    return body


class _CpuRows(RowKernel[CpuBuilder]):
    def __init__(self, builder: CpuBuilder, kernel: Kernel, places: Places, tiling: Tiling) -> None:
        super().__init__(builder, kernel, places, tiling)
        self._written = {places[value].pointer.buffer for value in kernel.outputs}

    def loops(self) -> Block:
        body, tiles = self.task(), self.tiles
        own = {var: tiles.stop(axis) for axis, var in tiles.parallel.items()}
        nests = self.finishing_nests(self.tiles.task_boxes)
        finish = [statement for nest in nests for statement in vector_loops(self.builder, nest)]
        if self.tiling.chunks == 1:
            return self._tasks(own, body + finish)
        return self._tasks(
            own | {tiles.chunk: affine.integer(tiles.chunk.extent)}, body
        ) + self._tasks(own, finish)

    def _tasks(self, stops: dict[Expr, Expr], body: Block) -> Block:
        task, digits, count = live_points(self.builder, stops)
        # Chunks are dealt their tiles in turns already.
        in_turns = self.tiling.chunks == 1 and any(
            is_uneven_along(self.kernel, axis) for axis in self.tiling.parallel
        )
        return self.builder.on_all_threads(task, let(digits, body), in_turns, count) if body else []

    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        has_conflicts = math.prod(shape[:-1]) > 1 and shape[-1] % CONFLICTING_PITCH == 0
        if has_conflicts and self.builder.pick("pad_rows", 1, (0, 1)):
            shape = (*shape[:-1], shape[-1] + _ROW_PADDING)
        pointer = self.builder.scratch(dtype, math.prod(shape))
        self._written.add(pointer.buffer)
        return Placement(pointer, shape, corner)

    def nest_loops(self, nest: Nest, starts: AxisBoxes) -> Block:
        """A contraction's right operand is packed ahead, if it is the same throughout the loop."""
        streamed = self.tiling.streamed
        innermost = self.tiling.blocked if self.tiling.strip else streamed
        moving = [starts[innermost]] if streamed in starts else starts.values()
        changing = {var for start, _ in moving for var in start.free}
        changing -= set(self.tiles.parallel.values())
        roles = nest.contraction
        if not roles or roles.batch or not changing:
            return serial_loops(self.builder, nest)
        product = Product(self.builder, nest, roles)

        def is_constant(e: Expr) -> bool:
            read = (access.value for access in loads(e))
            return changing.isdisjoint(e.free) and self._written.isdisjoint(read)

        ahead = Setup(self.opening if streamed else self.setup, is_constant)
        return product_loops(product, setup=ahead)

    @property
    def partial_terms(self) -> int:
        return self.tiling.serial_tiles

    def _adds_in_place(self, step: Step, dtype: DType) -> bool:
        """Whether a streamed sum can use its own output, so that no scratch grows with the rows."""
        return bool(self.tiling.streamed) and self.tiling.chunks == 1 and dtype is step.leader.dtype

    def new_partial(self, step: Step, dtype: DType, empty: Expr) -> Placement:
        """It is the thread's own, unless the results of several chunks must be joined later."""
        builder = self.builder
        shape, corner = box_of(step.leader, self.tiles.task_boxes(step))
        size = math.prod(shape)
        if self._adds_in_place(step, dtype):
            place = self.places[step.leader]
            box = list(zip(corner, shape, strict=True))
            self.setup += vector_loops(builder, filling(builder, place, empty, box))
            return place
        if self.tiling.chunks == 1:
            pointer = builder.scratch(dtype, size)
        else:
            owners = [*self.tiles.parallel.values(), self.tiles.chunk]
            counts = [var.extent for var in owners]
            pointer = builder.scratch(
                dtype, size, affine.flat_index(owners, counts), math.prod(counts)
            )
        self.setup += vector_loops(
            builder, filling(builder, Placement(pointer, (size,)), empty, [(ZERO, size)])
        )
        return Placement(pointer, shape, corner)
