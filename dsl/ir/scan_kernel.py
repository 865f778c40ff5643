"""A kernel with a sequential axis: a whole scan, whose carries stay in cache from step to step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .expr import Expr, walk
from .fingerprint import fingerprint
from .kernel import Kernel
from .values import Computed, Input, Scan, Value


@dataclass(frozen=True, eq=False)
class Split:
    """An axis along which the parts of a scan never meet, so that each can run through time alone.

    A value that is in neither field is the same for all parts, and each part computes it for itself.
    """

    extent: int
    variables: Mapping[Value, Expr]  # the variable that runs along it, in each value that has one
    partial: frozenset[Value]  # a part holds only its share of these, which add up to the value


@dataclass(frozen=True, eq=False)
class ScanKernel(Kernel):
    """Runs `body` for each step of `scan`. Its `steps` are those of all the kernels in its body.

    `scan` has only the results that are needed, and output `k` is its part at `positions[k]`.
    """

    scan: Scan
    positions: tuple[int, ...]
    body: tuple[Kernel, ...]  # each is one step, or another scan
    overwrites: Mapping[Value, Value]  # whose memory a value takes; for a carry, often its last
    splits: tuple[Split, ...] = ()

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(self.scan.inputs))

    @property
    def live_length(self) -> int:
        """How many steps it takes, which may be a length."""
        return self.scan.live[0] if self.scan.live else self.scan.length

    def leaves(self, repeats: int = 1) -> Iterator[tuple[Kernel, int]]:
        """Each kernel in it that is one step and runs in every call, and how often."""
        for kernel in self.body:
            if isinstance(kernel, ScanKernel):
                if not kernel.scan.only_if:
                    yield from kernel.leaves(repeats * self.scan.length)
            else:
                yield kernel, repeats * self.scan.length

    @property
    def flops(self) -> int:
        return sum(kernel.flops * repeats for kernel, repeats in self.leaves())

    @cached_property
    def key(self) -> str:
        scan = self.scan
        values = (*scan.params, *(value for kernel in self.body for value in kernel.outputs))
        number = {value: k for k, value in enumerate(values)}
        wiring = (
            [(kernel.key, [number[value] for value in kernel.inputs]) for kernel in self.body],
            [number[value] for value in (*scan.results, scan.only_if) if value],
            [(number[new], number[old]) for new, old in self.overwrites.items()],
            [self.inputs.index(value) for value in scan.inputs],
        )
        form = scan.carries, scan.sequences, self.live_length, scan.reverse, self.positions
        return fingerprint(scan.params, (), (wiring, form, *self._numbered_shapes))

    def detached(self) -> Kernel:
        new = {value: Input(shape=value.shape, dtype=value.dtype) for value in self.inputs}
        scan = self.scan.with_operands(new.__getitem__)
        parts: list[Any] = scan.parts()
        return replace(self, scan=scan, outputs=tuple(parts[k] for k in self.positions))

    def __reduce__(self) -> tuple[Any, ...]:
        # With every node listed before its users, pickle never recurses far.
        stages = (stage for stage in self.stages if isinstance(stage, Computed))
        nodes = list(walk(*(e for stage in stages for e in stage.expressions)))
        own = self.scan, self.positions, self.body, self.overwrites, self.splits
        return _unpickled, (nodes, self.steps, self.outputs, (), *own)

    def may_overwrite(self, output: Value, operand: Value) -> bool:
        return False


def _unpickled(_: list[Expr], *fields: Any) -> ScanKernel:
    return ScanKernel(*fields)
