"""What a tensor and all its views point at, and the views."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Protocol

from ..dsl.ir.dtypes import DType
from ..dsl.ir.values import Shape, Value
from ..dsl.views import IndexMap
from ..runtime.cpu import CPU
from ..runtime.device import Device, DeviceArray
from .tape import Leaf, Reindexing, Saved, Vertex, pass_on_retention, result_of

_ALWAYS_KEPT_BYTES = 4096  # such as a generator's state

# Held while a backing follows a program, and by a call that assigns to such a one, so that it stays put.
moving = threading.RLock()
os.register_at_fork(
    before=moving.acquire, after_in_parent=moving.release, after_in_child=moving.release
)


class Recording(Protocol):
    """All that a tensor needs to know of the trace that made it."""

    device: Device


@dataclass(eq=False, slots=True)
class Backing:
    """The identity of a tensor's elements, which stays the same when they are replaced or moved.

    A real tensor's has `memory`, and that of a tensor made in a trace has a `value` of that `trace`.
    The stand-in for an argument has neither: each call brings its own memory.
    """

    shape: Shape
    dtype: DType
    device: Device = CPU
    memory: DeviceArray | None = None
    is_exported: bool = False  # through DLPack, so another library's array may be this memory
    follows_program: bool = False  # it has no say in where a program runs, and moves there
    is_unreached: bool = False  # it is the gradient of something that the loss did not use
    has_parameter: bool = False
    trace: Recording | None = None
    value: Value | None = None
    vertex: Vertex | None = None
    former: Leaf | None = None  # its leaf, while it requires no gradient
    saved: weakref.ref[Saved] | None = None

    @classmethod
    def of(cls, array: DeviceArray, is_exported: bool = False) -> Backing:
        return cls(array.shape, array.dtype, array.device, array, is_exported)

    @property
    def array(self) -> DeviceArray:
        """The memory of a tensor that is known to be real."""
        assert self.memory is not None
        return self.memory

    @property
    def kind(self) -> object:
        """All that a trace knows of it."""
        return self.shape, self.dtype, self.follows_program or self.device, self.is_unreached

    @property
    def leaf(self) -> Leaf | None:
        return self.vertex if type(self.vertex) is Leaf else None

    @property
    def has_vertex(self) -> bool:
        return self.vertex is not None

    def save(self) -> Saved:
        """Lend the present elements to the tape."""
        if not (saved := self.saved and self.saved()):
            self.saved = weakref.ref(saved := Saved(self.memory))
        return saved

    def take_back(self, written_bytes: int = 0) -> None:
        """Call this before a write. The tape gets a copy, unless that would cost more than the write.

        Of a leaf it gets none, or each result that is kept would keep its own copy of the weights.
        """
        saved, self.saved = self.saved and self.saved(), None
        if saved and (array := saved.array):
            is_cheap = array.nbytes <= max(_ALWAYS_KEPT_BYTES, 2 * written_bytes)
            is_kept = is_cheap and not (self.has_parameter or self.leaf)
            saved.array = array.copy() if is_kept else None

    def on(self, device: Device) -> DeviceArray:
        """Return its elements there: its own memory if that is there or may move, or else a copy."""
        if (array := self.array).device is device:
            return array
        if not self.follows_program:
            return DeviceArray.holding(array.read(), device)
        with moving:
            if self.device is not device:
                self.memory, self.device = DeviceArray.holding(self.array.read(), device), device
            return self.array


@dataclass(eq=False, slots=True)
class View:
    """How a tensor's indices map to those of its backing.

    A view reads its `parent`, and not the backing, so that a gradient can be taken for that.
    """

    to_backing: IndexMap
    parent: View | None = None
    to_parent: IndexMap | None = None
    depth: int = 0
    vertex: Vertex | None = None  # of a root
    former: Leaf | None = None
    derived: tuple[Vertex, Vertex] | None = (
        None  # of any other: its parent's, and its own from that
    )

    @property
    def link(self) -> IndexMap:
        return self.to_parent or self.to_backing

    @property
    def is_root(self) -> bool:
        """Whether a gradient stops here, as it does at a backing, and does not go on to the parent."""
        return self.vertex is not None or self.link.detaches

    @property
    def leaf(self) -> Leaf | None:
        return self.vertex if type(self.vertex) is Leaf else None


def root_of(backing: Backing, view: View | None) -> Backing | View:
    while view and not view.is_root:
        view = view.parent
    return view or backing


def map_to(root: Backing | View, view: View | None) -> IndexMap | None:
    """Return the map from the view to its root, or None if it is that."""
    if view is None or view is root:
        return None
    if isinstance(root, Backing):
        return view.to_backing
    rest = map_to(root, view.parent)
    return view.link.after(rest) if rest else view.link


def vertex_of(backing: Backing, view: View | None) -> Vertex | None:
    """Find the vertex of the present elements. A view has a new one whenever its parent has."""
    if view is None:
        return backing.vertex
    if view.is_root:
        return view.vertex
    if (source := vertex_of(backing, view.parent)) is None:
        return None
    if view.derived is None or view.derived[0] is not source:
        old = view.derived[1] if view.derived else None
        view.derived = source, result_of(Reindexing(source, view.link))
        pass_on_retention(old, view.derived[1])
    return view.derived[1]
