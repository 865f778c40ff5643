"""One nest on the whole GPU. If it has too few outputs to fill that, its terms are split as well."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.kernel import Kernel
from ..loops import flattened, let, when
from ..nest import Nest, nest_of
from ..places import Places
from .builder import GpuBuilder, Grid
from .library import LibraryCall, library_call
from .product import Product
from .spread import Spread, split_terms

_LEAST_SPLIT_DEPTH = 256  # of a contraction
_LEAST_SPLIT_TURNS = 32  # of each thread, in any other reduction
_GRANULE = 64  # of a part's terms: a multiple of every vector and every depth tile


def whole_step(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    return whole_nest(builder, nest_of(builder, kernel.steps[0], {}, places)[0])


def whole_product(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid | LibraryCall]:
    """By the library, if that can take it."""
    nest, _ = nest_of(builder, kernel.steps[0], {}, places)
    if not (roles := nest.contraction) or not (found := library_call(builder, nest, roles)):
        return [*whole_nest(builder, nest)]
    Product(builder, nest, roles, builder.gpu.processors)  # so that a search knows its choices too
    call, rest = found
    builder.label = "rest."
    return [call, *(whole_nest(builder, rest) if rest.stores else ())]


def side_by_side(builder: GpuBuilder, nests: Sequence[Nest]) -> list[Grid]:
    """One launch for small nests that do not read each other, such as those that join partial results."""
    spreads = [Spread(builder, nest, builder.resident_blocks // len(nests)) for nest in nests]
    block, body, first = builder.var(sum(spread.blocks for spread in spreads)), [], 0
    for spread in spreads:
        own, number = builder.var(spread.blocks), affine.plus(block, -first)
        body += when(algebra.inside([number], [own.extent]), let({own: number}, spread.loops(own)))
        first += own.extent
    return [builder.grid(block, body)] if nests else []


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
