"""Scatters: a thread for each term, and atomics. The order of a sum can differ from run to run."""

from __future__ import annotations

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.kernel import Kernel
from ..loops import Call, Pointer, flattened, let, loop, when
from ..nest import scatter_terms
from ..places import Places
from .builder import MOST_BLOCKS, GpuBuilder, Grid


def scatter_grids(builder: GpuBuilder, kernel: Kernel, places: Places) -> list[Grid]:
    scatter, body, indices, where = scatter_terms(kernel, places)
    element = Pointer(places[scatter].pointer.buffer, places[scatter].address(indices))
    update = Call(f"eg_atomic_{scatter.reducer}", (element, body))
    term, digits = flattened(builder, scatter.variables)
    turns = builder.pick(
        "thread_terms", 1, (1, 2, 4, 8) if term.extent > 8 * builder.threads else ()
    )
    block = builder.var(min(ceil_div(term.extent, turns * builder.threads), MOST_BLOCKS))
    at_once = block.extent * builder.threads
    turn = builder.var(ceil_div(term.extent, at_once))
    number = affine.combine((at_once, turn), (builder.threads, block), (1, builder.thread))
    own = let(digits, when(where, [update]))
    own = when(affine.less(number, affine.integer(term.extent)), let({term: number}, own))
    return [builder.grid(block, loop(turn, own))]
