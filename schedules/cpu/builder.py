"""What a CPU schedule has to hand out: threads, and scratch memory for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import ZERO, Expr
from ..loops import (
    CACHE_LINE,
    Block,
    Buffer,
    Builder,
    For,
    Pointer,
    Prefetch,
    lane,
    loop,
    share,
    stride,
    turns,
)
from ..machine import Cpu


@dataclass
class CpuBuilder(Builder):
    machine: Cpu
    threads: int
    rereads_stores: bool = False  # what a step takes as input, the same function may have written

    def __post_init__(self) -> None:
        self.thread = self.var(self.threads)

    @contextmanager
    def on_threads(self, count: int) -> Iterator[None]:
        """For a part of the kernel that has its own number of threads."""
        outer = self.threads, self.thread
        self.threads, self.thread = count, self.var(count)
        yield
        self.threads, self.thread = outer

    def scratch(
        self, dtype: DType, size: int, owner: Expr | None = None, owners: int = 0
    ) -> Pointer:
        """`size` elements for each thread, or for each value of `owner`."""
        owner, owners = (self.thread, self.threads) if owner is None else (owner, owners)
        # One more line than needed, so that areas with sizes of a power of two do not collide in cache.
        padded = (rounded_up(size * dtype.itemsize, CACHE_LINE) + CACHE_LINE) // dtype.itemsize
        return Pointer(self.workspace(dtype, padded * owners), affine.times(owner, padded))

    def on_all_threads(
        self, task: Expr, body: Block, in_turns: bool = False, count: Expr | None = None
    ) -> Block:
        """`body` for each value of `task`, up to `count`.

        A thread takes a run of neighbours, for their locality. Tasks of uneven size are dealt `in_turns`,
        as neighbours tend to be alike.
        """
        if in_turns:
            own = turns(self, task, self.thread, body, count)
        else:
            own = loop(task, body, *share(count or task.extent, self.thread, self.threads))
        if self.threads == 1:
            return own
        return [For(self.thread, ZERO, affine.integer(self.threads), own, parallel=True)]


def prefetches(accesses: Iterable[tuple[Buffer, Expr]], var: Expr) -> Block:
    """For each line that the accesses to arguments cover as `var` runs, if they are contiguous in it."""
    return [
        Prefetch(buffer, algebra.substitute(address, {var: affine.integer(offset)}))
        for buffer, address in dict.fromkeys(accesses)
        if buffer.kind == "argument" and var is not ZERO and stride(address, var) == 1
        for offset in range(0, var.extent, CACHE_LINE // buffer.dtype.itemsize)
    ]


def scattered(addresses: Iterable[Expr], axis: Expr, width: int, builder: CpuBuilder) -> int:
    """How many of the addresses a vector of this width, along `axis`, could not reach in one access."""
    vector = affine.combine((width, builder.var(ceil_div(axis.extent, width))), (1, lane(width)))
    steps = (stride(algebra.substitute(a, {axis: vector}), lane(width)) for a in addresses)
    return sum(step not in (0, 1) for step in steps) if width > 1 else 0


def widest(
    addresses: Sequence[Expr], axis: Expr, widths: Iterable[int], builder: CpuBuilder
) -> int:
    """The first of the widths that keeps the most accesses contiguous."""
    return min(widths, key=lambda width: scattered(addresses, axis, width, builder))
