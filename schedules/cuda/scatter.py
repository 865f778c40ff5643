"""Scatters: a thread for each term, and atomics. The order of a sum can differ from run to run."""

from __future__ import annotations

from collections.abc import Mapping

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Scatter, Value
from ..loops import Call, Pointer, flattened, let, loop, when
from ..nest import Placement, with_loads
from .builder import MOST_BLOCKS, GpuBuilder, Grid


def scatter_grids(
    builder: GpuBuilder, kernel: Kernel, places: Mapping[Value, Placement]
) -> list[Grid]:
    scatter = kernel.steps[0].leader
    assert isinstance(scatter, Scatter)
    result = places[scatter]
    body, where, *indices = with_loads(scatter.expressions, places, {})
    update = Call(
        f"eg_atomic_{scatter.reducer}",
        (Pointer(result.pointer.buffer, result.address(indices)), body),
    )
    term, digits = flattened(builder, scatter.variables)
    turns = builder.pick(
        "thread_terms", 1, (1, 2, 4, 8) if term.extent > 8 * builder.threads else ()
    )
    block = builder.var(min(ceil_div(term.extent, turns * builder.threads), MOST_BLOCKS))
    at_once = block.extent * builder.threads
    turn = builder.var(ceil_div(term.extent, at_once))
    number = affine.combine((at_once, turn), (builder.threads, block), (1, builder.thread))
    own = let(digits, when(algebra.both(where, algebra.inside(indices, scatter.shape)), [update]))
    own = when(affine.less(number, affine.integer(term.extent)), let({term: number}, own))
    return [builder.grid(block, loop(turn, own))]
