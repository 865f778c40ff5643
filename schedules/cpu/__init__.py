"""Schedule families for CPUs."""

from __future__ import annotations

from collections.abc import Mapping

from ...base.settings import is_verifying
from ...dsl.ir import algebra
from ...dsl.ir.kernel import Kernel
from ..choices import Choices
from ..families import Family, first_suited, is_empty, reduces, scatters
from ..loops import Loops, Statement
from ..machine import Cpu
from ..nest import argument_places
from ..verifier import verify_loops
from .builder import CpuBuilder
from .parallel_product import is_large_product, parallel_product
from .rows import row_kernel
from .scatter import scatter_loops

# Waking the other threads costs about as much as this many instructions on single elements.
_LEAST_PARALLEL_WORK = 100_000

# A kernel goes to the first of these that suits it.
FAMILIES: list[Family[CpuBuilder, Statement]] = [
    Family("empty", is_empty, lambda *_: []),
    Family("scatter", scatters, scatter_loops),
    Family("contraction", is_large_product, parallel_product),
    Family("rows", reduces, row_kernel),
    Family("elementwise", lambda *_: True, row_kernel),
]


def schedule(kernel: Kernel, machine: Cpu, choices: Choices, aliases: Mapping[int, int]) -> Loops:
    """The kernel's loops. `aliases` maps an output's argument number to the input that it overwrites."""
    work = sum(stage.work * (2 + algebra.cost(stage.body)) for stage in kernel.stages)
    default = machine.threads if work >= _LEAST_PARALLEL_WORK else 1
    others = (
        (1, machine.threads) if _LEAST_PARALLEL_WORK / 8 < work < _LEAST_PARALLEL_WORK * 8 else ()
    )
    builder = CpuBuilder(choices, machine, choices.pick("threads", default, others))
    family = first_suited(FAMILIES, builder, kernel)
    body = family.build(builder, kernel, argument_places(kernel, aliases))
    if is_verifying():
        verify_loops(body)
    return Loops(body, len(kernel.arguments), builder.workspace_bytes, family.name)
