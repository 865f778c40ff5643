"""A kernel that is one contraction. Each thread takes a rectangle of the output and packs for itself."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.contraction import Contraction, find_routing
from ...dsl.ir.expr import FALSE, TRUE, ZERO, Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Stage
from ..loops import Block, let, live_points, load, share
from ..nest import Nest, loads, nest_of, part_of
from ..places import Places, argument_places
from ..ranges import Span, nested, split_limits, tiles
from .builder import CpuBuilder
from .pairs import in_pairs
from .product import Product
from .product_loops import product_loops
from .rows import serial_loops
from .runs import Runs
from .vector import vector_loops
from .winograd import by_winograd

_OUTPUTS_PER_THREAD = 256  # with fewer, threads do better to split the reduction
_SHARED_OUTPUTS_PER_THREAD = 4096  # with fewer, each thread would pack more than it multiplies
# In multiply-adds of one element: what it costs to stream in an element of each operand.
_LEFT_COST, _RIGHT_COST = 6, 12
_JOINING_COST = 64  # of an output that has a share on every thread
_CROSSING_COST = 24  # of an output that another thread reads, as most kernels share out rows
_LEAST_OWN_DEPTH = 256
_SPARE_DEPTH = 32  # the capacity of a batch times a length, over what a short call has
_LEAST_ROWS = 2  # even so few should not each go through the right operand


def is_large_product(builder: CpuBuilder, kernel: Kernel) -> bool:
    """Whether the kernel is one contraction, with enough outputs for every thread."""
    leader = kernel.steps[0].leader
    enough = builder.threads == 1 or leader.size >= builder.threads * _OUTPUTS_PER_THREAD
    if len(kernel.steps) > 1 or not enough or not isinstance(leader, Stage):
        return False
    nest, _ = nest_of(builder, kernel.steps[0], {}, argument_places(kernel, {}))
    return nest.roles(_LEAST_ROWS) is not None


def parallel_product(builder: CpuBuilder, kernel: Kernel, places: Places) -> Block:
    nest, _ = nest_of(builder, kernel.steps[0], {}, places)
    copies, nest = in_pairs(builder, nest)
    plain = partial(_plain_product, builder, nest)
    return copies + (by_winograd(builder, nest, plain) or plain())


def _plain_product(builder: CpuBuilder, nest: Nest) -> Block:
    if not (roles := nest.roles(_LEAST_ROWS)):
        return builder.on_all_threads(ZERO, serial_loops(builder, nest))
    routing = find_routing(roles, loads(nest.body, nest.where))
    runs = routing and Runs(builder, nest, roles, *routing)
    product, roles = (runs.product, runs.roles) if runs else (Product(builder, nest, roles), roles)
    batch_shape = [var.extent for var in roles.batch]
    # Where the products differ in depth, one may have all the work. All threads share each.
    is_uneven = product.depths.stop.free or product.skipped.free.intersection(roles.batch)
    is_shared = bool(is_uneven) and (
        product.m.extent * product.n.extent >= builder.threads * _SHARED_OUTPUTS_PER_THREAD
    )
    parts, time = _partition(builder, product, 1 if is_shared else math.prod(batch_shape))
    if not runs and _splits_depth(builder, product, math.prod(batch_shape), time):
        return _by_depth(builder, nest, roles)
    row_part, column_part = map(builder.var, parts)
    cuts = {part: affine.integer(part.extent) for part in (row_part, column_part)}
    batch = {var: _batch_stop(nest, var) for var in roles.batch}
    task, digits, count = live_points(builder, cuts | batch if is_shared else batch | cuts)
    columns = _part(product.columns, product.tile_columns, column_part, parts[1])
    if runs:
        body = runs.loops(row_part, parts[0], columns)
    else:
        rows = _part(product.rows, product.band, row_part, parts[0])
        if parts[0] > parts[1] == 1 and (few := _has_few_rows(product, parts[0])) is not FALSE:
            own = _part(product.columns, product.tile_columns, row_part, parts[0])
            rows = _chosen(few, Span.of(product.m), rows)
            columns = _chosen(few, own, columns)
        body = product_loops(product, rows if parts[0] > 1 else None, columns)
    return builder.on_all_threads(task, let(digits, body), count=count)


def _batch_stop(nest: Nest, var: Expr) -> Expr:
    others = [other for other in nest.axes if other is not var]
    return affine.larger(split_limits(nest.domain, var, others)[0].stop, ZERO)


def _part(whole: Span, tile: int, part: Expr, parts: int) -> Span:
    count = affine.ceildiv(whole.stop, tile)
    start, stop = (affine.times(end, tile) for end in share(count, part, parts))
    return Span(start, stop, ceil_div(ceil_div(whole.most, tile), parts) * tile)


def _has_few_rows(product: Product, parts: int) -> Expr:
    """Whether this call's rows are so few that threads had better share out the columns."""
    columns = product.n.extent
    if not loads(product.rows.stop) or columns % (parts * product.tile_columns):
        return FALSE
    return affine.less(product.rows.stop, affine.integer(columns * _RIGHT_COST // _LEFT_COST))


def _chosen(condition: Expr, a: Span, b: Span) -> Span:
    start, stop = (
        algebra.select(condition, *ends) for ends in ((a.start, b.start), (a.stop, b.stop))
    )
    return Span(start, stop, max(a.most, b.most))


def _time(rows: int, columns: int) -> int:
    """For one depth of one product."""
    return rows * columns + _LEFT_COST * rows + _RIGHT_COST * columns


def _partition(builder: CpuBuilder, product: Product, batch: int) -> tuple[tuple[int, int], int]:
    """Into how many parts to cut the rows and the columns, and the time that each depth then takes."""
    threads = builder.threads
    cuts = threads // math.gcd(batch, threads)

    def longest(axis: Expr, tile: int, parts: int) -> int:
        return min(ceil_div(ceil_div(axis.extent, tile), parts) * tile, axis.extent)

    def time(row_parts: int, column_parts: int) -> int:
        rows = longest(product.m, product.band, row_parts)
        columns = longest(product.n, product.tile_columns, column_parts)
        crossing = _CROSSING_COST * rows * columns // product.k.extent if column_parts > 1 else 0
        turns = ceil_div(batch * row_parts * column_parts, threads)
        return turns * (_time(rows, columns) + crossing)

    splits = [(parts, cuts // parts) for parts in range(cuts, 0, -1) if cuts % parts == 0]
    best = min((1, 1), *splits, key=lambda split: time(*split))
    row_parts = builder.pick("row_parts", best[0], [parts for parts, _ in splits])
    chosen = best if row_parts == best[0] else (row_parts, cuts // row_parts)
    return chosen, time(*best)


def _splits_depth(builder: CpuBuilder, product: Product, batch: int, time: int) -> bool:
    """Whether it is so short and deep that each thread had better take a share of the terms."""
    threads, rows, columns = builder.threads, product.m.extent, product.n.extent
    # The cost of joining is the same for a call that uses little of the room that its depth has.
    depth = product.k.extent // (_SPARE_DEPTH if loads(product.limited_depths.stop) else 1)
    if (
        threads == 1
        or not product.nest.is_unconditional
        or product.is_thin()
        or depth < 4 * threads * product.depth_granule
    ):
        return False
    own = batch * (_time(rows, columns) * depth // threads + _JOINING_COST * rows * columns)
    # A weight's gradient sums over rows, and each thread has just written its own share of those.
    has_own_terms = (
        not any(operand.runs_along_depth(builder) for operand in (*product.left, *product.right))
        and 3 * batch * rows * columns * product.body.dtype.itemsize <= builder.machine.l2_bytes
        and depth >= _LEAST_OWN_DEPTH * threads
    )
    default = own < time * depth or has_own_terms
    return bool(builder.pick("splits_depth", default, (0, 1) if own < 2 * time * depth else ()))


def _by_depth(builder: CpuBuilder, nest: Nest, roles: Contraction) -> Block:
    """Each thread computes all the outputs from its own terms. Then each joins a share of the outputs."""
    part, shape = builder.var(builder.threads), [var.extent for var in nest.axes]
    size = math.prod(shape)
    shares = builder.scratch(nest.body.dtype, size, part, part.extent)
    store = shares.store(affine.flat_index(nest.axes, shape), nest.result)
    product = Product(builder, replace(nest, stores=(store,)), roles)
    whole = product.limited_depths
    depths = _part(whole, product.depth_granule, part, part.extent) & whole
    body = product_loops(product, depths=depths)

    def join(start: Expr, count: int) -> Block:
        joining = replace(
            nest, reduce_axes=(part,), where=TRUE, body=load(store.buffer, store.address)
        )
        return vector_loops(builder, part_of(builder, joining, nest.axes[0], start, count))

    owner, block = builder.var(builder.threads), ceil_div(shape[0], builder.threads)
    start = affine.times(owner, block)
    joins = tiles(builder, shape[0], block, Span(start, affine.plus(start, 1), 1), join)
    return builder.on_all_threads(part, nested(roles.batch, TRUE, body)) + builder.on_all_threads(
        owner, joins
    )
