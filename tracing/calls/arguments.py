"""Takes a call's arguments apart into arrays, floats, and the rest, which selects the trace."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ...runtime.cpu import on_cpu
from ...runtime.foreign import as_array, is_array, is_on_host
from ..autocast import half_type
from ..backing import Backing, View
from ..grad_mode import no_grad_block
from ..sameness import ByIdentity
from ..sizes import Size
from ..state.objects import is_plain_object
from ..tape import Vertex
from ..tensor import Tensor, from_dlpack, history_of, memory_of, tensor
from ..trees import flatten, subtrees_of

_PLAIN = frozenset({int, bool, str, type(None)})


class Arguments:
    """One call's arguments, taken apart.

    `backings` and `floats` hold the run-time values in order, and `kinds` says which leaf is which.
    Once a trace is found to fit, `state` has the Python objects that it needs, and `captured` has
    the tensors that it reads besides the arguments, `roots` those views of them that may have a
    vertex of their own, and `sizes` the values of its symbols.
    """

    __slots__ = (
        *(
            "_marks",
            "_numbers",
            "_subtrees",
            "_tree",
            "arrays",
            "borrowed",
            "captured",
            "backings",
            "floats",
            "foreseen",
            "kinds",
            "earlier",
            "roots",
            "vertices",
        ),
        *("leaves", "objects", "signature", "sizes", "state", "structure"),
    )

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tree = args, kwargs
        self._subtrees: list[Any] | None = None
        self._marks: list[Any] = ["no_grad"] if no_grad_block.get() else []
        self._numbers: tuple[int, ...] | None = None
        self.leaves: list[Any] = []
        self.structure = flatten(self._tree, self.leaves)
        self.arrays: list[Any] = []
        self.backings: list[Backing] = []
        self.vertices: dict[int, Vertex] = {}  # of the arrays that require a gradient
        self.borrowed: list[Any] = []  # the arrays that their device must give back after the run
        self.floats: list[float] = []
        self.objects: list[Any] = []  # the leaves that may have state inside
        self.kinds: list[Hashable] = list(map(self._kind, self.leaves))
        self.signature = (self.structure, half_type.get(), *self.kinds)
        self.state: Sequence[Any] = ()
        self.captured: Sequence[Backing] = ()
        self.earlier: Sequence[float] = ()  # for a backward pass, the floats of the forward one
        self.roots: Sequence[View] = ()
        self.sizes: Sequence[int] = ()
        self.foreseen: Container[
            int
        ] = ()  # the positions of `numbers` that the caller knows to change

    @property
    def key(self) -> Hashable:
        """The signature, with what only matters to gradients and optimizers."""
        return (self.signature, *self._marks) if self._marks else self.signature

    @property
    def family(self) -> Hashable:
        """The key without the `numbers`."""
        return self.form, *self._marks

    @property
    def form(self) -> Hashable:
        """The signature without the `numbers`."""
        kinds = (
            (len(kind[1]), *kind[2:]) if kind[0] is Tensor else int if kind[0] is int else kind
            for kind in (kind if type(kind) is tuple else (kind,) for kind in self.kinds)
        )
        return (*self.signature[:2], *kinds)

    @property
    def numbers(self) -> tuple[int, ...]:
        """The sizes of the arrays' axes, and the ints, in order."""
        if self._numbers is None:
            self._numbers = tuple(chain.from_iterable(map(numbers_in, self.kinds)))
        return self._numbers

    @property
    def subtrees(self) -> list[Any]:
        if self._subtrees is None:
            self._subtrees = subtrees_of(self._tree, [])
        return self._subtrees

    @property
    def supplied(self) -> Sequence[float]:
        """What the run-time values of a trace are worked out from."""
        has_more = self.sizes or self.earlier
        return [*self.floats, *self.sizes, *self.earlier] if has_more else self.floats

    @property
    def sources(self) -> list[Any]:
        """The memory that each input is in or was copied from: a backing, or a foreign array."""
        return [*(x.backing if isinstance(x, Tensor) else x for x in self.arrays), *self.captured]

    def _kind(self, leaf: Any) -> Any:
        if type(leaf) in _PLAIN:
            return type(leaf), leaf
        if type(leaf) is Size:  # inside `untraced`, or since its trace ended
            return int, int(leaf)
        if isinstance(leaf, Tensor):
            backing = backing_of(leaf)
            if vertex := history_of(leaf):
                self.vertices[len(self.backings)] = vertex
            if vertex or type(leaf) is not Tensor or leaf.backing.is_unreached:
                flags = leaf.is_frozen, leaf.backing.is_unreached, vertex is None
                self._marks.append((len(self.backings), type(leaf), *flags))
        elif isinstance(leaf, float | np.floating):
            self.floats.append(float(leaf))
            return float
        elif is_array(leaf) and not isinstance(leaf, type):
            if type(leaf) is np.ndarray or is_on_host(leaf):
                backing = Backing.of(on_cpu(as_array(leaf)))
                backing.follows_program = True
            else:
                backing = backing_of(from_dlpack(leaf))
                self.borrowed.append(leaf)
        else:
            self.objects.append(leaf)
            if is_plain_object(leaf):  # the snapshot tells these apart, by what is read of them
                return type(leaf)
            return (type(leaf), leaf) if _is_hashable(leaf) else ByIdentity(leaf)
        self.arrays.append(leaf)
        self.backings.append(backing)
        return Tensor, backing.shape, backing.dtype, backing.follows_program or backing.device


def numbers_in(kind: Any) -> Sequence[int]:
    if type(kind) is not tuple:
        return ()
    return kind[1] if kind[0] is Tensor else kind[1:] if kind[0] is int else ()


def _is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def backing_of(x: Tensor) -> Backing:
    """Return its own backing, or for a view, one that has just its elements."""
    if x.view_ is None and x.backing.memory is not None:
        return x.backing
    return Backing.of(on_cpu(memory_of(x))) if x.backing.device.is_host else tensor(x).backing
