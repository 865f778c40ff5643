"""Puts the calls of a program on the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from ...base.errors import GradientError
from ...dsl.ir.values import Value
from ...dsl.views import IndexMap
from ...graph.computation import Computation
from ...graph.unreached import reached_by_each
from ...runtime.device import Device
from ..backing import Backing, root_of
from ..grad_mode import no_grad_block
from ..tape import Leaf, Operation, Saved, Vertex, dead_end, refusing
from ..tensor import Tensor
from ..trace import Trace
from .arguments import Arguments

_vertex = attrgetter("vertex")
_WRITTEN = refusing(
    "a compiled function has written this tensor in place; have it return the tensor instead, or, if "
    "that needs no gradient, write under eg.no_grad()"
)


@dataclass(eq=False)
class Taping:
    """What the tape knows of a program. Its *sources* are its array inputs, and then its `roots`."""

    computation: Computation | None  # a loaded program has none
    arrays: int
    device: Device
    roots: Sequence[Value] = ()  # what it reads through views that may have a vertex of their own
    ends: Sequence[int] = ()  # the inputs, other than leaves, that a `backward()` inside reaches
    refusal: Vertex | None = None  # for all of its results
    trace: Trace | None = None  # if that has gradient rules
    pull_backs: dict[Any, Any] = field(default_factory=dict)

    @property
    def sources(self) -> list[Value]:
        assert self.computation
        return [*self.computation.inputs[: self.arrays], *self.roots]

    @cached_property
    def reached(self) -> list[int]:
        """The sources of each output, as bits. An empty tensor is never read, and counts all the same."""
        assert self.computation
        outputs, sources = self.computation.outputs, self.sources
        empty, every = (
            sum(1 << k for k, x in enumerate(sources) if not x.size),
            2 ** len(sources) - 1,
        )
        return [
            (bits | empty if y.size else every) * y.dtype.is_floating_point
            for y, bits in zip(outputs, reached_by_each(outputs, sources), strict=True)
        ]

    @cached_property
    def _reached_by_writes(self) -> list[tuple[int, int]]:
        """Likewise, for each input that is written. What a step writes is a constant."""
        assert self.computation
        inputs, updates = self.computation.inputs, self.computation.updates
        written = [k for k, x in enumerate(inputs) if x in updates]
        new = [] if self.refusal else [updates[inputs[k]] for k in written]
        bits = reached_by_each(new, self.sources)
        return list(zip_longest(written, bits, fillvalue=0))

    def begin(
        self, arguments: Arguments, floats: Sequence[float]
    ) -> Callable[[Sequence[Backing]], None] | None:
        """Call this before the program runs, and what it returns, if anything, with the outputs."""
        if self.ends:
            self._require_ends(arguments)
        given, others = arguments.vertices, (*arguments.captured, *arguments.roots)
        if no_grad_block.get() or not (given or any(map(_vertex, others))):
            return None
        if self.computation is None:
            return self._refuse
        inputs = [*map(given.get, range(len(arguments.arrays))), *map(_vertex, others)]
        tracked = sum([1 << k for k, vertex in enumerate(inputs) if vertex])
        positions = [k for k, bits in enumerate(self.reached) if bits & tracked]
        spoilt = [
            k
            for k, bits in self._reached_by_writes
            if (bits & tracked or inputs[k]) and type(inputs[k]) is not Leaf
        ]
        end = self.refusal or dead_end(inputs)
        call = Call(self, inputs, arguments, floats) if positions and not end else None

        def finish(outputs: Sequence[Backing]) -> None:
            for k in positions:
                outputs[k].vertex = end or Vertex(call, k)
            _spoil(arguments, spoilt)

        return finish

    def _refuse(self, outputs: Sequence[Backing]) -> None:
        for output in outputs:
            if output.dtype.is_floating_point:
                output.vertex = self.refusal

    def _require_ends(self, arguments: Arguments) -> None:
        count = len(arguments.arrays)
        for k in self.ends:
            if k in arguments.vertices or (k >= count and arguments.captured[k - count].vertex):
                raise outside_history()


def _spoil(arguments: Arguments, positions: Sequence[int]) -> None:
    tensors = [*arguments.arrays, *arguments.captured] if positions else []
    for x in map(tensors.__getitem__, positions):
        root = root_of(x.backing, x.view_) if isinstance(x, Tensor) else x
        root.vertex = root.leaf or _WRITTEN


def outside_history() -> GradientError:
    return GradientError(
        "backward() inside jit reaches a tensor that was computed outside from one that requires a "
        "gradient; compute it inside too, or .detach() it"
    )


class Call(Operation):
    """One run of a program. Its backward pass computes again whatever it needs of the forward one."""

    def __init__(
        self,
        taping: Taping,
        inputs: Sequence[Vertex | None],
        arguments: Arguments,
        floats: Sequence[float],
    ) -> None:
        super().__init__(inputs)
        self.taping, self.floats = taping, floats
        self.given_floats, self.sizes = arguments.floats, arguments.sizes
        self.saved: list[tuple[Saved, IndexMap | None]] = [
            (x.backing.save(), x.view_.to_backing if x.view_ else None)
            if isinstance(x, Tensor)
            else (Saved(backing.array.copy()), None)  # its owner may well reuse it
            for x, backing in zip(arguments.arrays, arguments.backings, strict=True)
        ]
        self.on_host: Sequence[int] = ()
        if not taping.device.is_host:
            backings = [*arguments.backings, *arguments.captured]
            self.on_host = [k for k, backing in enumerate(backings) if backing.device.is_host]
        self.saved += [(backing.save(), None) for backing in arguments.captured]
