"""The two ways to multiply tiles in shared memory: on ordinary cores, and on tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ...dsl.ir import affine, algebra
from ...dsl.ir.algebra import apply, cast
from ...dsl.ir.dtypes import FLOAT32, INT32, DType
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.operations import Op
from ...dsl.ir.values import identity_of
from ..loops import Assign, Block, Call, Pointer, loop, unrolled, when
from ..nest import Nest, combined
from ..places import Placement
from .builder import WARP, GpuBuilder
from .spread import guarded
from .staging import Staged

HALF_PADDING = 8  # a row that is 16 bytes longer keeps a warp's fragments in different banks
FRAGMENT = 16  # a tensor core takes operands of 16 by 16, and the smallest tile is that too


class Multiplier(Protocol):
    """Keeps a tile of totals in the registers of a block's threads."""

    def clear(self) -> Block: ...

    def multiply(self, turn: Expr, corner: Sequence[Expr]) -> Block:
        """Add the staged tiles' terms. `corner` has their first row, column and depth."""

    def unload(self, totals: Placement) -> Block: ...


class OrdinaryCores:
    """Any arithmetic. A thread has every 16th row and column, so a warp's reads never conflict."""

    def __init__(
        self,
        builder: GpuBuilder,
        nest: Nest,
        left: Sequence[Staged],
        right: Sequence[Staged],
        shape: Sequence[int],
    ) -> None:
        self._builder, self._nest, self._sides, self._deep = builder, nest, (left, right), shape[2]
        self._own = [builder.var(size // FRAGMENT) for size in shape[:2]]
        firsts = affine.unflatten(builder.thread, (FRAGMENT, FRAGMENT))
        self._offsets = [
            affine.combine((FRAGMENT, own), (1, first))
            for own, first in zip(self._own, firsts, strict=True)
        ]
        counts = [var.extent for var in self._own]
        self._totals = builder.local(nest.body.dtype, counts[0] * counts[1])
        self._slot = affine.flat_index(self._own, counts)

    def _each(self, statement: Assign) -> Block:
        return unrolled(self._own[0], unrolled(self._own[1], [statement]))

    def clear(self) -> Block:
        empty = identity_of(self._nest.reducer, self._nest.body.dtype)
        return self._each(Assign([self._totals.store(self._slot, empty)]))

    def multiply(self, turn: Expr, corner: Sequence[Expr]) -> Block:
        builder, nest = self._builder, self._nest
        depth, body, in_registers = builder.var(self._deep), [], {}
        for side, own, offset in zip(self._sides, self._own, self._offsets, strict=True):
            for staged in side:
                held = builder.local(staged.parts[0].dtype, own.extent)
                body += unrolled(
                    own, [Assign([held.store(own, staged.at(0, turn, offset, depth).load(ZERO))])]
                )
                in_registers[staged.parts[0]] = held.load(own)
        positions = map(affine.plus, corner, (*self._offsets, depth))
        at = dict(zip((*nest.axes, *nest.reduce_axes), positions, strict=True))
        term, where = (
            algebra.substitute(algebra.replace(e, in_registers), at)
            for e in (nest.body, nest.where)
        )
        for var, position in at.items():
            term, where = guarded([term, where], affine.less(position, affine.integer(var.extent)))
        total = combined(nest.reducer, self._totals.load(self._slot), term, where)
        return loop(depth, body + self._each(Assign([self._totals.store(self._slot, total)])))

    def unload(self, totals: Placement) -> Block:
        return self._each(Assign([totals.store(self._offsets, self._totals.load(self._slot))]))


def half_form(factor: Expr) -> Expr | None:
    """The factor in a half type, if it is one that was only widened, masked, or both."""
    if factor.op is Op.SELECT and algebra.is_const(factor.args[2], 0):
        inner = half_form(factor.args[1])
        return inner and algebra.masked(factor.args[0], inner)
    is_widened = factor.op is Op.CAST and factor.args[0].dtype.working is not factor.args[0].dtype
    return factor.args[0] if is_widened and factor.dtype is FLOAT32 else None


def half_parts(left: Expr, right: Expr, may_split: bool) -> tuple[list[Expr], list[Expr]] | None:
    """Two factors as sums of half-type parts, or None if tensor cores cannot take them.

    Splitting a float32 into two bfloat16 keeps its range and 16 of its bits. That is enough beside
    half types, as for the weights of attention.
    """
    halves = half_form(left), half_form(right)
    if halves[0] and halves[1] and halves[0].dtype is halves[1].dtype:
        return [halves[0]], [halves[1]]
    if not may_split or left.dtype is not FLOAT32:
        return None

    def parts(factor: Expr, half: Expr | None) -> list[Expr]:
        if half and half.dtype is DType.bfloat16:
            return [half]
        high = cast(factor, DType.bfloat16)
        return [high, cast(apply(Op.SUB, factor, cast(high, FLOAT32)), DType.bfloat16)]

    return parts(left, halves[0]), parts(right, halves[1])


def fragment_at(registers: Pointer, number: Expr) -> Pointer:
    """A thread's share of a fragment of an operand is four registers, of two elements each."""
    return Pointer(registers.buffer, affine.times(number, 4))


def load_fragments(
    builder: GpuBuilder,
    held: Sequence[Pointer],
    staged: Staged,
    is_right: bool,
    turn: Expr,
    offset: Expr,
    depth: Expr,
) -> Block:
    """A warp's fragment of each part of an operand, from this corner in its tile."""
    # Eight lanes name the rows of one 8 by 8 quarter. The left operand's quarters go down the
    # rows first, and the right one's down the depth.
    high, low, row = affine.unflatten(affine.mod(builder.thread, WARP), (2, 2, 8))
    along_axis, along_depth = (high, low) if is_right else (low, high)
    offset = affine.combine((1, offset), (8, along_axis), (int(staged.along_depth), row))
    depth = affine.combine((1, depth), (8, along_depth), (int(not staged.along_depth), row))
    name = "eg_load_fragment" if staged.along_depth else "eg_load_fragment_transposed"
    return [Call(name, (to, staged.at(k, turn, offset, depth))) for k, to in enumerate(held)]


def multiply_fragments(
    totals: Pointer, lefts: Sequence[Pointer], rights: Sequence[Pointer], dtype: DType
) -> Block:
    """Add the parts' products to eight totals: four in a fragment's left half, and four in its right."""
    return [
        Call(
            f"eg_multiply_{dtype}",
            (
                Pointer(totals.buffer, affine.plus(totals.start, 4 * half)),
                left,
                Pointer(right.buffer, affine.plus(right.start, 2 * half)),
            ),
        )
        for i, left in enumerate(lefts)
        for j, right in enumerate(rights)
        if not (i and j)  # the product of the two small parts is below their own rounding
        for half in (0, 1)
    ]


class TensorCores:
    """Sums of products of half types, by `mma.m16n8k16`. Each warp has a rectangle of the tile."""

    def __init__(
        self, builder: GpuBuilder, left: Staged, right: Staged, shape: Sequence[int]
    ) -> None:
        self._builder, self._left, self._right, self._deep = builder, left, right, shape[2]
        fragments, warps = [size // FRAGMENT for size in shape[:2]], [1, 1]
        while warps[0] * warps[1] < builder.threads // WARP and max(fragments) > 1:
            side = int(fragments[1] >= fragments[0])
            fragments[side] //= 2
            warps[side] *= 2
        warp, self._lane = affine.floordiv(builder.thread, WARP), affine.mod(builder.thread, WARP)
        self._has_work = affine.less(warp, affine.integer(warps[0] * warps[1]))
        self._own = [builder.var(count) for count in fragments]
        self._corner = [
            affine.combine((FRAGMENT * own.extent, place), (FRAGMENT, own))
            for own, place in zip(self._own, affine.unflatten(warp, warps), strict=True)
        ]
        self._totals = builder.local(FLOAT32, 8 * fragments[0] * fragments[1])
        self._first = affine.times(affine.flat_index(self._own, fragments), 8)

    def _each(self, body: Block) -> Block:
        return unrolled(self._own[0], unrolled(self._own[1], body))

    def clear(self) -> Block:
        slot = self._builder.var(self._totals.buffer.size)
        return unrolled(slot, [Assign([self._totals.store(slot, algebra.const(0, FLOAT32))])])

    def multiply(self, turn: Expr, corner: Sequence[Expr]) -> Block:
        step = self._builder.var(self._deep // FRAGMENT)
        depth, body, sides = affine.times(step, FRAGMENT), [], []
        for side, staged in enumerate((self._left, self._right)):
            own = self._own[side]
            held = [
                fragment_at(self._builder.local(INT32, 4 * own.extent), own) for _ in staged.parts
            ]
            at = turn, self._corner[side], depth
            body += unrolled(own, load_fragments(self._builder, held, staged, bool(side), *at))
            sides.append(held)
        totals = Pointer(self._totals.buffer, self._first)
        body += self._each(
            multiply_fragments(totals, sides[0], sides[1], self._left.parts[0].dtype)
        )
        return when(self._has_work, unrolled(step, body))

    def unload(self, totals: Placement) -> Block:
        slot = self._builder.var(8)
        half, lower, odd = affine.unflatten(slot, (2, 2, 2))
        quad, member = affine.unflatten(self._lane, (8, 4))
        row = affine.combine((1, self._corner[0]), (8, lower), (1, quad))
        column = affine.combine((1, self._corner[1]), (8, half), (2, member), (1, odd))
        store = totals.store((row, column), self._totals.load(affine.plus(self._first, slot)))
        return when(self._has_work, self._each(unrolled(slot, [Assign([store])])))
