"""Runs a kernel's steps together, one tile of their shared axes at a time.

Values that pass between steps live in per-thread scratch of one tile's size. A step that reduces
over a tiled axis adds each tile's share to a partial result, and finishes after the last tile.
Elementwise kernels, norms, losses, long sums and attention, both ways, are all this one pattern.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ...dsl import affine, algebra
from ...dsl.expr import TRUE, ZERO, Expr
from ...dsl.kernel import Kernel, Step
from ...dsl.values import Value, identity_of
from ..loops import Area, Block, Buffer, Builder, let, loop, share
from ..nest import Nest, Place, combined, loads, nest_of
from ..ranges import Span, nested, relaxed, tiles
from .product import Product
from .tiling import Tiling, choose_tiling
from .vector import accumulator_type, vector_loops

_Boxes = dict[Expr, tuple[Expr, int]]

# Rows a multiple of this apart fall into the same few cache sets, so a walk down a column thrashes.
_CONFLICTING_PITCH, _ROW_PADDING = 256, 16


def serial_loops(builder: Builder, nest: Nest) -> Block:
    """A nest on the current thread."""
    if not (roles := nest.contraction):
        return vector_loops(builder, nest)
    product = Product(builder, nest, roles)
    return nested(roles.batch, TRUE, product.loops(Span.of(product.m), Span.of(product.n)))


def row_kernel(builder: Builder, kernel: Kernel, places: Mapping[Value, Place]) -> Block:
    return _RowKernel(builder, kernel, places, choose_tiling(builder, kernel)).loops()


class _RowKernel:
    def __init__(
        self, builder: Builder, kernel: Kernel, places: Mapping[Value, Place], tiling: Tiling
    ) -> None:
        self.builder, self.kernel, self.places, self.tiling = builder, kernel, places, tiling
        self.parallel = {axis: builder.var(axis[0].extent) for axis in tiling.parallel}
        self.serial = {axis: builder.var(axis[0].extent) for axis in tiling.serial}
        self.chunk = builder.var(tiling.chunks)
        self.setup: Block = []
        self.partials: dict[Step, Place] = {}
        self.written: set[Buffer] = {places[value].area.buffer for value in kernel.outputs}

    def loops(self) -> Block:
        builder, tiling = self.builder, self.tiling
        serial_shape = (*(var.extent for var in self.serial.values()), tiling.blocks)
        count = math.prod(serial_shape)
        tile, block = builder.var(count), builder.var(tiling.blocks)
        extent = tiling.blocked[0].extent if tiling.blocked else 1
        start = affine.times(block, tiling.block)
        body = tiles(
            builder, extent, tiling.block, Span(start, affine.plus(start, 1), 1), self._tile
        )
        body = let(
            dict(
                zip(
                    (*self.serial.values(), block),
                    affine.unflatten(tile, serial_shape),
                    strict=True,
                )
            ),
            body,
        )
        if tiling.interleaved:
            turn = builder.var(-(-count // tiling.chunks))
            body = let({tile: affine.combine((tiling.chunks, turn), (1, self.chunk))}, body)
            body = loop(
                turn,
                body,
                stop=affine.ceildiv(affine.minus(affine.integer(count), self.chunk), tiling.chunks),
            )
        else:
            body = loop(tile, body, *share(count, self.chunk, tiling.chunks))

        finish = [statement for step in self.partials for statement in self._finish(step)]
        own = list(self.parallel.values())
        if tiling.chunks == 1:
            return self._tasks(own, self.setup + body + finish)
        return self._tasks([*own, self.chunk], self.setup + body) + self._tasks(own, finish)

    def _tasks(self, variables: list[Expr], body: Block) -> Block:
        shape = [var.extent for var in variables]
        task = self.builder.var(math.prod(shape))
        body = let(dict(zip(variables, affine.unflatten(task, shape), strict=True)), body)
        return self.builder.on_all_threads(task, body) if body else []

    def _boxes(self, step: Step, starts: Mapping[tuple[Expr, ...], tuple[Expr, int]]) -> _Boxes:
        position = self.kernel.steps.index(step)
        return {axis[position]: box for axis, box in starts.items()}

    def _task_boxes(self, step: Step) -> _Boxes:
        return self._boxes(step, {axis: (var, 1) for axis, var in self.parallel.items()})

    def _tile(self, start: Expr, length: int) -> Block:
        builder, kernel = self.builder, self.kernel
        starts = {axis: (var, 1) for axis, var in (self.parallel | self.serial).items()}
        if self.tiling.blocked:
            starts[self.tiling.blocked] = (start, length)
        changing = {*self.serial.values(), *start.free}
        places, body = dict(self.places), []
        for position, step in enumerate(kernel.steps):
            builder.label = f"step{position}." if len(kernel.steps) > 1 else ""
            boxes = self._boxes(step, starts)
            later = {
                operand
                for other in kernel.steps[position + 1 :]
                for s in other.stages
                for operand in s.operands
            }
            for stage in step.stages:
                if stage in later and stage not in places:
                    shape, corner = _box(stage, boxes)
                    if (
                        math.prod(shape[:-1]) > 1
                        and shape[-1] % _CONFLICTING_PITCH == 0
                        and builder.pick("pad_rows", 1, (0, 1))
                    ):
                        shape = (*shape[:-1], shape[-1] + _ROW_PADDING)
                    places[stage] = Place(
                        builder.scratch(stage.dtype, math.prod(shape)), shape, corner
                    )
                    self.written.add(places[stage].area.buffer)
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
        partial = self.partials[step]
        reducer = step.leader.reducer
        store = partial.store(indices, combined(reducer, partial.load(indices), nest.result))
        touched = relaxed(nest.where, nest.reduce_axes)
        return replace(nest, stores=(store,), domain=algebra.both(nest.domain, touched))

    def _new_partial(self, step: Step, nest: Nest) -> Place:
        builder, leader, chunks = self.builder, step.leader, self.tiling.chunks
        shape, corner = _box(leader, self._task_boxes(step))
        dtype = (
            leader.dtype if step.contraction else accumulator_type(nest, self.tiling.serial_tiles)
        )
        size = math.prod(shape)
        if chunks == 1:
            area = builder.scratch(dtype, size)
        else:
            owners = [*self.parallel.values(), self.chunk]
            counts = [var.extent for var in owners]
            area = builder.scratch(
                dtype, size, affine.flat_index(owners, counts), math.prod(counts)
            )
        self.setup += _fill(builder, area, size, identity_of(leader.reducer, dtype))
        return Place(area, shape, corner)

    def _finish(self, step: Step) -> Block:
        """Reduce the chunks' partial results, and run the rest of the step on that."""
        builder = self.builder
        builder.label = "finish."
        # The terms' loads are dropped below, so it does not matter that their scratch is gone.
        gone = {v: Place(builder.local(v.dtype, 0), v.shape) for v in step.leader.operands}
        nest, indices = nest_of(builder, step, self._task_boxes(step), gone | dict(self.places))
        chunks = () if self.chunk is ZERO else (self.chunk,)
        return vector_loops(
            builder,
            replace(nest, reduce_axes=chunks, body=self.partials[step].load(indices), where=TRUE),
        )


def _box(value: Value, boxes: _Boxes) -> tuple[tuple[int, ...], tuple[Expr, ...]]:
    """The shape and corner of the part of `value` that lies in the boxes."""
    spans = [boxes.get(axis, (ZERO, axis.extent)) for axis in value.axes]
    return tuple(length for _, length in spans), tuple(start for start, _ in spans)


def _fill(builder: Builder, area: Area, size: int, value: Expr) -> Block:
    position = builder.var(size)
    return vector_loops(
        builder, Nest(() if position is ZERO else (position,), (area.store(position, value),))
    )
