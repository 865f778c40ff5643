"""Runs a kernel's steps together, one tile of their shared axes at a time.

A task, which is a thread on a CPU and a block on a GPU, goes through its tiles in order. Values that
pass between steps live in scratch memory of one tile's size. A step that reduces over a tiled axis
adds each tile's share to a partial result, and finishes after the last tile. Elementwise kernels,
norms, losses, long sums and attention, both ways, are all this one pattern.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ..dsl.ir.dtypes import DType
from ..dsl.ir.expr import Expr
from ..dsl.ir.kernel import Kernel, Step
from ..dsl.ir.values import Shape, identity_of
from .loops import Block, Builder
from .nest import (
    Boxes,
    Nest,
    Placement,
    Places,
    accumulator_type,
    box_of,
    finishing,
    nest_of,
)
from .tiling import AxisBoxes, Tiles, Tiling

B = TypeVar("B", bound=Builder)


class RowKernel(ABC, Generic[B]):
    """A target's subclass supplies the memory and each nest's loops, and launches the tasks.

    What a task carries from one tile to the next is in `partials`, and starts out in `setup`.
    """

    def __init__(self, builder: B, kernel: Kernel, places: Places, tiling: Tiling) -> None:
        self.builder, self.kernel, self.places, self.tiling = builder, kernel, places, tiling
        self.tiles = Tiles(builder, kernel, tiling)
        self.setup: Block = []  # runs once in each task, before its first tile
        self.partials: dict[Step, Placement] = {}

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

    def task(self) -> Block:
        """All the tiles of one task, after their setup."""
        body = self.tiles.each(self.tile)  # this adds to the setup
        return self.setup + body

    def tile(self, starts: AxisBoxes) -> Block:
        """Each step in turn, on one tile."""
        builder, kernel = self.builder, self.kernel
        places, body = dict(self.places), []
        for position, step in enumerate(kernel.steps):
            builder.label = f"step{position}." if len(kernel.steps) > 1 else ""
            boxes = self.tiles.boxes(step, starts)
            for stage in step.stages:
                if stage in kernel.passed and stage not in places:
                    places[stage] = self.scratch(stage.dtype, *box_of(stage, boxes))
            nest, indices = nest_of(builder, step, boxes, places, kernel.stages)
            if not boxes.keys() <= set(step.leader.axes):  # it reduces over a tiled axis
                nest = nest.accumulating(self._partial(step, nest), indices)
            body += self.nest_loops(nest, starts)
        return body

    def _partial(self, step: Step, nest: Nest) -> Placement:
        if step not in self.partials:
            leader = step.leader
            dtype = leader.dtype if step.contraction else accumulator_type(nest, self.partial_terms)
            self.partials[step] = self.new_partial(step, dtype, identity_of(leader.reducer, dtype))
        return self.partials[step]

    def finishing_nests(self, boxes_of: Callable[[Step], Boxes]) -> Iterator[Nest]:
        """For each partial result, the nest that joins its chunks and runs the rest of its step."""
        self.builder.label = "finish."
        for step, partial in self.partials.items():
            yield finishing(
                self.builder, step, boxes_of(step), self.places, partial, self.tiles.chunk
            )
