"""Schedule families for CPUs."""

from __future__ import annotations

from collections.abc import Mapping

from ...base.settings import is_verifying
from ...dsl.ir import algebra
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Scatter
from ..choices import Choices
from ..loops import Loops
from ..machine import Cpu
from ..nest import argument_places
from ..verifier import verify_loops
from .builder import CpuBuilder
from .parallel_product import has_enough_tiles, parallel_product
from .rows import row_kernel
from .scatter import scatter_loops

# Waking the other threads costs about as much as this many instructions on single elements.
_LEAST_PARALLEL_WORK = 100_000


def schedule(kernel: Kernel, machine: Cpu, choices: Choices, aliases: Mapping[int, int]) -> Loops:
    """The kernel's loops. `aliases` maps an output's argument number to the input that it overwrites."""
    work = sum(stage.work * (2 + algebra.cost(stage.body)) for stage in kernel.stages)
    default = machine.threads if work >= _LEAST_PARALLEL_WORK else 1
    others = (
        (1, machine.threads) if _LEAST_PARALLEL_WORK / 8 < work < _LEAST_PARALLEL_WORK * 8 else ()
    )
    builder = CpuBuilder(choices, machine, choices.pick("threads", default, others))

    places = argument_places(kernel, aliases)
    step = kernel.steps[0]
    if not step.leader.work:
        family, body = "empty", []
    elif isinstance(step.leader, Scatter):
        family, body = "scatter", scatter_loops(builder, step.leader, places)
    elif len(kernel.steps) == 1 and has_enough_tiles(builder, step):
        family, body = "contraction", parallel_product(builder, step, places)
    else:
        reduces = any(stage.reducer for stage in kernel.stages)
        family, body = "rows" if reduces else "elementwise", row_kernel(builder, kernel, places)
    if is_verifying():
        verify_loops(body)
    return Loops(body, len(kernel.arguments), builder.workspace_bytes, family)
