"""What is noted outside `jit`, so that `backward()` can go through it later.

A tensor that requires a gradient has a `Vertex`. That points at the operation which made its present
elements, and the operation at the vertices of its inputs. Nothing points forward, so a tape is freed
with its last tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..dsl.ir.dtypes import DType
from ..dsl.views import IndexMap
from ..runtime.device import Device, DeviceArray
from .watched import Watched

_clock = itertools.count()


class Operation:
    """Something that was done to tensors, of which those with None among `inputs` need no gradient."""

    refusal: str | None = None  # why no gradient can pass through it

    def __init__(self, inputs: Sequence[Vertex | None]) -> None:
        self.inputs, self.time = inputs, next(_clock)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class Copy(Operation):
    """`dtype` and `device` are those of the source."""

    def __init__(self, source: Vertex, dtype: DType, device: Device) -> None:
        super().__init__([source])
        self.dtype, self.device = dtype, device


class Reindexing(Operation):
    def __init__(self, source: Vertex, index_map: IndexMap) -> None:
        super().__init__([source])
        self.index_map = index_map


class Overwrite(Operation):
    """`new` took the place of a `part` of `old`."""

    def __init__(self, old: Vertex | None, new: Vertex | None, part: IndexMap) -> None:
        super().__init__([old, new])
        self.part = part


@dataclass(eq=False, slots=True, weakref_slot=True)
class Saved:
    """A tensor's elements as operations have read them. None, once they were overwritten."""

    array: DeviceArray | None


class Vertex:
    """The place where the gradient for one state of one tensor is added up."""

    hooks: tuple[Callable[[Any], Any], ...] = ()
    total: Any = None  # the tensor's `grad`
    retains = False

    def __init__(self, operation: Operation | None = None, position: int = 0) -> None:
        self.operation, self.position = operation, position


class Leaf(Vertex, Watched):
    """The vertex of a tensor that was asked to collect gradients, which it keeps through any write."""

    retains = True
    _is_plain = True

    def __init__(self) -> None:
        vars(self).update(operation=None, hooks=(), total=None)


def refusing(reason: str) -> Vertex:
    """Make a vertex at which `backward()` raises."""
    operation = Operation(())
    operation.refusal = reason
    return Vertex(operation)


def dead_end(inputs: Sequence[Vertex | None]) -> Vertex | None:
    """Find a vertex that refuses gradients, if all of these do.

    It then serves for whatever is computed from them, so `total += loss` builds up no tape.
    """
    found = None
    for vertex in inputs:
        if vertex is not None:
            if vertex.operation is None or not vertex.operation.refusal:
                return None
            found = vertex
    return found


def result_of(operation: Operation) -> Vertex:
    return dead_end(operation.inputs) or Vertex(operation)


def pass_on_retention(old: Vertex | None, new: Vertex | None) -> None:
    """A tensor that is written in place keeps the gradient of its latest state."""
    if old and old.retains:
        old.retains = False
        if new:
            new.retains = True
