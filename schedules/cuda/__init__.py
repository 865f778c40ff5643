"""Schedule families for NVIDIA GPUs."""

from __future__ import annotations

from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.operations import Op
from ..choices import Choices
from ..families import Family, Schedule, by_first_suited, is_empty, reduces, scatters
from ..places import Aliases
from ..scan_kernel import is_scan
from .builder import GpuBuilder, Grid
from .gpu import Gpu
from .library import LibraryCall
from .multipliers import half_form
from .product import THREADS
from .rows import row_kernel
from .scans import scan_grids
from .scatter import scatter_grids
from .streamed import streamed_grids
from .whole import whole_product, whole_step

# A kernel goes to the first of these that suits it.
FAMILIES: list[Family[GpuBuilder, Grid | LibraryCall]] = [
    Family("scan", is_scan, scan_grids),
    Family("empty", is_empty, lambda *_: []),
    Family("scatter", scatters, scatter_grids),
    Family("streamed", lambda _, kernel: kernel.is_streamed, streamed_grids),
    Family("rows", lambda _, kernel: len(kernel.steps) > 1, row_kernel),
    Family("contraction", lambda _, kernel: bool(kernel.steps[0].contraction), whole_product),
    Family("reduction", reduces, whole_step),
    Family("elementwise", lambda *_: True, whole_step),
]


def _multiplies_halves(step: Step) -> bool:
    body = step.leader.body
    return bool(step.contraction) and body.op is Op.MUL and any(map(half_form, body.args))


def schedule(
    kernel: Kernel, gpu: Gpu, choices: Choices, aliases: Aliases
) -> Schedule[Grid | LibraryCall]:
    """Turn the kernel into launches."""
    builder = GpuBuilder(choices, gpu, THREADS, any(map(_multiplies_halves, kernel.steps)))
    return by_first_suited(FAMILIES, builder, kernel, aliases)
