"""Asks for the next block of a contraction's operand while this one is being multiplied.

Packing only waits for memory, and multiplying hardly uses it. So each register tile requests a few
cache lines for every stretch of its depth, and the next copy finds its source in the second cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import Expr
from ..loops import CACHE_LINE, Block, Prefetch, stride
from ..nest import loads
from .packing import Operand

STRETCH = 16  # depths between two rounds of requests


@dataclass(frozen=True)
class Lookahead:
    """The `count` positions of an operand from `start` on, at `shift` depths beyond the tile's own.

    `sharers` tiles divide the requests among them, and this one is number `sharer`.
    """

    operand: Operand
    start: Expr
    count: int
    shift: Expr
    sharer: Expr
    sharers: int

    def requests(self, depth: Expr) -> Block:
        """For the stretch that begins at `depth`."""
        axis, k = self.operand.axis, self.operand.depth
        body: Block = []
        for access in loads(self.operand.expr):
            address, per_line = access.args[0], CACHE_LINE // access.dtype.itemsize
            across, along = stride(address, axis), stride(address, k)
            if access.value.kind != "argument" or loads(address) or not (across and along):
                continue
            # Lines that are neighbours in memory are asked for one after another.
            if along == 1:
                near, far, lines = per_line, across, (self.count, ceil_div(STRETCH, per_line))
            elif across == 1:
                near, far, lines = per_line, along, (STRETCH, ceil_div(self.count, per_line))
            else:
                continue
            at = {axis: self.start, k: affine.plus(depth, self.shift)}
            corner = algebra.substitute(affine.without_mod(address), at)
            runs = ceil_div(lines[0], self.sharers)
            first = affine.floordiv(affine.times(self.sharer, lines[0]), self.sharers)
            # A run that begins within a line has that in common with the run before it.
            corner = affine.combine((1, corner), (far, first), constant=per_line - 1)
            offsets = [far * run + near * line for run in range(runs) for line in range(lines[1])]
            body += [
                Prefetch(access.value, affine.plus(corner, offset), level=2) for offset in offsets
            ]
        return body
