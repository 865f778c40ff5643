"""Brings a tile of a contraction's operand into shared memory, by way of registers."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import ZERO, Expr
from ..loops import Assign, Block, Pointer, lane, unrolled, when
from .builder import GpuBuilder
from .vectors import accesses_of, contiguity, vector_width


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

    def at(self, part: int, copy: Expr, offset: Expr, depth: Expr) -> Pointer:
        """Where one element of the tile is."""
        row, column = (offset, depth) if self.along_depth else (depth, offset)
        address = affine.combine((self._size, copy), (self._pitch, row), (1, column))
        return Pointer(self._tiles[part].buffer, address)

    def transfer(self) -> Transfer:
        inner = self.depth if self.along_depth else self.axis
        most = max(min(self.rows * self.columns // self._builder.threads, self.columns), 1)
        return Transfer(
            self, self._builder, vector_width(self._builder, self._accesses, inner, most)
        )


class Transfer:
    """Each thread's share of a tile. It waits in registers while the tile before it is multiplied."""

    def __init__(self, staged: Staged, builder: GpuBuilder, width: int) -> None:
        self._staged, self._lanes = staged, lane(width)
        vectors = staged.rows * staged.columns // width
        self._turn = builder.var(ceil_div(vectors, builder.threads))
        number = affine.combine((builder.threads, self._turn), (1, builder.thread))
        self._is_mine = affine.less(number, affine.integer(vectors))
        row, vector = affine.unflatten(number, (staged.rows, staged.columns // width))
        column = affine.combine((width, vector), (1, self._lanes))
        self._offsets = (row, column) if staged.along_depth else (column, row)
        self._held = [builder.local(part.dtype, self._turn.extent * width) for part in staged.parts]
        self._slot = affine.combine((width, self._turn), (1, self._lanes))

    def fetch(self, start: Expr, depth: Expr) -> Block:
        """Evaluate the tile with this corner. Past the end of either axis it is zero."""
        staged = self._staged
        at = dict(
            zip(
                (staged.axis, staged.depth),
                map(affine.plus, (start, depth), self._offsets),
                strict=True,
            )
        )
        exists = algebra.all_of(affine.less(e, affine.integer(var.extent)) for var, e in at.items())
        exists = algebra.both(algebra.substitute(exists, {self._lanes: ZERO}), self._is_mine)
        values = algebra.substitute_all(staged.parts, at)
        found = Assign(
            [held.store(self._slot, e) for held, e in zip(self._held, values, strict=True)]
        )
        zeros = Assign(
            [held.store(self._slot, algebra.const(0, held.buffer.dtype)) for held in self._held]
        )
        return unrolled(self._turn, when(exists, [found], [zeros]))

    def commit(self, copy: Expr) -> Block:
        stores = [
            self._staged.at(part, copy, *self._offsets).store(ZERO, held.load(self._slot))
            for part, held in enumerate(self._held)
        ]
        return unrolled(self._turn, when(self._is_mine, [Assign(stores)]))
