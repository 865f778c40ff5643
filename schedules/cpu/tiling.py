"""Chooses tiles that fit a core's cache, and enough tasks for all threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir.kernel import Kernel, Step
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
_VECTOR_GRANULE = 64
_SQUARE = 16  # the side of the widest that is turned in registers
_WORTH_THREADS = 1 << 16  # points, for which an idle thread costs more than to share them out
# Rows a multiple of this apart fall into the same few cache sets, so a walk down a column thrashes.
CONFLICTING_PITCH = 256
_MOST_PARTIAL_BYTES = 256 << 20


def choose_tiling(builder: CpuBuilder, kernel: Kernel) -> Tiling:
    if kernel.is_streamed:
        return _dealt(builder, kernel, _streamed_sizes(builder, kernel))
    threads = builder.threads
    strides = {axis: axis_stride(kernel, axis) for axis in kernel.shared_axes}
    points = max(map(step_points, kernel.steps))
    if (
        threads == 1
        and (len(kernel.steps) == 1 or points <= _TILE_POINTS)
        and points < 16 * _TILE_POINTS
    ):
        return Tiling((), (), (), 1)
    target = builder.pick("tile_points", _TILE_POINTS, (512, 1024, 2048, 4096, 16384, 65536))
    target = max(min(target, points // (4 * threads)), 1)

    parallel: list[Axis] = []
    serial: list[Axis] = []
    blocked: Axis = ()
    block = 1
    order = sorted(strides, key=lambda axis: (-strides[axis], len(reducing_steps(kernel, axis))))
    multiplies = any(step.contraction for step in kernel.steps)
    order.sort(key=lambda axis: has_reuse_along(kernel, axis))
    turns = not multiplies and any(is_transposed(kernel, axis) for axis in order)
    if turns:
        order.sort(key=lambda axis: axis[0].value.slot)  # tensors disagree, so follow the stores
        # An axis that lies within one cache line stays whole, or each task would fetch all the lines.
        order = [a for a in order if least_stride(kernel, a) * a[0].extent >= _SQUARE] or order
    for position, axis in enumerate(order):
        extent, reducing = axis[0].extent, reducing_steps(kernel, axis)
        has_tasks = math.prod(other[0].extent for other in parallel) >= 4 * threads
        if reducing and (_is_too_short(kernel, reducing) or (strides[axis] == 1 and has_tasks)):
            continue
        points //= extent
        granule = _VECTOR_GRANULE if strides[axis] == 1 else 1
        least = granule
        if has_reuse_along(kernel, axis):
            least = builder.pick("block_rows", 64, (16, 24, 32, 48, 64, 96, 128))
        elif reducing and strides[axis] > 1:
            terms = min(
                within_row(kernel, s, s.leader.variables[len(s.leader.shape) :]) for s in reducing
            )
            least = ceil_div(_LEAST_ACCUMULATED_ROWS, terms)
        elif not reducing and strides[axis] > 1 and shares_reads_along(kernel, axis):
            granule, least = 8, 16
        has_rows_further_in = any(strides[other] > 1 for other in order[position + 1 :])
        if has_reuse_along(kernel, axis):
            has_rows_further_in &= reuse_within(kernel, axis, order[:position]) >= 32
        if not (reducing or multiplies) and is_side_of_cells(kernel, axis, order[position + 1 :]):
            granule, least, has_rows_further_in = 4, 16, False
        elif least_stride(kernel, axis) < (_SQUARE if turns else 2) and not has_reuse_along(
            kernel, axis
        ):
            granule, least, has_rows_further_in = _SQUARE, 2 * _SQUARE, False
        if points >= target and (least == 1 or has_rows_further_in):
            (serial if reducing else parallel).append(axis)
            continue
        block = block_size(extent, max(least, target // max(points, 1)), granule)
        tasks = math.prod(other[0].extent for other in (*parallel, *serial))
        block = _evened(builder, kernel, axis, block, points, tasks)
        if strides[axis] > 1 and (flagged := mask_block(kernel, axis)):
            # A tile within one block of a mask has the same flags in all of its rows.
            block = max(size for size in range(1, block * 3 // 2 + 1) if flagged % size == 0)
        blocked, block = (axis, block) if block < extent else ((), 1)
        break

    return _dealt(builder, kernel, Tiling(tuple(parallel), tuple(serial), blocked, block))


def _is_too_short(kernel: Kernel, reducing: Sequence[Step]) -> bool:
    """Whether to join the partial results of these steps would take much of the kernel's time."""
    work = max(step.leader.work for step in kernel.steps)
    return any(
        math.prod(step.leader.extents) < _SHORTEST_SPLIT_REDUCTION
        and work < max(_WORTH_THREADS, _SHORTEST_SPLIT_REDUCTION * step.leader.size)
        for step in reducing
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
