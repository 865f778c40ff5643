"""Runs a program's forward pass now, and its backward pass once another library has the cotangents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ...base.integers import rounded_up
from ...codegen.backends import backend_for
from ...dsl.ir.expr import collector_paused
from ...dsl.ir.values import Value
from ...graph.computation import Computation
from ...graph.halves import Halves, halves_of, inputs_used
from ...graph.pipeline import rewritten
from ...graph.unreached import reached_by_each
from ...runtime.building import regions_of
from ...runtime.device import Device
from ...runtime.executable import Executable
from ...schedules.records import winners
from .overlaps import Access
from .runner import GraphRunner


class Halving(NamedTuple):
    """Says of a trace that its outputs are some results, and then a gradient for each of the targets."""

    results: int
    smooth: Sequence[int]  # the results that have gradients
    cotangents: Sequence[Value]  # one for each of those
    targets: Sequence[Value]


class Backward(NamedTuple):
    runner: GraphRunner
    inputs: Sequence[
        int
    ]  # those that it takes of the forward's inputs, the cotangents and the kept
    gradients: Sequence[int]  # the targets that it has an output for


class HalvedRunner(GraphRunner):
    """It stands for the `forward` half, whose last outputs lie in one block of `kept_bytes`."""

    def __init__(
        self, computation: Computation, device: Device, accesses: Sequence[Access], halving: Halving
    ) -> None:
        super().__init__(computation, device, accesses)
        self.halving, self._backwards = halving, dict[tuple[bool, ...], Backward]()

    @cached_property
    @collector_paused()
    def _halves(self) -> Halves:
        results, _, cotangents, _ = self.halving
        whole = replace(self.computation, inputs=[*self.computation.inputs, *cotangents])
        machine = self.device.machine
        whole = rewritten(whole, backend_for(machine).limits, regions_of(winners(machine)))
        return halves_of(whole, results, len(cotangents))

    @cached_property
    def forward(self) -> GraphRunner:
        return GraphRunner(self._halves.forward, self.device, self.accesses)

    @cached_property
    def kept_offsets(self) -> list[int]:
        """Where each starts, and last where the block ends."""
        alignment = backend_for(self.device.machine).limits.alignment
        sizes = (rounded_up(value.nbytes, alignment) for value in self._halves.kept)
        return list(accumulate(sizes, initial=0))

    @cached_property
    def inputs_read_later(self) -> list[int]:
        """The positions of the inputs that a backward pass may need as they were."""
        return [k for k in inputs_used(self._halves.backward) if k < len(self.computation.inputs)]

    def backward(self, given: tuple[bool, ...]) -> Backward:
        """For calls that have just these cotangents. A target that none of them reaches gets no gradient."""
        if given not in self._backwards:
            results = [self.computation.outputs[k] for k in self.halving.smooth]
            reached = reached_by_each(results, self.halving.targets)
            live = [bits for bits, is_given in zip(reached, given, strict=True) if is_given]
            gradients = [
                k
                for k, target in enumerate(self.halving.targets)
                if not target.size or any(bits >> k & 1 for bits in live)
            ]
            half = self._halves.given_only(given)
            half = replace(half, outputs=[half.outputs[k] for k in gradients])
            used = inputs_used(half)
            half = replace(half, inputs=[half.inputs[k] for k in used])
            runner = GraphRunner(half, self.device, ())
            self._backwards[given] = Backward(runner, used, gradients)
        return self._backwards[given]

    @property
    def executable(self) -> Executable:
        return self.forward.executable

    @executable.setter
    def executable(self, executable: Executable) -> None:
        self.forward.executable = executable

    @property
    def arena_bytes(self) -> int:
        return self.forward.arena_bytes

    @property
    def array_bytes(self) -> int:
        return super().array_bytes + self.kept_offsets[-1]
