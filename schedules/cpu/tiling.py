"""Chooses tiles that fit a core's cache, and enough tasks for all threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir.expr import point_count
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.values import Stage
from ..nest import FEW_ROWS
from ..tiling import (
    Axis,
    Tiling,
    axis_stride,
    block_size,
    has_reuse_along,
    is_side_of_cells,
    is_transposed,
    is_uneven,
    least_stride,
    mask_block,
    reducing_steps,
    reuse_within,
    shares_reads_along,
    step_points,
    streamed_tiling,
    within_row,
)
from .builder import CpuBuilder

_TILE_POINTS = 4096
_SHORTEST_SPLIT_REDUCTION = 32
_LEAST_ACCUMULATED_ROWS = 4  # for each update of a partial result
_LEAST_SIDE = 32  # of a product in one tile
_VECTOR_GRANULE = 64
_SQUARE = 16  # the side of the widest that is turned in registers
_WORTH_THREADS = 1 << 16  # points, for which an idle thread costs more than to share them out
# Rows a multiple of this apart fall into the same few cache sets, so a walk down a column thrashes.
CONFLICTING_PITCH = 256
_MOST_PARTIAL_BYTES = 256 << 20


class _Cut(NamedTuple):
    """A block of an axis is a multiple of `granule`, and has `least` values unless it `may_be_one`."""

    granule: int
    least: int
    may_be_one: bool


def choose_tiling(builder: CpuBuilder, kernel: Kernel) -> Tiling:
    """From the outside in, a tile has one value of each axis, until a block of one makes it small enough."""
    if kernel.is_streamed:
        return _dealt(builder, kernel, _streamed_sizes(builder, kernel))
    threads, points = builder.threads, max(map(step_points, kernel.steps))
    if threads == 1 and (
        points < 16 * _TILE_POINTS if len(kernel.steps) == 1 else points <= _TILE_POINTS
    ):
        return Tiling((), (), (), 1)
    target = builder.pick("tile_points", _TILE_POINTS, (512, 1024, 2048, 4096, 16384, 65536))
    target = max(min(target, points // (4 * threads)), 1)

    parallel: list[Axis] = []
    serial: list[Axis] = []
    blocked: Axis = ()
    block = 1
    for position, axis in enumerate(order := _outermost_first(kernel)):
        extent, reducing = axis[0].extent, reducing_steps(kernel, axis)
        is_contiguous = axis_stride(kernel, axis) == 1
        has_tasks = math.prod(other[0].extent for other in parallel) >= 4 * threads
        if reducing and (_is_too_short(kernel, reducing) or (is_contiguous and has_tasks)):
            continue
        if reducing and _has_outputs_enough(kernel, reducing, order[position + 1 :]):
            continue
        points //= extent
        cut = _cut_of(builder, kernel, axis, order[:position], order[position + 1 :])
        if points >= target and cut.may_be_one:
            (serial if reducing else parallel).append(axis)
            continue
        block = block_size(extent, max(cut.least, target // max(points, 1)), cut.granule)
        tasks = math.prod(other[0].extent for other in (*parallel, *serial))
        block = _evened(builder, kernel, axis, block, points, tasks)
        if axis_stride(kernel, axis) > 1 and (flagged := mask_block(kernel, axis)):
            # A tile within one block of a mask has the same flags in all of its rows.
            block = max(size for size in range(1, block * 3 // 2 + 1) if flagged % size == 0)
        blocked, block = (axis, block) if block < extent else ((), 1)
        break

    return _dealt(builder, kernel, Tiling(tuple(parallel), tuple(serial), blocked, block))


def _multiplies(kernel: Kernel) -> bool:
    """Whether a step is tiled as a product, which one over windows with few rows is not."""
    products = ((step.leader, step.contraction) for step in kernel.steps if step.contraction)
    return any(
        point_count(roles.rows) >= FEW_ROWS or not (isinstance(stage, Stage) and stage.slides)
        for stage, roles in products
    )


def _turns(kernel: Kernel) -> bool:
    return not _multiplies(kernel) and any(is_transposed(kernel, a) for a in kernel.shared_axes)


def _outermost_first(kernel: Kernel) -> list[Axis]:
    """The shared axes that may be cut. A batch of products goes first, as to cut that costs them nothing."""

    def place(axis: Axis) -> tuple[int, ...]:
        reuses, reducing = has_reuse_along(kernel, axis), reducing_steps(kernel, axis)
        return reuses, -axis_stride(kernel, axis), len(reducing)

    order = sorted(kernel.shared_axes, key=place)
    if not _turns(kernel):
        return order
    order.sort(key=lambda axis: axis[0].value.slot)  # tensors disagree, so follow the stores
    # An axis that lies within one cache line stays whole, or each task would fetch all the lines.
    return [a for a in order if least_stride(kernel, a) * a[0].extent >= _SQUARE] or order


def _cut_of(
    builder: CpuBuilder, kernel: Kernel, axis: Axis, outer: Sequence[Axis], inner: Sequence[Axis]
) -> _Cut:
    stride, reducing = axis_stride(kernel, axis), reducing_steps(kernel, axis)
    granule = _VECTOR_GRANULE if stride == 1 else 1
    has_rows_inside = any(axis_stride(kernel, other) > 1 for other in inner)
    if has_reuse_along(kernel, axis):
        least = builder.pick("block_rows", 64, (16, 24, 32, 48, 64, 96, 128))
        return _Cut(
            granule, least, has_rows_inside and reuse_within(kernel, axis, outer) >= _LEAST_SIDE
        )
    if not (reducing or _multiplies(kernel)) and is_side_of_cells(kernel, axis, inner):
        return _Cut(4, 16, may_be_one=False)
    if least_stride(kernel, axis) < (_SQUARE if _turns(kernel) else 2):
        return _Cut(_SQUARE, 2 * _SQUARE, may_be_one=False)
    least = granule
    if reducing and stride > 1:
        terms = min(
            within_row(kernel, s, s.leader.variables[len(s.leader.shape) :]) for s in reducing
        )
        least = ceil_div(_LEAST_ACCUMULATED_ROWS, terms)
    elif stride > 1 and shares_reads_along(kernel, axis):
        granule, least = 8, 16
    if 1 < stride < _VECTOR_GRANULE:  # or threads would share lines of the cache
        return _Cut(granule, max(least, ceil_div(_VECTOR_GRANULE, stride)), may_be_one=False)
    return _Cut(granule, least, least == 1 or has_rows_inside)


def _is_too_short(kernel: Kernel, reducing: Sequence[Step]) -> bool:
    """Whether to join the partial results of these steps would take much of the kernel's time."""
    work = max(step.leader.work for step in kernel.steps)
    return any(
        math.prod(step.leader.extents) < _SHORTEST_SPLIT_REDUCTION
        and work < max(_WORTH_THREADS, _SHORTEST_SPLIT_REDUCTION * step.leader.size)
        for step in reducing
    )


def _has_outputs_enough(kernel: Kernel, reducing: Sequence[Step], inner: Sequence[Axis]) -> bool:
    """Whether tiles can take whole rows of outputs, and so keep their totals in registers."""
    leaders = [step.leader for step in reducing]
    if any(isinstance(own, Stage) and own.slides for own in leaders):
        return False  # neighbours in a row find their windows in the cache, if the terms are few
    return all(leader.size >= _TILE_POINTS for leader in leaders) and any(
        axis_stride(kernel, axis) >= _VECTOR_GRANULE and not reducing_steps(kernel, axis)
        for axis in inner
    )


def _evened(
    builder: CpuBuilder, kernel: Kernel, axis: Axis, block: int, points: int, tasks: int
) -> int:
    """A block of the axis that leaves no thread idle. Each of `tasks` has `points` for each of its values."""
    extent, threads = axis[0].extent, builder.threads
    is_contiguous = axis_stride(kernel, axis) == 1
    # Pieces of such rows fall in few cache sets, and fill the cache as soon as whole ones would.
    is_crowded = is_contiguous and extent % CONFLICTING_PITCH == 0
    if is_crowded and tasks % threads == 0 and points * block > builder.machine.l2_bytes // 8:
        return extent
    if tasks * ceil_div(extent, block) < threads and points * extent >= _WORTH_THREADS:
        return rounded_up(ceil_div(extent * tasks, threads), _SQUARE if is_contiguous else 1)
    return block


def _streamed_sizes(builder: CpuBuilder, kernel: Kernel) -> Tiling:
    """Cut a streamed kernel so that its matrices stay in cache, and each packed operand is used often."""
    tiling = streamed_tiling(kernel)
    outer, inner = tiling.blocked[0].extent, tiling.streamed[0].extent
    rows = outer * math.prod(axis[0].extent for axis in tiling.parallel)
    # The bytes that the products pack for each column.
    packed = sum(
        step.leader.dtype.itemsize * step.leader.work // (rows * inner)
        for step in kernel.steps
        if step.contraction
    )
    # Narrow vectors go over a stretch's rows more often, and so want those in the first cache.
    block, stretch, strip = 256, 256 if packed > 2560 else 2 * builder.machine.vector_bytes, 0
    if mask_block(kernel, tiling.blocked):  # a tile is only skipped if all of its blocks are
        block, stretch = 128, 256
    if tiling.streamed == kernel.shared_axes[-1]:
        # Each stretch packs its columns, for as many rows as leave every thread a few blocks. It also
        # ends each row's reductions, which takes shuffles, and so it is long.
        block = min(max(rows // (8 * builder.threads), 256), 2048)
        stretch = min(max(builder.machine.l2_bytes // max(2 * packed, 1), 256), 1024)
        strip = builder.pick("strip", 64, (24, 32, 48, 96, 128))
    sizes = (64, 128, 256, 512, 1024, 2048)
    return replace(
        tiling,
        block=block_size(outer, builder.pick("block", block, sizes), _VECTOR_GRANULE),
        stretch=block_size(inner, builder.pick("stretch", stretch, sizes), _VECTOR_GRANULE),
        strip=strip,
    )


def has_large_partials(kernel: Kernel, tiling: Tiling) -> bool:
    """Whether the chunks' own copies of the sums over the blocked axis would take too much memory."""
    nbytes = sum(step.leader.nbytes for step in reducing_steps(kernel, tiling.blocked))
    return tiling.chunks > 2 and tiling.chunks * nbytes > _MOST_PARTIAL_BYTES


def _dealt(builder: CpuBuilder, kernel: Kernel, tiling: Tiling) -> Tiling:
    """The tiling with as many chunks as it takes to give all threads the same work."""
    threads = builder.threads
    tasks = math.prod(axis[0].extent for axis in tiling.parallel)
    chunks = (
        1 if tasks >= 8 * threads else min(threads // math.gcd(tasks, threads), tiling.serial_tiles)
    )
    return replace(tiling, chunks=chunks, interleaved=chunks > 1 and is_uneven(kernel))
