"""Contractions: a block stages tiles of the operands in shared memory, and keeps totals in registers.

Any reduction with the index pattern of a matrix product is run this way, whatever its arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.contraction import Contraction
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import TRUE, ZERO, Expr, make, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import identity_of
from ..loops import Assign, Block, flattened, let, loop, when
from ..nest import Nest, combined, loads
from ..places import Placement
from ..ranges import relaxed, span_of, split_blockwise
from .builder import BARRIER, VECTOR_BYTES, GpuBuilder
from .multipliers import FRAGMENT, HALF_PADDING, Multiplier, OrdinaryCores, TensorCores, half_parts
from .spread import Spread, guarded, power_of_two_above
from .staging import Pipeline, Staged

THREADS = FRAGMENT * FRAGMENT
_TILE_SIZES = (16, 32, 64, 128)
_TOTALS_PADDING = 8
_MOST_OPERANDS = 4  # to a side; any more are loaded where they are used


@dataclass(frozen=True)
class _Shape:
    rows: int
    columns: int
    deep: int
    copies: int  # of the staged tiles: all but one are on their way

    def smaller(self) -> _Shape:
        if self.copies > 1:
            return replace(self, copies=self.copies - 1)
        name = max(("deep", "columns", "rows"), key=lambda name: getattr(self, name))
        return replace(self, **{name: getattr(self, name) // 2})


class Product:
    """One contraction, over rows `m`, columns `n` and depth `k`. `blocks` should be kept busy."""

    def __init__(
        self, builder: GpuBuilder, nest: Nest, roles: Contraction, blocks: int = 1
    ) -> None:
        self._builder, self._batch = builder, roles.batch
        (self.m, rows), (self.n, columns), (self.k, depths) = (
            flattened(builder, group) for group in (roles.rows, roles.columns, nest.reduce_axes)
        )
        nest = nest.substituted(rows | columns | depths)
        self._exact = replace(nest, axes=(self.m, self.n), reduce_axes=(self.k,))
        self._nest, factors = self._with_masks_folded()
        self._halves = factors and half_parts(*factors, builder.works_in_half)
        self._operands = (
            self._halves
            or (factors and ([factors[0]], [factors[1]]))
            or (self._operands_along(self.m, self.n), self._operands_along(self.n, self.m))
        )
        shape = self._choose_shape(blocks)
        while self._shared_bytes(shape) > builder.shared_left:
            shape = shape.smaller()
        self._shape = shape
        # Which tile: the batch, and then the tile's row and column.
        self.variables = (
            *roles.batch,
            builder.var(ceil_div(self.m.extent, shape.rows)),
            builder.var(ceil_div(self.n.extent, shape.columns)),
        )
        self.tiles = math.prod(var.extent for var in self.variables)

    def _with_masks_folded(self) -> tuple[Nest, tuple[Expr, Expr] | None]:
        """A sum of products, with each condition on the depth as zeros in one of its two factors."""
        nest, m, n, k = self._exact, self.m, self.n, self.k
        masks = [term for term in algebra.conjuncts(nest.where) if k in term.free]
        # Made by hand, as it holds over all of the depth's own range: the last tile can overhang that.
        exists = make(Op.NONNEGATIVE, (affine.minus(affine.integer(k.extent - 1), k),), BOOL)
        general = replace(nest, where=algebra.both(*masks, exists)), None
        if not (
            nest.reducer is Reducer.SUM
            and nest.body.op is Op.MUL
            and nest.body.dtype.is_floating_point
        ):
            return general
        left, right = sorted(nest.body.args, key=lambda factor: n in factor.free)
        if n in left.free or m in right.free or any({m, n} <= mask.free for mask in masks):
            return general
        left = algebra.masked(algebra.all_of(mask for mask in masks if n not in mask.free), left)
        right = algebra.masked(algebra.all_of(mask for mask in masks if n in mask.free), right)
        if left is right:
            return general
        return replace(nest, body=make(Op.MUL, (left, right), left.dtype), where=TRUE), (
            left,
            right,
        )

    def _operands_along(self, axis: Expr, other: Expr) -> list[Expr]:
        """The largest parts of a term that vary with `axis` and the depth, but not with `other`."""
        nodes = walk(
            self._nest.body, self._nest.where, stop=lambda e: other not in e.free or e.op is Op.LOAD
        )
        found = (e for e in nodes if other not in e.free and {axis, self.k} <= e.free and loads(e))
        return list(found)[:_MOST_OPERANDS]

    def _choose_shape(self, blocks: int) -> _Shape:
        builder, nest = self._builder, self._nest
        is_plain = nest.body.dtype.itemsize <= 4 and sum(map(len, self._operands)) == 2
        most = 128 if is_plain and (self._halves or nest.where is TRUE) else 64
        rows, columns = (
            max(min(power_of_two_above(v.extent), most), FRAGMENT) for v in (self.m, self.n)
        )
        sizes = [[size for size in _TILE_SIZES if size <= limit] for limit in (rows, columns)]
        batch = math.prod(var.extent for var in self._batch)
        # A long depth can be split among blocks instead.
        spare = max(self.k.extent // 1024, 1)
        while max(rows, columns) > 32 and (
            batch * spare * ceil_div(self.m.extent, rows) * ceil_div(self.n.extent, columns)
            < blocks
        ):
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        depths: tuple[int, ...] = (16, 32, 64) if self._halves else (4, 8, 16, 32)
        depths = tuple(d for d in depths if d <= max(power_of_two_above(self.k.extent), depths[0]))
        deep = builder.pick("depth_tile", min(32 if self._halves else 16, depths[-1]), depths)
        rows = builder.pick("tile_rows", rows, sizes[0])
        shape = _Shape(rows, builder.pick("tile_columns", columns, sizes[1]), deep, 1)
        # What goes through registers can only be one step ahead.
        is_direct = all(staged.is_direct for side in self._staged(shape) for staged in side)
        steps = ceil_div(self.k.extent, deep)
        copies = min(steps, 3 if is_direct else 2)
        return replace(shape, copies=builder.pick("buffers", copies, range(1, min(steps, 4) + 1)))

    def _staged(self, shape: _Shape) -> list[list[Staged]]:
        # Ordinary cores read down a column, which an odd length keeps in different banks.
        padding = HALF_PADDING if self._halves else 1
        sides = zip(self._operands, (self.m, self.n), (shape.rows, shape.columns), strict=True)
        return [
            [
                Staged(self._builder, parts, axis, self.k, size, shape.deep, padding)
                for parts in ([operands] if self._halves else [[e] for e in operands])
            ]
            for operands, axis, size in sides
        ]

    def _shared_bytes(self, shape: _Shape) -> int:
        staged = [staged for side in self._staged(shape) for staged in side]
        operands = sum(shape.copies * s.nbytes + VECTOR_BYTES * len(s.parts) for s in staged)
        return max(
            operands,
            shape.rows * (shape.columns + _TOTALS_PADDING) * self._nest.body.dtype.itemsize,
        )

    def tile(self) -> Block:
        """The tile that `variables` name. Every thread of the block must run this."""
        builder, shape = self._builder, self._shape
        sizes = shape.rows, shape.columns
        corner = [
            affine.times(var, size) for var, size in zip(self.variables[-2:], sizes, strict=True)
        ]
        offsets = [builder.var(size) for size in sizes]
        at = dict(zip((self.m, self.n), map(affine.plus, corner, offsets), strict=True))
        exists = algebra.all_of(affine.less(e, affine.integer(var.extent)) for var, e in at.items())
        own = self._exact.substituted(at)
        for term in algebra.conjuncts(exists):
            where, domain = guarded([own.where, own.domain], term)
            own = replace(own, where=where, domain=domain)
        own = replace(own, axes=tuple(offsets), domain=algebra.both(own.domain, exists))

        with builder.shared_scope():
            multiplier, body = self._multiply(corner, own)
        with builder.shared_scope():
            pitch = shape.columns + _TOTALS_PADDING
            totals = Placement(
                builder.shared(self._nest.body.dtype, shape.rows * pitch), (shape.rows, pitch)
            )
            body += [*multiplier.unload(totals), BARRIER]
            body += self._repair(own, totals) + self._write_back(own, totals)
        needed = algebra.both(own.domain, self._flags(self._exact.domain, corner, offsets))
        return when(relaxed(needed, offsets), body)

    def _flags(self, condition: Expr, corner: Sequence[Expr], offsets: Sequence[Expr]) -> Expr:
        """The blockwise conjuncts, in the tile. Where that overhangs, they are those of the last block."""
        flags, _ = split_blockwise(condition, (self.m, self.n, self.k))
        clamped = {
            e: make(Op.MIN, (e, affine.integer(e.hi)), e.dtype)
            for e in walk(flags)
            if e.op is Op.FLOORDIV and not e.free.isdisjoint((self.m, self.n, self.k))
        }
        at = dict(zip((self.m, self.n), map(affine.plus, corner, offsets), strict=True))
        return algebra.substitute(algebra.replace(flags, clamped), at)

    def _multiply(self, corner: list[Expr], own: Nest) -> tuple[Multiplier, Block]:
        builder, shape = self._builder, self._shape
        left, right = self._staged(shape)
        sizes = shape.rows, shape.columns, shape.deep
        multiplier: Multiplier = (
            TensorCores(builder, left[0], right[0], sizes)
            if self._halves
            else OrdinaryCores(builder, self._nest, left, right, sizes)
        )
        step, offset = builder.var(ceil_div(self.k.extent, shape.deep)), builder.var(shape.deep)
        depth, span = affine.times(step, shape.deep), span_of(self.k, own.where, own.axes)
        flags = self._flags(self._exact.where, corner, own.axes)
        flags = algebra.substitute(flags, {self.k: affine.plus(depth, offset)})
        sides = zip((left, right), corner, strict=True)
        pipeline = Pipeline(
            builder,
            [(staged, (start, depth)) for side, start in sides for staged in side],
            shape.copies,
            step,
            affine.floordiv(span.start, shape.deep),
            affine.ceildiv(span.stop, shape.deep),
            relaxed(flags, (*own.axes, offset)),
        )
        use = multiplier.multiply(pipeline.turn, (*corner, depth))
        return multiplier, multiplier.clear() + pipeline.around(use)

    def _repair(self, own: Nest, totals: Placement) -> Block:
        """Sum again, term by term, whatever came out as NaN.

        A masked term is a zero times the other factor, which need not be finite. Nor can an
        infinity be split into parts.
        """
        is_masked = self._nest.where is TRUE and self.k in own.where.free
        if not (is_masked or (self._halves and sum(map(len, self._halves)) > 2)):
            return []
        builder, shape = self._builder, self._shape
        turn = builder.var(shape.rows * shape.columns // builder.threads)
        number = affine.combine((builder.threads, turn), (1, builder.thread))
        total, found = builder.local(own.body.dtype, 1), totals.load(own.axes)
        again: Block = [
            Assign([total.store(ZERO, identity_of(Reducer.SUM, own.body.dtype))]),
            *loop(
                self.k,
                [
                    Assign(
                        [
                            total.store(
                                ZERO, combined(Reducer.SUM, total.load(ZERO), own.body, own.where)
                            )
                        ]
                    )
                ],
            ),
            Assign([totals.store(own.axes, total.load(ZERO))]),
        ]
        is_nan = algebra.negation(algebra.apply(Op.EQ, found, found))
        body = when(is_nan, when(own.domain, again), is_rare=True)
        digits = affine.unflatten(number, (shape.rows, shape.columns))
        return [*loop(turn, let(dict(zip(own.axes, digits, strict=True)), body)), BARRIER]

    def _write_back(self, own: Nest, totals: Placement) -> Block:
        """The rest of the step, with neighbouring threads on neighbouring outputs."""
        has_terms = algebra.all_of(t for t in algebra.conjuncts(own.where) if self.k not in t.free)
        reduced = algebra.select(
            has_terms, totals.load(own.axes), identity_of(own.reducer, own.body.dtype)
        )
        label, self._builder.label = self._builder.label, self._builder.label + "write."
        spread = Spread(
            self._builder,
            Nest(own.axes, own.stores_given(reduced), own.domain),
            granule=math.gcd(self.n.extent, 8),
        )
        self._builder.label = label
        return [*spread.loops(), BARRIER]
