"""A batch of products that look their right operand up, as tiles of rows sorted by expert do.

Each run of neighbours that look up the same operand is one tall product, which packs it once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import granule
from ...dsl.ir.contraction import Contraction
from ...dsl.ir.dtypes import INT64
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.operations import Op
from ..loops import Assign, Block, let, loop, when
from ..nest import Nest
from ..ranges import Span, span_of
from .builder import CpuBuilder
from .product import Product
from .product_loops import product_loops


class Runs:
    """The product in which the batch axis `axis` has joined the rows. `lookups` are its loads."""

    def __init__(
        self,
        builder: CpuBuilder,
        nest: Nest,
        roles: Contraction,
        axis: Expr,
        lookups: Sequence[Expr],
    ) -> None:
        self._builder, self._axis, self._lookups = builder, axis, lookups
        self._first = builder.var(axis.extent)  # of the current run
        self._needed = span_of(axis, nest.domain, roles.rows + roles.columns)
        fixed = {e: algebra.substitute(e, {axis: self._first}) for e in lookups}
        body, where = (algebra.replace(e, fixed) for e in (nest.body, nest.where))
        self.roles = replace(
            roles, batch=tuple(v for v in roles.batch if v is not axis), rows=(axis, *roles.rows)
        )
        self.product = product = Product(builder, replace(nest, body=body, where=where), self.roles)
        # No register tile may lie across two runs.
        self._height = product.m.extent // axis.extent
        whole = math.gcd(self._height, granule(product.flags, product.m))
        product.tile_rows = max(n for n in range(1, product.tile_rows + 1) if whole % n == 0)

    def loops(self, part: Expr, parts: int, columns: Span) -> Block:
        """The given columns, for one of several equal parts of the rows that are needed."""
        builder, height, axis = self._builder, self._height, self._axis
        start, stop = (
            affine.floordiv(algebra.apply(Op.MUL, self._needed.stop, affine.plus(part, k)), parts)
            for k in (0, 1)
        )
        own, first = builder.var(axis.extent), builder.local(INT64, 1)
        after = affine.plus(own, 1)
        goes_on = algebra.all_of(
            algebra.apply(Op.EQ, *(algebra.substitute(e, {axis: at}) for at in (own, following)))
            for following in [affine.smaller(after, affine.integer(axis.extent - 1))]
            for e in self._lookups
        )
        most = ceil_div(axis.extent, parts) * height
        rows = Span(affine.times(self._first, height), affine.times(after, height), most)
        run = let({self._first: first.load(ZERO)}, product_loops(self.product, rows, columns))
        run.append(Assign([first.store(ZERO, after)]))
        is_last = algebra.negation(algebra.both(affine.less(after, stop), goes_on))
        return [Assign([first.store(ZERO, start)]), *loop(own, when(is_last, run), start, stop)]
