"""What a GPU schedule has to hand out: blocks, their threads, and their shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...base.integers import ceil_div, rounded_up
from ...base.settings import is_verifying
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import Expr
from ..choices import Choices
from ..loops import Block, Buffer, Builder, Call, Pointer, Statement
from ..verifier import verify_loops
from .gpu import Gpu

WARP = 32
VECTOR_BYTES = 16
MOST_BLOCKS = 2**31 - 1
BARRIER: Statement = Call("__syncthreads")


@dataclass(frozen=True)
class Grid:
    """One launch: `body` for each value of `block` and of `thread`."""

    block: Expr
    thread: Expr
    shared_bytes: int
    residents: int  # blocks that share a multiprocessor, and so its registers
    body: Sequence[Statement]


@dataclass
class GpuBuilder(Builder):
    gpu: Gpu
    threads: int  # of a block
    works_in_half: bool  # some contraction of the kernel has a factor in a half type
    most_shared: int = field(default=0, init=False)  # in bytes, so far in this launch
    _shared_in_use: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.thread, self._shared_limit = self.var(self.threads), self.gpu.shared_bytes

    @property
    def shared_left(self) -> int:
        return self._shared_limit - self._shared_in_use

    @contextmanager
    def rarely(self, shared_bytes: int) -> Iterator[None]:
        """For code that hardly ever runs: it gets no more shared memory than this, and is not tuned."""
        choices, self.choices, self._shared_limit = self.choices, Choices(), shared_bytes
        yield
        self.choices, self._shared_limit = choices, self.gpu.shared_bytes

    @property
    def resident_blocks(self) -> int:
        """About as many as it takes to keep the GPU busy."""
        return self.gpu.processors * 1024 // self.threads

    def shared(self, dtype: DType, size: int) -> Pointer:
        pointer = Pointer(Buffer(dtype, size, "shared", self._shared_in_use))
        self._shared_in_use += rounded_up(size * dtype.itemsize, VECTOR_BYTES)
        self.most_shared = max(self.most_shared, self._shared_in_use)
        return pointer

    @contextmanager
    def shared_scope(self) -> Iterator[None]:
        """What is taken inside is free again afterwards. Its last use must come before a barrier."""
        mark = self._shared_in_use
        yield
        self._shared_in_use = mark

    def grid(self, block: Expr, body: Block, most_residents: int = 4) -> Grid:
        # With a second block, one multiplies while the other waits for memory or at a barrier.
        fitting = min(
            self.gpu.blocks_that_fit(self.most_shared),
            ceil_div(block.extent, self.gpu.processors),
            most_residents,
        )
        residents = self.pick("residents", min(fitting, 2), range(1, fitting + 1))
        if is_verifying():
            verify_loops(body, (block, self.thread))
        grid = Grid(block, self.thread, self.most_shared, residents, body)
        assert block.extent <= MOST_BLOCKS and grid.shared_bytes <= self.gpu.shared_bytes
        self._shared_in_use = self.most_shared = 0
        return grid
