"""Runs a kernel's steps together, one tile of their shared axes at a time.

Values that pass between steps live in per-thread scratch of one tile's size. A step that reduces
over a tiled axis adds each tile's share to a partial result, and finishes after the last tile.
Elementwise kernels, norms, losses, long sums and attention, both ways, are all this one pattern.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ...dsl.ir import affine
from ...dsl.ir.expr import TRUE, ZERO, Expr
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.values import Value, identity_of
from ..loops import Block, Buffer, flattened, let
from ..nest import Nest, Placement, accumulator_type, box_of, filling, finishing, loads, nest_of
from ..ranges import Span, nested
from ..tiling import AxisBoxes, Tiles, Tiling
from .builder import CpuBuilder
from .product import Product
from .tiling import choose_tiling
from .vector import vector_loops

# Rows a multiple of this apart fall into the same few cache sets, so a walk down a column thrashes.
_CONFLICTING_PITCH, _ROW_PADDING = 256, 16


def serial_loops(builder: CpuBuilder, nest: Nest) -> Block:
    """A nest on the current thread."""
    if not (roles := nest.contraction):
        return vector_loops(builder, nest)
    product = Product(builder, nest, roles)
    return nested(roles.batch, TRUE, product.loops(Span.of(product.m), Span.of(product.n)))


def row_kernel(builder: CpuBuilder, kernel: Kernel, places: Mapping[Value, Placement]) -> Block:
    return _RowKernel(builder, kernel, places, choose_tiling(builder, kernel)).loops()


class _RowKernel:
    def __init__(
        self, builder: CpuBuilder, kernel: Kernel, places: Mapping[Value, Placement], tiling: Tiling
    ) -> None:
        self.builder, self.kernel, self.places, self.tiling = builder, kernel, places, tiling
        self.tiles = Tiles(builder, kernel, tiling)
        self.setup: Block = []
        self.partials: dict[Step, Placement] = {}
        self.written: set[Buffer] = {places[value].pointer.buffer for value in kernel.outputs}

    def loops(self) -> Block:
        body = self.tiles.each(self._tile)
        finish = [statement for step in self.partials for statement in self._finish(step)]
        own = list(self.tiles.parallel.values())
        if self.tiling.chunks == 1:
            return self._tasks(own, self.setup + body + finish)
        return self._tasks([*own, self.tiles.chunk], self.setup + body) + self._tasks(own, finish)

    def _tasks(self, variables: list[Expr], body: Block) -> Block:
        task, digits = flattened(self.builder, variables)
        return self.builder.on_all_threads(task, let(digits, body)) if body else []

    def _tile(self, starts: AxisBoxes) -> Block:
        builder, kernel = self.builder, self.kernel
        changing = {var for start, _ in starts.values() for var in start.free}
        changing -= set(self.tiles.parallel.values())
        places, body = dict(self.places), []
        for position, step in enumerate(kernel.steps):
            builder.label = f"step{position}." if len(kernel.steps) > 1 else ""
            boxes = self.tiles.boxes(step, starts)
            for stage in step.stages:
                if stage in kernel.passed and stage not in places:
                    shape, corner = box_of(stage, boxes)
                    if (
                        math.prod(shape[:-1]) > 1
                        and shape[-1] % _CONFLICTING_PITCH == 0
                        and builder.pick("pad_rows", 1, (0, 1))
                    ):
                        shape = (*shape[:-1], shape[-1] + _ROW_PADDING)
                    places[stage] = Placement(
                        builder.scratch(stage.dtype, math.prod(shape)), shape, corner
                    )
                    self.written.add(places[stage].pointer.buffer)
            nest, indices = nest_of(builder, step, boxes, places)
            if not boxes.keys() <= set(step.leader.axes):
                nest = self._accumulating(step, nest, indices)
            body += self._nest_loops(nest, changing)
        return body

    def _nest_loops(self, nest: Nest, changing: set[Expr]) -> Block:
        roles = nest.contraction
        if not roles or roles.batch or not changing:
            return serial_loops(self.builder, nest)
        product = Product(self.builder, nest, roles)
        right = [operand.expr for operand in product.right]
        is_constant = all(changing.isdisjoint(e.free) for e in right) and self.written.isdisjoint(
            e.value for e in loads(*right)
        )
        return product.loops(
            Span.of(product.m), Span.of(product.n), self.setup if is_constant else None
        )

    def _accumulating(self, step: Step, nest: Nest, indices: list[Expr]) -> Nest:
        """The nest that adds one tile's terms to the step's partial result."""
        if step not in self.partials:
            self.partials[step] = self._new_partial(step, nest)
        return nest.accumulating(self.partials[step], indices)

    def _new_partial(self, step: Step, nest: Nest) -> Placement:
        builder, leader, chunks = self.builder, step.leader, self.tiling.chunks
        shape, corner = box_of(leader, self.tiles.task_boxes(step))
        dtype = (
            leader.dtype if step.contraction else accumulator_type(nest, self.tiling.serial_tiles)
        )
        size = math.prod(shape)
        if chunks == 1:
            pointer = builder.scratch(dtype, size)
        else:
            owners = [*self.tiles.parallel.values(), self.tiles.chunk]
            counts = [var.extent for var in owners]
            pointer = builder.scratch(
                dtype, size, affine.flat_index(owners, counts), math.prod(counts)
            )
        empty = identity_of(leader.reducer, dtype)
        self.setup += vector_loops(
            builder, filling(builder, Placement(pointer, (size,)), empty, [(ZERO, size)])
        )
        return Placement(pointer, shape, corner)

    def _finish(self, step: Step) -> Block:
        """Reduce the chunks' partial results, and run the rest of the step on that."""
        builder = self.builder
        builder.label = "finish."
        boxes, partial = self.tiles.task_boxes(step), self.partials[step]
        return vector_loops(
            builder, finishing(builder, step, boxes, self.places, partial, self.tiles.chunk)
        )
