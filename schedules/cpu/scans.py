"""A scan on a CPU. Each thread takes tiles through all the steps, or else all threads share each step."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import ZERO, Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.scan_kernel import ScanKernel
from ...dsl.ir.values import Scatter, Shape, Value
from ..loops import Block
from ..nest import Nest, loads, part_of
from ..places import Placement, Places
from ..ranges import SPARE_ROOM, Span, is_limit, tiles
from ..scan_kernel import Blocks, ScanLoops, at_step, choose_blocks, reshaped, task_count, tile_work
from .builder import CpuBuilder, prefetches
from .product import Product
from .product_loops import Setup, product_loops
from .rows import serial_loops

# The carries of a tile. Sweeps over them want the first cache, and contractions want many rows.
_SWEPT_BYTES, _MULTIPLIED_BYTES = 16 << 10, 128 << 10
_VECTOR_GRANULE = 64
_LEAST_SHARED_STEP = (
    200_000  # terms. The threads would spend a smaller step waiting for each other.
)
_LEAST_REUSED_ROWS = 6  # of a tile, if each is to go through all of some large weights
_MOST_PREFETCHED_BYTES = 2 << 10
_FINISHED_BLOCK = 4096

StepLoops = Callable[[CpuBuilder, Kernel, Places], Block]


def scan_loops(
    builder: CpuBuilder, kernel: Kernel, places: Places, on_all_threads: StepLoops
) -> Block:
    """`on_all_threads` schedules one of the body's kernels as if it stood alone."""
    assert isinstance(kernel, ScanKernel)
    scan, threads = kernel.scan, builder.threads
    multiplies = any(step.contraction for step in kernel.steps)
    default = _MULTIPLIED_BYTES if multiplies else _SWEPT_BYTES
    tile_bytes = builder.pick(
        "tile_bytes", default, (default // 4, default // 2, 2 * default, 4 * default)
    )
    blocks = choose_blocks(kernel, tile_bytes, threads, _VECTOR_GRANULE)
    tasks = task_count(blocks) / (SPARE_ROOM if _end_early(kernel, blocks) else 1)

    weights = sum(param.nbytes for param in scan.params[scan.carries + scan.sequences :])
    rows = math.prod(blocks.get(split, split.extent) for split in kernel.splits)
    rereads = weights > builder.machine.l2_bytes and rows < _LEAST_REUSED_ROWS
    is_large = tile_work(kernel, {}) / scan.length >= _LEAST_SHARED_STEP
    shares_steps = threads > 1 and is_large and (4 * tasks < 3 * threads or rereads)
    has_scatter = any(isinstance(stage, Scatter) for stage in kernel.stages)
    if has_scatter or builder.pick("shares_steps", shares_steps, (0, 1) if threads > 1 else ()):
        return _SharedSteps(builder, kernel, places, on_all_threads).task()[1]
    if tasks < threads and _end_early(kernel, blocks):
        blocks = choose_blocks(kernel, tile_bytes, threads * SPARE_ROOM, _VECTOR_GRANULE)
    return _Tiles(builder, kernel, places, blocks).loops()


def _end_early(kernel: ScanKernel, blocks: Blocks) -> bool:
    """Whether some axis that is cut ends at a length, so that only its first tiles have work."""
    return any(
        is_limit(term, split.variables[stage])
        for split in blocks
        for stage in kernel.stages
        for term in (algebra.conjuncts(stage.needed) if stage in split.variables else ())
    )


class _Tiles(ScanLoops[CpuBuilder]):
    def loops(self) -> Block:
        builder = self.builder
        body = builder.on_all_threads(*self.task(), _end_early(self.kernel, self.blocks))
        for nest in self.finishing_nests():
            body += _in_blocks(builder, nest)
        return body

    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        return Placement(self.builder.scratch(dtype, math.prod(shape)), shape, corner)

    def nest_loops(self, nest: Nest) -> Block:
        """Weights that every step multiplies by are packed once, before the first."""
        if not (roles := nest.contraction) or roles.batch:
            return serial_loops(self.builder, nest)
        product = Product(self.builder, nest, roles)
        given = {self.places[value].pointer.buffer for value in self.kernel.inputs}

        def is_constant(e: Expr) -> bool:
            return e.free.isdisjoint(self.times) and given.issuperset(x.value for x in loads(e))

        return product_loops(product, setup=Setup(self.setup, is_constant))

    def before_step(self, kernel: ScanKernel, places: Places, time: Expr) -> Block:
        """A tile's slices of a sequence lie far apart, where the processor does not look ahead."""
        scan, builder = kernel.scan, self.builder
        ahead = builder.pick("prefetch_steps", 2, (0, 1, 2, 4))
        later = affine.plus(time, -ahead if scan.reverse else ahead)
        pairs: list[tuple[Value, Value]] = list(zip(scan.params, scan.inputs, strict=True))
        pairs = pairs[scan.carries :][: scan.sequences]
        parts = zip(kernel.positions, kernel.outputs, strict=True)
        pairs += [(scan.results[k], part) for k, part in parts if k >= scan.carries]
        body: Block = []
        for value, whole in pairs if ahead and self.blocks else ():
            place = at_step(reshaped(places[whole], whole, (scan.length, *value.shape)), later)
            shape, corner = self.box(value)
            if math.prod(shape) * value.dtype.itemsize <= _MOST_PREFETCHED_BYTES:
                element = builder.var(math.prod(shape))
                start = affine.plus(place.pointer.start, place.address(corner))
                body += prefetches([(place.pointer.buffer, affine.plus(start, element))], element)
        return body


class _SharedSteps(ScanLoops[CpuBuilder]):
    def __init__(
        self, builder: CpuBuilder, kernel: ScanKernel, places: Places, on_all_threads: StepLoops
    ) -> None:
        super().__init__(builder, kernel, places, {})
        self._on_all_threads, builder.rereads_stores = on_all_threads, True

    def scratch(self, dtype: DType, shape: Shape, corner: tuple[Expr, ...]) -> Placement:
        return Placement(self.builder.scratch(dtype, math.prod(shape), ZERO, 1), shape)

    def nest_loops(self, nest: Nest) -> Block:
        with self.builder.on_threads(1):
            return serial_loops(self.builder, nest)

    def step_loops(self, kernel: Kernel, places: Places) -> Block:
        return self._on_all_threads(self.builder, kernel, places)


def _in_blocks(builder: CpuBuilder, nest: Nest) -> Block:
    """A nest with at most one axis, on all threads."""
    axis = nest.axes[0] if nest.axes else ZERO

    def block(start: Expr, size: int) -> Block:
        return serial_loops(builder, part_of(builder, nest, axis, start, size))

    task = builder.var(ceil_div(axis.extent, _FINISHED_BLOCK))
    start = affine.times(task, _FINISHED_BLOCK)
    span = Span(start, affine.plus(start, 1), 1)
    return builder.on_all_threads(task, tiles(builder, axis.extent, _FINISHED_BLOCK, span, block))
