"""A kernel that is one contraction. Each thread takes a rectangle of the output and packs for itself."""

from __future__ import annotations

import math

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.contraction import find_routing
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.kernel import Kernel
from ..loops import Block, let, share
from ..nest import Places, loads, nest_of
from ..ranges import Span
from .builder import CpuBuilder
from .pairs import in_pairs
from .product import Product
from .rows import serial_loops
from .runs import Runs

_OUTPUTS_PER_THREAD = 256  # with fewer, threads do better to split the reduction
_SHARED_OUTPUTS_PER_THREAD = 4096  # with fewer, each thread would pack more than it multiplies
# In multiply-adds of one element: what it costs to stream in an element of each operand.
_LEFT_COST, _RIGHT_COST = 6, 12


def is_large_product(builder: CpuBuilder, kernel: Kernel) -> bool:
    """Whether the kernel is one contraction, with enough outputs for every thread."""
    step = kernel.steps[0]
    enough = builder.threads == 1 or step.leader.size >= builder.threads * _OUTPUTS_PER_THREAD
    return len(kernel.steps) == 1 and step.contraction is not None and enough


def parallel_product(builder: CpuBuilder, kernel: Kernel, places: Places) -> Block:
    nest, _ = nest_of(builder, kernel.steps[0], {}, places)
    nest = in_pairs(builder, nest)
    if not (roles := nest.contraction):
        return builder.on_all_threads(ZERO, serial_loops(builder, nest))
    routing = find_routing(roles, loads(nest.body, nest.where))
    runs = routing and Runs(builder, nest, roles, *routing)
    product, roles = (runs.product, runs.roles) if runs else (Product(builder, nest, roles), roles)
    batch_shape = [var.extent for var in roles.batch]
    # Where data decides how deep each product is, one may have all the work. All threads share each.
    is_shared = bool(product.depths.stop.free) and (
        product.m.extent * product.n.extent >= builder.threads * _SHARED_OUTPUTS_PER_THREAD
    )
    parts = _partition(builder, product, 1 if is_shared else math.prod(batch_shape))
    task = builder.var(math.prod((*batch_shape, *parts)))
    if is_shared:
        row_part, column_part, *batch = affine.unflatten(task, (*parts, *batch_shape))
    else:
        *batch, row_part, column_part = affine.unflatten(task, (*batch_shape, *parts))
    columns = _part(product.n, product.tile_columns, column_part, parts[1])
    if runs:
        body = runs.loops(row_part, parts[0], columns)
    else:
        body = product.loops(_part(product.m, product.band, row_part, parts[0]), columns)
    return builder.on_all_threads(task, let(dict(zip(roles.batch, batch, strict=True)), body))


def _part(axis: Expr, tile: int, part: Expr, parts: int) -> Span:
    count = ceil_div(axis.extent, tile)
    start, stop = (affine.times(end, tile) for end in share(count, part, parts))
    return Span(start, stop, ceil_div(count, parts) * tile)


def _partition(builder: CpuBuilder, product: Product, batch: int) -> tuple[int, int]:
    """Into how many parts to cut the rows and the columns."""
    threads = builder.threads
    row_tiles = ceil_div(product.m.extent, product.band)
    column_tiles = ceil_div(product.n.extent, product.tile_columns)
    cuts = threads // math.gcd(batch, threads)

    def time(row_parts: int, column_parts: int) -> int:
        rows = ceil_div(row_tiles, row_parts) * product.band
        columns = ceil_div(column_tiles, column_parts) * product.tile_columns
        rounds = ceil_div(batch * row_parts * column_parts, threads)
        return rounds * (rows * columns + _LEFT_COST * rows + _RIGHT_COST * columns)

    splits = [(parts, cuts // parts) for parts in range(cuts, 0, -1) if cuts % parts == 0]
    best = min((1, 1), *splits, key=lambda split: time(*split))
    row_parts = builder.pick("row_parts", best[0], [parts for parts, _ in splits])
    return best if row_parts == best[0] else (row_parts, cuts // row_parts)
