"""Estimates a launch by the roofline: the longest of its arithmetic, its tensor cores and its traffic.

Each is taken at the card's nominal peak, and each byte as crossing the bus once. So the true time is longer.
"""

from __future__ import annotations

from typing import NamedTuple

from ...base.errors import DeviceError
from ...dsl.ir.dtypes import FLOAT32, FLOAT64, DType
from ..estimates import Estimate
from ..loops import Buffer
from ..tally import Tally, tally
from .builder import VECTOR_BYTES, WARP, Grid
from .gpu import Gpu
from .library import LibraryCall
from .multipliers import FRAGMENT

_LAUNCH_SECONDS = 2e-6  # from one kernel of a graph to the next
_OPERATIONS_PER_MULTIPLY = FRAGMENT**3 // WARP  # for each thread, in half a fragment


class _Peaks(NamedTuple):
    """In 10**12 operations, or bytes, a second. The tensor cores' are for dense matrices."""

    tensor: float
    float32: float
    float64: float
    bytes: float
    threads: int  # that a multiprocessor can hold


# NVIDIA's nominal figures, for the cards of `gpu.py`.
_PEAKS = {
    80: _Peaks(312, 19.5, 9.7, 2.04, 2048),  # A100 80GB SXM
    86: _Peaks(155, 38.7, 0.6, 0.77, 1536),  # RTX A6000
    89: _Peaks(362, 91.6, 1.4, 0.86, 1536),  # L40S
    90: _Peaks(989, 67, 34, 3.35, 2048),  # H100 SXM
    100: _Peaks(2250, 75, 37, 8, 2048),  # B200
    120: _Peaks(500, 125, 1.9, 1.79, 1536),  # RTX PRO 6000
}


def estimate(launch: Grid | LibraryCall, gpu: Gpu, tables: int) -> Estimate:
    """For a launch on so many tables of addresses."""
    if not (peaks := _PEAKS.get(gpu.capability)):
        raise DeviceError(
            f"the peaks of sm_{gpu.capability} are not known, so there is no estimate"
        )
    return (
        _of_grid(launch, gpu, peaks, tables)
        if isinstance(launch, Grid)
        else _of_call(launch, peaks)
    )


def _of_call(call: LibraryCall, peaks: _Peaks) -> Estimate:
    rows, columns, depth = call.rows, call.columns, call.depth
    sizes = (call.left, rows * depth), (call.right, depth * columns), (call.output, rows * columns)
    nbytes = sum(
        size * DType(x.dtype).itemsize * (call.batch if x.stride else 1) for x, size in sizes
    )
    operations = 2 * call.batch * rows * columns * depth
    peak = {"float32": peaks.float32, "float64": peaks.float64}.get(call.left.dtype, peaks.tensor)
    seconds = max(operations / peak, nbytes / peaks.bytes) / 1e12
    return Estimate(operations, nbytes, None, seconds + _LAUNCH_SECONDS)


def _of_grid(grid: Grid, gpu: Gpu, peaks: _Peaks, tables: int) -> Estimate:
    counts, blocks = tally(grid.body, (grid.thread, grid.block)), grid.block.extent * tables
    multiplies = sum(n for name, n in counts.calls.items() if name.startswith("eg_multiply"))
    on_tensor_cores, nbytes = multiplies * _OPERATIONS_PER_MULTIPLY, _traffic(counts)
    # A peak counts a multiply-add as two, and any other instruction takes as long.
    ordinary = 2 * counts.instructions[FLOAT32] / peaks.float32
    ordinary += 2 * counts.instructions[FLOAT64] / peaks.float64
    seconds = max(on_tensor_cores / peaks.tensor, ordinary, nbytes / peaks.bytes) / 1e12
    seconds *= tables / min(blocks / gpu.processors, 1)

    # A product takes all the registers that its launch allows it.
    fitting = min(gpu.blocks_that_fit(grid.shared_bytes), peaks.threads // grid.thread.extent)
    resident = min(grid.residents if multiplies else fitting, blocks / gpu.processors)
    operations = on_tensor_cores + counts.instructions.total() + round(counts.multiply_adds)
    occupancy = resident * grid.thread.extent / peaks.threads
    return Estimate(operations * tables, nbytes * tables, occupancy, seconds + _LAUNCH_SECONDS)


def _traffic(counts: Tally) -> int:
    """An element that is used again is taken to be in cache."""

    def nbytes(buffer: Buffer, elements: int) -> int:
        is_global = buffer.kind in ("argument", "workspace")
        return min(elements, buffer.size) * buffer.dtype.itemsize * is_global

    loaded, stored = counts.loaded.copy(), counts.stored.copy()
    for (name, buffer), count in counts.passed.items():
        if name == "eg_copy_later":
            loaded[buffer] += count * VECTOR_BYTES // buffer.dtype.itemsize
        else:  # an atomic
            loaded[buffer] += count
            stored[buffer] += count
    return sum(nbytes(*item) for side in (loaded, stored) for item in side.items())
