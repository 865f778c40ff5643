"""Schedule families for CPUs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...base.settings import is_verifying
from ...dsl.ir import algebra
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.scan_kernel import ScanKernel
from ..choices import Choices
from ..families import Family, Schedule, by_first_suited, first_suited, is_empty, reduces, scatters
from ..loops import Block, Statement
from ..machine import Cpu
from ..places import Aliases, Places
from ..scan_kernel import is_scan
from ..verifier import verify_loops
from .builder import CpuBuilder
from .guarding import guarded
from .parallel_product import is_large_product, parallel_product
from .rows import row_kernel
from .scans import scan_loops
from .scatter import scatter_loops

# Waking the other threads costs about as much as this many instructions on single elements.
_LEAST_PARALLEL_WORK = 100_000


def _work(kernel: Kernel) -> int:
    if isinstance(kernel, ScanKernel):
        return sum(_work(leaf) * repeats for leaf, repeats in kernel.leaves())
    return sum(stage.work * (2 + algebra.cost(stage.body)) for stage in kernel.stages)


def _inside_scan(builder: CpuBuilder, kernel: Kernel, places: Places) -> Block:
    """Schedule a part of a scan's step as if it stood alone."""
    with builder.on_threads(builder.threads if _work(kernel) >= _LEAST_PARALLEL_WORK else 1):
        return list(first_suited(FAMILIES, builder, kernel).build(builder, kernel, places))


# A kernel goes to the first of these that suits it.
FAMILIES: list[Family[CpuBuilder, Statement]] = [
    Family("scan", is_scan, partial(scan_loops, on_all_threads=_inside_scan)),
    Family("empty", is_empty, lambda *_: []),
    Family("scatter", scatters, scatter_loops),
    Family("contraction", is_large_product, parallel_product),
    Family("rows", reduces, row_kernel),
    Family("elementwise", lambda *_: True, row_kernel),
]


def schedule(kernel: Kernel, cpu: Cpu, choices: Choices, aliases: Aliases) -> Schedule[Statement]:
    """Choose between one thread and all, and turn the kernel into loops."""
    work = _work(kernel)
    default = cpu.threads if work >= _LEAST_PARALLEL_WORK else 1
    others = (1, cpu.threads) if _LEAST_PARALLEL_WORK / 8 < work < _LEAST_PARALLEL_WORK * 8 else ()
    builder = CpuBuilder(choices, cpu, choices.pick("threads", default, others))
    scheduled = by_first_suited(FAMILIES, builder, kernel, aliases)
    if kernel.live_shapes:
        scheduled = replace(scheduled, body=guarded(scheduled.body))
    if is_verifying():
        verify_loops(scheduled.body)
    return scheduled
