"""Brings tiles of a contraction's operands into shared memory, some steps ahead of their use."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import TRUE, ZERO, Expr
from ...dsl.ir.operations import Op
from ..loops import Assign, Block, Call, Pointer, lane, let, loop, unrolled, when
from .builder import BARRIER, VECTOR_BYTES, GpuBuilder
from .vectors import accesses_of, contiguity, vector_width

Corner = tuple[Expr, Expr]  # of a tile: its first position along the axis, and its first depth


class Staged:
    """Expressions in `axis` and `depth`, over a tile of `size` by `deep` values of those.

    The tile is laid out as its source is, so that both the loads and the stores run along memory.
    """

    def __init__(
        self,
        builder: GpuBuilder,
        parts: Sequence[Expr],
        axis: Expr,
        depth: Expr,
        size: int,
        deep: int,
        padding: int,
    ) -> None:
        self._builder, self.parts, self.axis, self.depth = builder, parts, axis, depth
        self._accesses = accesses_of(*parts)
        self.along_depth = contiguity(builder, self._accesses, depth) >= contiguity(
            builder, self._accesses, axis
        )
        self.rows, self.columns = (size, deep) if self.along_depth else (deep, size)
        self._pitch = self.columns + padding
        self._size = self.rows * self._pitch
        self._tiles: list[Pointer] = []

    @property
    def nbytes(self) -> int:
        return self._size * sum(part.dtype.itemsize for part in self.parts)

    def allocate(self, copies: int) -> None:
        self._tiles = [self._builder.shared(part.dtype, copies * self._size) for part in self.parts]

    def at(self, part: int, turn: Expr, offset: Expr, depth: Expr) -> Pointer:
        """Where one element is, in the copy of the tile whose turn it is."""
        row, column = (offset, depth) if self.along_depth else (depth, offset)
        address = affine.combine((self._size, turn), (self._pitch, row), (1, column))
        return Pointer(self._tiles[part].buffer, address)

    def turned(self) -> Staged:
        """The same memory, for a product that sums along its axis."""
        other = copy.copy(self)
        other.axis, other.depth, other.along_depth = self.depth, self.axis, not self.along_depth
        return other

    def width(self, most: int) -> int:
        """How many elements a thread can take at a time."""
        inner = self.depth if self.along_depth else self.axis
        return vector_width(self._builder, self._accesses, inner, min(most, self.columns))

    @property
    def is_direct(self) -> bool:
        """Whether it is a plain copy from global memory, 16 bytes at a time, which needs no registers."""
        (part, *others), inner = self.parts, self.depth if self.along_depth else self.axis
        access, wanted = _as_load(part)
        width = VECTOR_BYTES // part.dtype.itemsize
        return (
            not others
            and access.op is Op.LOAD
            and access.value.kind != "shared"
            and inner in access.args[0].free
            and inner not in wanted.free
            and self.width(width) == width
            and self._pitch % width == 0
        )


def _as_load(e: Expr) -> tuple[Expr, Expr]:
    """The load, if `e` is one, and the condition outside which `e` is zero."""
    is_masked = e.op is Op.SELECT and algebra.is_const(e.args[2], 0)
    wanted, e = e.args[:2] if is_masked else (TRUE, e)
    return e, algebra.both(wanted, e.args[1]) if e.op is Op.LOAD else wanted


class Transfer:
    """Each thread's share of a tile. Past the end of either axis, the tile is zero.

    Between `start` and `finish` it is on its way: as an asynchronous copy, or in registers.
    """

    def __init__(self, builder: GpuBuilder, staged: Staged) -> None:
        self._staged, self.is_direct = staged, staged.is_direct
        size = staged.rows * staged.columns
        width = staged.width(VECTOR_BYTES if self.is_direct else max(size // builder.threads, 1))
        self._lanes, self._turn = lane(width), builder.var(ceil_div(size // width, builder.threads))
        number = affine.combine((builder.threads, self._turn), (1, builder.thread))
        self._is_mine = affine.less(number, affine.integer(size // width))
        row, vector = affine.unflatten(number, (staged.rows, staged.columns // width))
        column = affine.combine((width, vector), (1, self._lanes))
        self._offsets = (row, column) if staged.along_depth else (column, row)
        self._held = [builder.local(part.dtype, self._turn.extent * width) for part in staged.parts]
        self._slot = affine.combine((width, self._turn), (1, self._lanes))

    def start(self, turn: Expr, corner: Corner) -> Block:
        staged, first_lane = self._staged, {self._lanes: ZERO}
        positions = map(affine.plus, corner, self._offsets)
        at = dict(zip((staged.axis, staged.depth), positions, strict=True))
        exists = algebra.all_of(affine.less(e, affine.integer(var.extent)) for var, e in at.items())
        exists = algebra.substitute(exists, first_lane)
        if self.is_direct:
            access, wanted = _as_load(staged.parts[0])
            address, wanted = algebra.substitute_all(
                algebra.substitute_all((access.args[0], wanted), at), first_lane
            )
            wanted = algebra.both(exists, wanted)
            source = Pointer(access.value, algebra.select(wanted, address, ZERO))
            to = staged.at(0, turn, *algebra.substitute_all(self._offsets, first_lane))
            return self._each([Call("eg_copy_later", (to, source, wanted))])
        values = algebra.substitute_all(staged.parts, at)
        found = [held.store(self._slot, e) for held, e in zip(self._held, values, strict=True)]
        zeros = [held.store(self._slot, algebra.const(0, held.buffer.dtype)) for held in self._held]
        return self._each(when(exists, [Assign(found)], [Assign(zeros)]))

    def finish(self, turn: Expr) -> Block:
        stores = [
            self._staged.at(part, turn, *self._offsets).store(ZERO, held.load(self._slot))
            for part, held in enumerate(self._held)
        ]
        return [] if self.is_direct else self._each([Assign(stores)])

    def _each(self, body: Block) -> Block:
        return unrolled(self._turn, when(self._is_mine, body))


@dataclass
class Pipeline:
    """Takes `step` from `first` to `stop`, with `copies` of each operand's tile in shared memory.

    Each operand comes with its tile's corner, in terms of `step`. A step in which `is_live` fails is
    neither loaded nor used, and all threads must agree on that.
    """

    builder: GpuBuilder
    operands: Sequence[tuple[Staged, Corner]]
    copies: int
    step: Expr
    first: Expr
    stop: Expr
    is_live: Expr = TRUE

    def __post_init__(self) -> None:
        for staged, _ in self.operands:
            staged.allocate(self.copies)
        self._transfers = [(Transfer(self.builder, s), corner) for s, corner in self.operands]
        self._is_asynchronous = any(transfer.is_direct for transfer, _ in self._transfers)
        self.turn = affine.mod(self.step, self.copies)

    def around(self, use: Block) -> Block:
        """The loop, in which `use` finds its tiles in copy `turn`. It ends with a barrier."""
        step, use, lead = self.step, when(self.is_live, use), self.copies - 1
        if not lead:
            body = [*self._start(step), *self._finish(step), *self._wait(0), *use, BARRIER]
            return loop(step, body, self.first, self.stop)
        early = self.builder.var(lead)
        number, ahead = affine.plus(self.first, early), affine.plus(step, lead)
        # After the barrier, no thread still uses the last step's copy, which is the one to fill next.
        body = [*self._wait(lead - 1), *self._start(ahead), *use, *self._finish(ahead)]
        return [
            *loop(early, self._start(number) + self._finish(number)),
            *loop(step, body, self.first, self.stop),
            BARRIER,
        ]

    def _start(self, number: Expr) -> Block:
        def starts(at: dict[Expr, Expr], turn: Expr) -> Block:
            return [
                statement
                for transfer, (start, depth) in self._transfers
                for statement in transfer.start(
                    turn, (algebra.substitute(start, at), algebra.substitute(depth, at))
                )
            ]

        # Even an empty group is ended, since a wait counts the groups.
        return self._if_any(number, starts) + [Call("eg_end_copies")] * self._is_asynchronous

    def _finish(self, number: Expr) -> Block:
        return self._if_any(
            number, lambda _, turn: [s for one, _ in self._transfers for s in one.finish(turn)]
        )

    def _if_any(self, number: Expr, body: Callable[[dict[Expr, Expr], Expr], Block]) -> Block:
        own = self.builder.var(self.step.extent)
        at, end = {self.step: own}, affine.smaller(self.stop, affine.integer(own.extent))
        live = when(algebra.substitute(self.is_live, at), body(at, affine.mod(own, self.copies)))
        return when(affine.less(number, end), let({own: number}, live))

    def _wait(self, pending: int) -> Block:
        return [*[Call(f"eg_await_copies<{pending}>")] * self._is_asynchronous, BARRIER]
