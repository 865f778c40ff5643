"""Runs a whole scan in one kernel: each task takes a tile of the carries through all the steps.

The tile is a block along each of the scan's splits. It and all that a step computes live in the task's
scratch. Where a result is a sum across tiles, each tile stores its share, and those are added last.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from ..base.integers import ceil_div
from ..dsl.ir import affine, algebra
from ..dsl.ir.dtypes import DType
from ..dsl.ir.expr import FALSE, TRUE, ZERO, Expr, make
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.lengths import is_ragged
from ..dsl.ir.operations import Op, Reducer
from ..dsl.ir.scan_kernel import ScanKernel, Split
from ..dsl.ir.supplied import supplied
from ..dsl.ir.values import Shape, Sizes, Value
from .loops import Block, Builder, Pointer, flattened, let, loop, when
from .nest import Nest, nest_of
from .places import Boxes, Placement, Places, box_of, with_loads
from .ranges import Span, tiles
from .tiling import block_size

B = TypeVar("B", bound=Builder)
Blocks = Mapping[Split, int]  # a tile's size along each split that is cut

_MOST_REPEATED_WORK = 1.25  # times the whole, as each tile repeats what has no such axis
_MOST_SHARE_BYTES = 256 << 20


def is_scan(builder: object, kernel: Kernel) -> bool:
    return isinstance(kernel, ScanKernel)


def task_count(blocks: Blocks) -> int:
    return math.prod(ceil_div(split.extent, size) for split, size in blocks.items())


def _share_of_tile(value: Value, blocks: Blocks) -> float:
    return math.prod(size / s.extent for s, size in blocks.items() if value in s.variables)


def tile_work(kernel: ScanKernel, blocks: Blocks) -> float:
    """How many terms one tile computes, over all the steps."""
    leaders = ((leaf.steps[0].leader, repeats) for leaf, repeats in kernel.leaves())
    return sum(
        leader.work * repeats * _share_of_tile(leader, blocks) for leader, repeats in leaders
    )


def _share_count(value: Value, blocks: Blocks) -> int:
    return task_count({split: size for split, size in blocks.items() if value in split.partial})


def choose_blocks(kernel: ScanKernel, tile_bytes: int, tasks: int, granule: int) -> Blocks:
    """Cut the splits, outermost first, until a tile's carries fit and there are enough tasks.

    An axis that lies side by side in memory is only cut into multiples of `granule`.
    """
    scan, blocks = kernel.scan, dict[Split, int]()
    carries, whole = scan.params[: scan.carries] or scan.results, tile_work(kernel, {})
    for split in kernel.splits:
        own = [value for value in carries if value in split.variables]
        nbytes = sum(value.nbytes * _share_of_tile(value, blocks) for value in own)
        count = task_count(blocks)
        parts = max(math.ceil(nbytes / tile_bytes), ceil_div(tasks, count))
        if count < 4 * tasks:  # so that each thread gets as many
            parts = next(n for n in range(parts, parts + tasks) if n * count % tasks == 0)
        is_innermost = any(split.variables[value] is value.axes[-1] for value in own)
        size = block_size(
            split.extent, ceil_div(split.extent, parts), granule if is_innermost else 1
        )
        cut = {**blocks, split: size}
        shares = sum(
            part.nbytes * count
            for position, part in zip(kernel.positions, kernel.outputs, strict=True)
            if (count := _share_count(scan.results[position], cut)) > 1
        )
        is_cheap = tile_work(kernel, cut) <= _MOST_REPEATED_WORK * whole * math.prod(
            size / split.extent for split, size in cut.items()
        )
        if size < split.extent and is_cheap and shares <= _MOST_SHARE_BYTES:
            blocks = cut
            if size > 1:
                break
    return blocks


class ScanLoops(ABC, Generic[B]):
    """A target's subclass supplies the memory and each nest's loops, and launches the tasks."""

    def __init__(self, builder: B, kernel: ScanKernel, places: Places, blocks: Blocks) -> None:
        self.builder, self.kernel, self.places, self.blocks = builder, kernel, places, blocks
        self._tile = {s: builder.var(ceil_div(s.extent, size)) for s, size in blocks.items()}
        self.number, self._digits = flattened(builder, list(self._tile.values()))  # of the tile
        self._spans: dict[Split, tuple[Expr, int]] = {}  # of the tile that is being written
        self.times: list[Expr] = []  # the variables of the open loops over time
        self.setup: Block = []  # runs for each tile, before its first step
        self._shares = {
            part: builder.workspace(part.dtype, count * part.size)
            for position, part in zip(kernel.positions, kernel.outputs, strict=True)
            if (count := _share_count(kernel.scan.results[position], blocks)) > 1
        }

    @abstractmethod
    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        """Make room for one tile of a value."""

    @abstractmethod
    def nest_loops(self, nest: Nest) -> Block:
        """Run a nest on one task. The next nest must see its results."""

    def step_loops(self, kernel: Kernel, places: Places) -> Block:
        """Run the tile's part of a kernel that is one step."""
        (step,) = kernel.steps
        boxes = {var: box for stage in step.stages for var, box in self._boxes(stage).items()}
        return self.nest_loops(nest_of(self.builder, step, boxes, places)[0])

    def before_step(self, kernel: ScanKernel, places: Places, time: Expr) -> Block:
        """What a target does at the start of each step, given where the kernel's inputs are."""
        return []

    def task(self) -> tuple[Expr, Block]:
        """The variable that numbers the tiles, and all that is done for one of them."""
        self._spans = {s: (affine.times(self._tile[s], n), n) for s, n in self.blocks.items()}
        ragged = next((s for s, size in self.blocks.items() if s.extent % size), None)
        if ragged is None:
            body = self.whole_tile()
        else:

            def tile(start: Expr, size: int) -> Block:
                self._spans[ragged] = start, size
                return self.whole_tile()

            start, size = self._spans[ragged]
            body = tiles(
                self.builder, ragged.extent, size, Span(start, affine.plus(start, 1), 1), tile
            )
        return self.number, let(self._digits, body)

    def whole_tile(self) -> Block:
        """Take one tile from the first step to the last."""
        kernel, places, self.setup = self.kernel, dict(self.places), []
        for position, part in zip(kernel.positions, kernel.outputs, strict=True):
            if part in self._shares:
                own = [
                    v for s, v in self._tile.items() if kernel.scan.results[position] in s.partial
                ]
                number = affine.flat_index(own, [var.extent for var in own])
                pointer = Pointer(self._shares[part], affine.times(number, part.size))
                places[part] = Placement(pointer, part.shape)
        body = self._scan(kernel, places)  # this adds to the setup
        return self.setup + body

    def _scan(self, kernel: ScanKernel, outer: Places) -> Block:
        scan, count = kernel.scan, kernel.scan.carries
        turn = self.builder.var(scan.length)
        length = _live_length(kernel, outer)
        time = affine.minus(affine.plus(length, -1), turn) if scan.reverse else turn
        places: dict[Value, Placement] = {}
        first: Block = []
        final: list[Placement] = []
        for k, (param, source) in enumerate(zip(scan.params, scan.inputs, strict=True)):
            if k < count:
                memory = self._carry_memory(
                    param, in_place=kernel.overwrites.get(scan.results[k]) is param
                )
                places[param], places[scan.results[k]] = memory(turn), memory(affine.plus(turn, 1))
                final.append(memory(length))
                start = reshaped(outer[source], source, param.shape)
                first += self._copy(param, memory(ZERO), start, self._takes_start(param, source))
            elif k < count + scan.sequences:
                places[param] = at_step(
                    reshaped(outer[source], source, (scan.length, *param.shape)), time
                )
            else:
                places[param] = reshaped(outer[source], source, param.shape)
        parts = dict(zip(kernel.positions, kernel.outputs, strict=True))
        places |= {
            scan.results[k]: at_step(outer[part], time) for k, part in parts.items() if k >= count
        }

        self.times.append(turn)
        body, label = self.before_step(kernel, outer, time), self.builder.label
        for number, inner in enumerate(kernel.body):
            for value in inner.outputs:
                self._place(value, kernel, places)
            self.builder.label = f"{label}step{number}."
            if isinstance(inner, ScanKernel):
                body += self._scan(inner, places)
                self.setup += self._cleared_if_skipped(inner, kernel, places)
            else:
                body += self.step_loops(inner, places)
        self.builder.label = label
        self.times.pop()

        last: Block = []
        for k in (k for k in parts if k < count):
            last += self._copy(scan.params[k], outer[parts[k]], final[k])
        is_needed = places[scan.only_if].load(()) if scan.only_if else TRUE
        return when(is_needed, first + loop(turn, body, stop=length) + last)

    def _cleared_if_skipped(self, inner: ScanKernel, outer: ScanKernel, places: Places) -> Block:
        """Write the parts of a scan that may not run, where a choice reads them.

        Such a read may be a masked load, which on a page that was never touched is slow every time.
        """
        steps = (kernel for kernel in outer.body if not isinstance(kernel, ScanKernel))
        chosen = {value for kernel in steps for value in kernel.inputs}
        return [
            statement
            for part in (inner.outputs if inner.scan.only_if else ())
            if part in chosen and places[part].pointer.start.free.isdisjoint(self.times)
            for statement in self._copy(part, places[part], places[part], FALSE)
        ]

    def _carry_memory(self, carry: Value, in_place: bool) -> Callable[[Expr], Placement]:
        """Where the carry is after so many steps. Unless it is updated in place, two places take turns."""
        shape, corner = self.box(carry)
        sides = 1 if in_place else 2
        both = self.scratch(carry.dtype, (sides, *shape), (ZERO, *corner))
        return lambda steps: at_step(both, affine.mod(steps, sides))

    def _place(self, value: Value, kernel: ScanKernel, places: dict[Value, Placement]) -> None:
        """A value takes the memory of one that it overwrites, if their tiles are alike."""
        heirs = {old: new for new, old in kernel.overwrites.items()}
        last = value
        while last in heirs:  # A result has its place already, and a scatter's base must be there.
            last = heirs[last]
        for other in (last, kernel.overwrites.get(value)):
            if other in places and self.box(other) == self.box(value):
                places[value] = places[other]
                return
        places[value] = self._scratch_for(value)

    def _boxes(self, value: Value) -> Boxes:
        return {s.variables[value]: span for s, span in self._spans.items() if value in s.variables}

    def box(self, value: Value) -> tuple[Shape, tuple[Expr, ...]]:
        """The shape and corner of the tile's part of a value."""
        return box_of(value, self._boxes(value))

    def _scratch_for(self, value: Value) -> Placement:
        return self.scratch(value.dtype, *self.box(value))

    def _takes_start(self, carry: Value, start: Value) -> Expr:
        """Where the tiles hold shares of a carry, its first value goes to only one of them."""
        return algebra.all_of(
            affine.is_zero(tile)
            for split, tile in self._tile.items()
            if carry in split.partial and start not in split.partial
        )

    def _copy(self, like: Value, to: Placement, source: Placement, wanted: Expr = TRUE) -> Block:
        """Copy the tile of a value, or zeros where that is not `wanted`."""
        shape, corner = self.box(like)
        axes = list(map(self.builder.var, shape))
        indices = list(map(affine.plus, corner, axes))
        store = to.store(indices, algebra.masked(wanted, source.load(indices)))
        return self.nest_loops(Nest(tuple(axis for axis in axes if axis is not ZERO), (store,)))

    def finishing_nests(self) -> Iterator[Nest]:
        """For each result that the tiles have shares of, the nest that adds those up."""
        self.builder.label = "finish."
        for part, shares in self._shares.items():
            share, element = map(self.builder.var, (shares.size // part.size, part.size))
            term = Pointer(shares).load(affine.combine((part.size, share), (1, element)))
            result = make(Op.RESULT, (), part.dtype)
            store = self.places[part].pointer.store(element, result)
            axes = () if element is ZERO else (element,)
            yield Nest(axes, (store,), TRUE, Reducer.SUM, (share,), term, TRUE, result)


def _live_length(kernel: ScanKernel, places: Places) -> Expr:
    if not is_ragged(length := kernel.live_length):
        return affine.integer(length)
    sizes = next(value for value in kernel.inputs if isinstance(value, Sizes))
    return affine.larger(with_loads([supplied(length, sizes)], places, {})[0], ZERO)


def at_step(place: Placement, time: Expr) -> Placement:
    """One slice of a sequence."""
    start = affine.combine((1, place.pointer.start), (math.prod(place.shape[1:]), time))
    return Placement(Pointer(place.pointer.buffer, start), place.shape[1:], place.corner[1:])


def reshaped(place: Placement, value: Value, shape: Shape) -> Placement:
    """A scan's input may be the same bytes in another shape."""
    return place if value.shape == shape else replace(place, shape=shape)
