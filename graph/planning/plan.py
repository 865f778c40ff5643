"""`Plan`: which kernels run, in what order, and on which memory."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from ...dsl.ir.kernel import Kernel
from ...dsl.ir.values import Part, Scan, Shape, Value
from ..choices import DEFAULTS, Regions
from ..computation import Computation
from ..network import Graph, graph_of


@dataclass(frozen=True)
class Limits:
    """What planning must know about a target. The defaults suit a CPU.

    Most say when steps are better left apart. A row is one value of their shared axes.
    """

    row_bytes: int = 96 << 10  # the most that a row may pass between steps
    plenty_of_rows: float = 4096  # with so many, even longer rows are a small part of the whole
    least_rows: int = 8  # to keep the machine busy
    small_work: int = 1 << 14  # a kernel with no more than this could not keep it busy anyway
    columns_at_once: int = 16  # rows that lie side by side in memory count in groups of so many
    reread_bytes: float = math.inf  # of a contraction's operand that every tile goes through
    step_stages: float = math.inf  # each holds registers until the step has stored them all
    group_heights: tuple[int, ...] = (6, 12)  # of a tile of rows that share a routed operand
    small_scan_step: int = 1 << 23  # a scan with no more terms in a step is always one kernel
    scatters_in_scans: bool = True  # a kernel with a loop over time can have a scatter in it
    is_in_kernel: bool = False  # this plan is for the step of such a kernel, and not for a program
    streamed_row: float = 2048  # a product with rows so long is tiled along them too
    streamed_band_row: float = 8192  # likewise, if only a narrow band of them has terms
    stored_bytes: float = 128 << 20  # one so large is streamed, even if it is then computed twice
    has_tensor_cores: bool = False  # they multiply half types, in rows of whole vectors
    batch_bytes: int = 0  # the most new memory for like kernels that share a launch; 0 if none can
    alignment: int = 64  # of each value in the arena
    recomputes_cheap_stages: bool = True  # one more pass over such a stage costs next to nothing
    defers_checks: bool = False  # it cannot stop in the middle of a call to ask the host
    heeds_lengths: bool = False  # its schedules keep within a kernel's `live_shapes`


@dataclass(frozen=True, eq=False)
class Job:
    """A kernel or a scan, with the values that it takes and those that others take from it."""

    task: Kernel | Scan
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    is_beside: bool = False  # it may run at the same time as the job before it
    shifted: Kernel | None = (
        None  # code that does the same, given its reads' addresses plus `offsets`
    )
    offsets: Sequence[int] = ()

    @property
    def code(self) -> Kernel:
        assert isinstance(self.task, Kernel)
        return self.shifted or self.task


@dataclass(eq=False)
class Storage:
    """A stretch of memory. Values that overwrite each other have the same one."""

    nbytes: int
    external: int | None = None  # which of the caller's arrays; None for the arena
    offset: int = 0
    first_use: int = 0
    last_use: int = 0


@dataclass(frozen=True)
class Plan:
    """Run the first `checked_after` jobs, test the checks, run the rest, and then make the copies.

    The passes of `pipeline.py` fill in the fields, from the first to the last.
    """

    computation: Computation
    limits: Limits
    out_of_place: Container[str]  # the keys of kernels that must not overwrite an operand
    regions: Regions = DEFAULTS
    # Of the values in the caller's arrays whose sizes change: their shapes, with lengths.
    live_shapes: Mapping[Value, Shape] = field(default_factory=dict)
    jobs: Sequence[Job] = ()
    checked_after: int = 0
    storage: Mapping[Value, Storage] = field(default_factory=dict)
    arena_bytes: int = 0
    fitted: Sequence[int] = ()  # the caller's arrays that need no room beyond their lengths
    bodies: Mapping[Scan, Plan] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.computation.roots)

    @property
    def batches(self) -> list[range]:
        """The positions of the jobs, with those together that may run at the same time."""
        starts = [k for k, job in enumerate(self.jobs) if not job.is_beside]
        return [range(*ends) for ends in pairwise([*starts, len(self.jobs)])]

    @property
    def copies(self) -> list[tuple[Value, Value]]:
        """`(input, new value)` for the state that could not be written in place."""
        updates = self.computation.updates.items()
        return [(old, new) for old, new in updates if self.storage[old] is not self.storage[new]]

    @property
    def kernels(self) -> list[Kernel]:
        """Every kernel in order; those of a scan appear once."""
        nested = (
            self.bodies[job.task].kernels if isinstance(job.task, Scan) else [job.task]
            for job in self.jobs
        )
        return [kernel for kernels in nested for kernel in kernels]


def live_results(scan: Scan, parts: Sequence[Value]) -> list[int]:
    """The positions of the results that a scan's body must compute: the carries, and what is used."""
    used = {part.position for part in parts if isinstance(part, Part)}
    return sorted(used.union(range(scan.carries)))
