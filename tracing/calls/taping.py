"""Puts the calls of a program on the tape."""

from __future__ import annotations

import weakref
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
_FROM_NEW_LEAF = refusing(
    "a compiled function has computed it from a leaf that it made and returned; make that leaf outside"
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
    open_ends: Sequence[int] = ()  # those that `autograd.grad` reaches, which may be leaves
    new_leaves: Sequence[int] = ()  # the arguments that it makes leaves of
    leaf_outputs: Sequence[int] = ()
    ignores_no_grad: bool = False
    calls_backward: bool = False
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
    def readers(self) -> list[list[int]]:
        """For each output, the others that are computed from it, or are the same."""
        assert self.computation
        outputs = self.computation.outputs
        reached = reached_by_each(outputs, outputs)
        bit_of = {value: 1 << k for k, value in enumerate(outputs)}
        return [
            [j for j, bits in enumerate(reached) if j != k and bits & bit_of[value]]
            for k, value in enumerate(outputs)
        ]

    @cached_property
    def _reached_by_writes(self) -> list[tuple[int, int]]:
        """Likewise, for each input that is written. What a step by `eg.gradients` writes is constant."""
        assert self.computation
        inputs, updates = self.computation.inputs, self.computation.updates
        written = [k for k, x in enumerate(inputs) if x in updates]
        new = (
            []
            if self.refusal and not self.calls_backward
            else [updates[inputs[k]] for k in written]
        )
        bits = reached_by_each(new, self.sources)
        return list(zip_longest(written, bits, fillvalue=0))

    def begin(
        self, arguments: Arguments, floats: Sequence[float]
    ) -> Callable[[Sequence[Backing]], None] | None:
        """Call this before the program runs, and what it returns, if anything, with the outputs."""
        if self.ends or self.open_ends:
            self._require_ends(arguments)
        for k in self.new_leaves:
            if isinstance(x := arguments.arrays[k], Tensor) and k not in arguments.vertices:
                arguments.vertices[k] = (x.view_ or x.backing).vertex = Leaf()
        given, others = arguments.vertices, (*arguments.captured, *arguments.roots)
        is_off = no_grad_block.get() and not self.ignores_no_grad
        if is_off or not (given or any(map(_vertex, others))):
            return self._give_leaves if self.leaf_outputs else None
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
            if call and len(positions) > 1:
                call.outputs = [weakref.ref(outputs[k].vertex) for k in positions]  # type: ignore[arg-type]
            _spoil(arguments, spoilt)
            self._give_leaves(outputs)

        return finish

    def _give_leaves(self, outputs: Sequence[Backing]) -> None:
        assert self.computation
        for k in self.leaf_outputs:
            for reader in self.readers[k]:
                outputs[reader].vertex = _FROM_NEW_LEAF
        for k in self.leaf_outputs:
            outputs[k].vertex = Leaf()

    def _refuse(self, outputs: Sequence[Backing]) -> None:
        for output in outputs:
            if output.dtype.is_floating_point:
                output.vertex = self.refusal

    def _require_ends(self, arguments: Arguments) -> None:
        count = len(arguments.arrays)
        for k in self.ends:
            if k in arguments.vertices or (k >= count and arguments.captured[k - count].vertex):
                raise outside_history()
        for k in self.open_ends:
            vertex = (
                arguments.vertices.get(k) if k < count else arguments.captured[k - count].vertex
            )
            if vertex and vertex.operation:
                raise outside_history()


def _spoil(arguments: Arguments, positions: Sequence[int]) -> None:
    tensors = [*arguments.arrays, *arguments.captured] if positions else []
    for x in map(tensors.__getitem__, positions):
        root = root_of(x.backing, x.view_) if isinstance(x, Tensor) else x
        root.vertex = root.leaf or _WRITTEN


def outside_history() -> GradientError:
    return GradientError(
        "a gradient inside jit reaches a tensor that was computed outside from one that requires a "
        "gradient; compute it inside too, or .detach() it"
    )


class Call(Operation):
    """One run of a program. Its backward pass computes again whatever it needs of the forward one."""

    outputs: Sequence[
        weakref.ref[Vertex]
    ] = ()  # if there are several, as one may have led to another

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
