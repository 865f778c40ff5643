"""Schedule families for NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Mapping

from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Scatter
from ..choices import Choices
from ..machine import Gpu
from ..nest import argument_places, nest_of
from .builder import GpuBuilder, Grids
from .multipliers import half_form
from .product import THREADS
from .rows import row_kernel
from .scatter import scatter_grid
from .whole import whole_nest


def _multiplies_halves(step: Step) -> bool:
    body = step.leader.body
    return bool(step.contraction) and body.op is Op.MUL and all(map(half_form, body.args))


def schedule(kernel: Kernel, gpu: Gpu, choices: Choices, aliases: Mapping[int, int]) -> Grids:
    """The kernel's launches. `aliases` maps an output's argument number to the input that it overwrites."""
    builder = GpuBuilder(choices, gpu, THREADS, any(map(_multiplies_halves, kernel.steps)))
    places, step = argument_places(kernel, aliases), kernel.steps[0]
    if not step.leader.work:
        family, grids = "empty", []
    elif isinstance(step.leader, Scatter):
        family, grids = "scatter", [scatter_grid(builder, step.leader, places)]
    elif len(kernel.steps) > 1:
        family, grids = "rows", row_kernel(builder, kernel, places)
    else:
        family = (
            "contraction"
            if step.contraction
            else "reduction"
            if step.leader.reducer
            else "elementwise"
        )
        grids = whole_nest(builder, nest_of(builder, step, {}, places)[0])
    return Grids(grids, len(kernel.arguments), builder.workspace_bytes, family)
