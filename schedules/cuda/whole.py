"""One nest on the whole GPU. If it has too few outputs to fill that, its terms are split as well."""

from __future__ import annotations

from ...base.integers import ceil_div
from ...dsl.ir.kernel import Kernel
from ..loops import flattened, let
from ..nest import Nest, Places, nest_of
from .builder import GpuBuilder, Grid
from .product import Product
from .spread import Spread, split_terms

_LEAST_SPLIT_DEPTH = 256  # of a contraction
_LEAST_SPLIT_TURNS = 16  # of each thread, in any other reduction
_GRANULE = 64  # of a part's terms: a multiple of every vector and every depth tile


def whole_step(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    return whole_nest(builder, nest_of(builder, kernel.steps[0], {}, places)[0])


def whole_nest(builder: GpuBuilder, nest: Nest, may_split: bool = True) -> list[Grid]:
    if roles := nest.contraction:
        wanted = builder.gpu.processors
        product = Product(builder, nest, roles, wanted)
        blocks, most_parts = product.tiles, nest.terms // _LEAST_SPLIT_DEPTH
    else:
        wanted = builder.resident_blocks
        spread = Spread(builder, nest, wanted)
        blocks, most_parts = spread.blocks, nest.terms // (spread.group * _LEAST_SPLIT_TURNS)

    if may_split and most_parts > 1:
        default = min(ceil_div(wanted, blocks), most_parts)
        others = (n for n in (1, 2, 4, 8, 16, 64, 256) if n <= min(most_parts, 4 * default))
        if (parts := builder.pick("parts", default, others)) > 1:
            first, second = split_terms(builder, nest, parts, _GRANULE)
            grids = whole_nest(builder, first, may_split=False)
            builder.label += "join."
            return grids + whole_nest(builder, second, may_split=False)

    if roles:
        block, digits = flattened(builder, product.variables)
        return [builder.grid(block, let(digits, product.tile()))]
    block = builder.var(blocks)
    return [builder.grid(block, spread.loops(block))]
