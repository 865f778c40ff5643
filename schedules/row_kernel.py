"""Runs a kernel's steps together, one tile of their shared axes at a time.

A task, which is a thread on a CPU and a block on a GPU, goes through its tiles in order. Values that
pass between steps live in scratch memory of one tile's size. A step that reduces over a tiled axis
adds each tile's share to a partial result, and finishes after the last tile. Elementwise kernels,
norms, losses, long sums and attention, both ways, are all this one pattern.

A streamed kernel has one more loop, inside each tile, along an axis that it goes through in order.
The steps that reduce over that axis carry their results from one stretch of it to the next.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from ..base.integers import ceil_div
from ..dsl.ir import algebra
from ..dsl.ir.dtypes import DType
from ..dsl.ir.expr import ZERO, Expr
from ..dsl.ir.kernel import Kernel, Step
from ..dsl.ir.operations import Op
from ..dsl.ir.values import Shape, Value, identity_of
from .loops import Block, Builder
from .nest import Nest, accumulator_type_for, combined, filling, finishing, nest_of
from .places import Boxes, Placement, Places, box_of
from .tiling import AxisBoxes, Tiles, Tiling, reducing_steps

B = TypeVar("B", bound=Builder)


class RowKernel(ABC, Generic[B]):
    """A target's subclass supplies the memory and each nest's loops, and launches the tasks.

    What a task carries from one tile to the next is in `partials`, and starts out in `setup`.
    """

    def __init__(self, builder: B, kernel: Kernel, places: Places, tiling: Tiling) -> None:
        self.builder, self.kernel, self.places, self.tiling = builder, kernel, places, tiling
        self.tiles = Tiles(builder, kernel, places, tiling)
        self.setup: Block = []  # runs once in each task, before its first tile
        self.partials: dict[Step, Placement] = {}
        self.opening: Block = []  # runs ahead of the innermost loop, over stretches or strips
        self._carried: dict[Step, Placement] = {}
        self._label = builder.label

    @abstractmethod
    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        """Make room for one tile of a value that passes between steps."""

    @abstractmethod
    def new_partial(self, step: Step, dtype: DType, empty: Expr) -> Placement:
        """Make room for a step's partial result, and have `setup` fill it with `empty`."""

    @abstractmethod
    def nest_loops(self, nest: Nest, starts: AxisBoxes) -> Block:
        """Run a nest on one task, in the tile at `starts`. The next nest must see its results."""

    @property
    @abstractmethod
    def partial_terms(self) -> int:
        """How many tiles a partial result is taken to add up, which decides its precision."""

    def carried_in(self, step: Step, dtype: DType, boxes: Boxes) -> Placement:
        """Make room for a reduction along the streamed axis. That may be its own output."""
        return self.scratch(dtype, *box_of(step.leader, boxes))

    def task(self) -> Block:
        """All the tiles of one task, after their setup."""
        body = self.tiles.each(
            self.sweep if self.tiling.streamed else self.tile
        )  # this adds to the setup
        return self.setup + body

    def sweep(self, starts: AxisBoxes) -> Block:
        """One tile of a streamed kernel: clear what it carries, go along the axis, and store the results."""
        builder, tiling = self.builder, self.tiling
        opening: Block = []
        closing: Block = []
        for step in reducing_steps(self.kernel, tiling.streamed):
            self._name(step, "ends.")
            leader, boxes = step.leader, self.tiles.boxes(step, starts)
            stretches = ceil_div(tiling.streamed[0].extent, tiling.stretch)
            dtype = accumulator_type_for(leader.reducer, leader.element, stretches)
            dtype = leader.dtype if step.contraction else dtype
            shape, corner = box_of(leader, boxes)
            carried = self._carried[step] = self.carried_in(step, dtype, boxes)
            box = list(zip(corner, shape, strict=True))
            clear = filling(builder, carried, identity_of(leader.reducer, dtype), box)
            opening += self.nest_loops(clear, starts)
            if carried is not self.places.get(leader):
                finish = finishing(builder, step, boxes, self.places, carried, ZERO)
                closing += self.nest_loops(finish, starts)
        self.opening = opening
        body = self.tiles.stretches(starts, self._in_strips if tiling.strip else self.tile)
        return opening + body + closing

    def _in_strips(self, starts: AxisBoxes) -> Block:
        self.opening = []
        body = self.tiles.strips(starts, self.tile)  # this adds to the opening
        return self.opening + body

    def tile(self, starts: AxisBoxes) -> Block:
        """Each step in turn, on one tile."""
        builder, kernel = self.builder, self.kernel
        places, body = dict(self.places), []
        scales: dict[Value, Placement] = {}
        for step in kernel.steps:
            self._name(step)
            boxes = self.tiles.boxes(step, starts)
            for stage in step.stages:
                if stage in kernel.passed and (stage not in places or step in self._carried):
                    spent = self._spent(step, stage)
                    places[stage] = (
                        places[spent] if spent else self.scratch(stage.dtype, *box_of(stage, boxes))
                    )
            nest, indices = nest_of(builder, step, boxes, places, kernel.stages)
            if step in self._carried:
                if shift := next((s for s in step.stages if s in kernel.passed), None):
                    # The stretch's own maximum comes first, so that the rest is done for many rows at once.
                    found = scales[shift] = self.scratch(shift.dtype, *box_of(shift, boxes))
                    stores = (found.store(indices, nest.result),)
                    body += self.nest_loops(replace(nest, stores=stores), starts)
                    self._name(step, "move.")
                    nest = _moving(nest, self._carried[step], places[shift], found, indices)
                elif shift := kernel.shifts.get(step.leader):
                    scale = scales[shift].load(indices[: len(shift.shape)])
                    nest = _rescaling(nest, self._carried[step], scale, indices)
                else:
                    nest = nest.accumulating(self._carried[step], indices)
            elif not boxes.keys() <= set(step.leader.axes):  # it reduces over a tiled axis
                nest = nest.accumulating(self._partial(step), indices)
            body += self.nest_loops(nest, starts)
        return body

    def _spent(self, step: Step, stage: Value) -> Value | None:
        """In a streamed kernel, the tile that a step's result can replace, as weights replace scores."""
        kernel = self.kernel
        passed = [own for own in step.stages if own in kernel.passed]
        if not kernel.is_streamed or step.leader.reducer or stage is not passed[0]:
            return None
        later = kernel.steps[kernel.steps.index(step) + 1 :]
        needed = {value for other in later for own in other.stages for value in own.operands}
        for value in (value for own in step.stages for value in own.operands):
            if value in kernel.passed - needed and (value.shape, value.dtype) == (
                stage.shape,
                stage.dtype,
            ):
                return value
        return None

    def _name(self, step: Step, part: str = "") -> None:
        """Tell the choices that follow from those of other steps."""
        steps = self.kernel.steps
        self.builder.label = self._label + (f"step{steps.index(step)}.{part}" if steps[1:] else "")

    def partial_type(self, step: Step) -> DType:
        leader = step.leader
        if step.contraction:
            return leader.dtype
        return accumulator_type_for(leader.reducer, leader.body, self.partial_terms)

    def _partial(self, step: Step) -> Placement:
        if step not in self.partials:
            dtype = self.partial_type(step)
            self.partials[step] = self.new_partial(
                step, dtype, identity_of(step.leader.reducer, dtype)
            )
        return self.partials[step]

    def finishing_nests(self, boxes_of: Callable[[Step], Boxes]) -> Iterator[Nest]:
        """For each partial result, the nest that joins its chunks and runs the rest of its step."""
        self.builder.label = self._label + "finish."
        for step, partial in self.partials.items():
            if partial is not self.places.get(step.leader):
                boxes, chunk = boxes_of(step), self.tiles.chunk
                yield finishing(self.builder, step, boxes, self.places, partial, chunk)


def _moving(
    nest: Nest,
    peak: Placement,
    shift: Placement,
    scale: Placement,
    indices: Sequence[Expr],
) -> Nest:
    """The nest that raises a running maximum, and notes by how much that scales the sums so far.

    `scale` holds the stretch's own maximum until then.
    """
    old = peak.load(indices)
    new = combined(nest.reducer, old, scale.load(indices))
    before, after = (
        next(s.value for s in nest.stores_given(e) if s.buffer is shift.pointer.buffer)
        for e in (old, new)
    )
    factor = algebra.apply(Op.EXP, algebra.apply(Op.SUB, before, after))
    stores = peak.store(indices, new), shift.store(indices, after), scale.store(indices, factor)
    return Nest(nest.axes, stores)


def _rescaling(nest: Nest, total: Placement, scale: Expr, indices: Sequence[Expr]) -> Nest:
    """The nest that scales a running sum, even in rows that get no new terms, and adds to it."""
    old = total.load(indices)
    scale, new = (algebra.cast(e, old.dtype) for e in (scale, nest.result))
    return replace(nest, stores=(total.store(indices, algebra.apply(Op.FMA, old, scale, new)),))
