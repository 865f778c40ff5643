"""Decides how a kernel's shared axes are cut into tiles, and the tiles dealt to threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...dsl import affine
from ...dsl.expr import TRUE, Expr
from ...dsl.kernel import Kernel, Step
from ...dsl.values import Stage
from ..loops import Builder

Axis = tuple[Expr, ...]  # a shared axis: its variable in each step

_TILE_POINTS = 4096
_SHORTEST_SPLIT_REDUCTION = 32
_LEAST_ACCUMULATED_ROWS = 4  # for each update of a partial result
_VECTOR_GRANULE = 64


@dataclass(frozen=True)
class Tiling:
    """A tile is one value of each `parallel` and `serial` axis, and `block` values of `blocked`.

    A task is one value of the parallel axes, and one of `chunks` shares of the remaining tiles.
    """

    parallel: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    blocked: Axis
    block: int
    chunks: int = 1
    interleaved: bool = False  # deal tiles in turns, as their work is uneven

    @property
    def blocks(self) -> int:
        return -(-self.blocked[0].extent // self.block) if self.blocked else 1

    @property
    def serial_tiles(self) -> int:
        return self.blocks * math.prod(axis[0].extent for axis in self.serial)


def _reducing_steps(kernel: Kernel, axis: Axis) -> list[Step]:
    return [
        step for step, var in zip(kernel.steps, axis, strict=True) if var not in step.leader.axes
    ]


def _stride(kernel: Kernel, axis: Axis) -> int:
    """The axis's stride in the largest tensor that it runs along."""
    found = [(0, 0)]
    for step, var in zip(kernel.steps, axis, strict=True):
        for access in (
            step.leader.element,
            *(read for stage in step.stages for read in stage.reads),
        ):
            address = affine.without_mod(affine.flat_index(access.args, access.value.shape))
            if c := abs(affine.coefficient(address, var)):
                found.append((access.value.size, c))
    return max(found)[1]


def _has_reuse_along(kernel: Kernel, axis: Axis) -> bool:
    return any(
        step.contraction and (var not in step.contraction.batch)
        for step, var in zip(kernel.steps, axis, strict=True)
    )


def choose_tiling(builder: Builder, kernel: Kernel) -> Tiling:
    threads = builder.threads
    strides = {axis: _stride(kernel, axis) for axis in kernel.shared_axes}
    points = max(
        max(v.size for v in (step.leader, *step.leader.operands))
        if step.contraction
        else step.leader.work
        for step in kernel.steps
    )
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
    order = sorted(strides, key=lambda axis: (-strides[axis], len(_reducing_steps(kernel, axis))))
    for position, axis in enumerate(order):
        extent, reducing = axis[0].extent, _reducing_steps(kernel, axis)
        if reducing:
            is_short = any(
                math.prod(step.leader.extents) < _SHORTEST_SPLIT_REDUCTION for step in reducing
            )
            has_tasks = math.prod(other[0].extent for other in parallel) >= 4 * threads
            if is_short or (strides[axis] == 1 and has_tasks):
                continue
        points //= extent
        granule = _VECTOR_GRANULE if strides[axis] == 1 else 1
        least = granule
        if _has_reuse_along(kernel, axis):
            least = builder.pick("block_rows", 64, (16, 24, 32, 48, 64, 96, 128))
        elif reducing and strides[axis] > 1:
            least = _LEAST_ACCUMULATED_ROWS
        has_rows_further_in = any(strides[other] > 1 for other in order[position + 1 :])
        if points >= target and (least == 1 or has_rows_further_in):
            (serial if reducing else parallel).append(axis)
            continue
        block = _block_size(extent, max(least, target // max(points, 1)), granule)
        blocked, block = (axis, block) if block < extent else ((), 1)
        break

    tiling = Tiling(tuple(parallel), tuple(serial), blocked, block)
    tasks = math.prod(axis[0].extent for axis in parallel)
    chunks = (
        1 if tasks >= 8 * threads else min(threads // math.gcd(tasks, threads), tiling.serial_tiles)
    )
    return Tiling(
        tiling.parallel, tiling.serial, blocked, block, chunks, chunks > 1 and _is_uneven(kernel)
    )


def _block_size(extent: int, wanted: int, granule: int) -> int:
    """A size near the wanted one. One that divides the extent saves compiling a last, shorter tile."""
    if wanted >= extent:
        return extent
    nearby = range(max(wanted * 2 // 3 // granule, 1) * granule, wanted * 3 // 2 + 1, granule)
    dividing = [size for size in nearby if extent % size == 0]
    return min(
        dividing, key=lambda size: abs(size - wanted), default=-(-wanted // granule) * granule
    )


def _is_uneven(kernel: Kernel) -> bool:
    return any(
        s.where is not TRUE or (isinstance(s, Stage) and s.domain is not TRUE)
        for s in kernel.stages
    )
