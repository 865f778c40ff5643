"""What a traced function gets in place of its arguments."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from ...dsl.ir.lengths import SizeNeeded, is_ragged
from ...dsl.ir.values import Shape
from ..backing import Backing
from ..floats import float_input
from ..sizes import Size
from ..tensor import Tensor
from ..trace import Trace
from ..trees import children_of, with_children
from .arguments import Arguments, numbers_in


class StandIns:
    """Tensors and floats with no values, in copies of the containers that the real ones came in.

    `subtrees` lines up with that of the arguments. Those at `as_is`, and all inside them, are kept.
    `numbers` has what the trace is to take for each of the arguments' own.
    """

    def __init__(
        self, trace: Trace, arguments: Arguments, as_is: Collection[int], numbers: Sequence[int]
    ) -> None:
        remaining = iter(numbers)
        extents = [tuple(next(remaining) for _ in numbers_in(kind)) for kind in arguments.kinds]
        shapes = (
            own for own, kind in zip(extents, arguments.kinds, strict=True) if _is_array(kind)
        )
        self.backings = list(map(_without_memory, arguments.backings, arguments.arrays, shapes))
        for backing in self.backings:
            trace.read(backing)  # each is an input, even if the function does not use it
        trace.tracked_arguments = {self.backings[k] for k in arguments.vertices}
        self.subtrees: list[Any] = []
        self.replaced: dict[int, Any] = {}  # by position
        self.kept: list[int] = []
        self._trace, self._as_is = trace, as_is
        self._kinds, self._backings = (
            zip(arguments.kinds, extents, strict=True),
            iter(self.backings),
        )
        self._floats = count()
        self.args, self.kwargs = self._for(arguments.subtrees[0], False)

    def _for(self, x: Any, is_kept: bool) -> Any:
        position = len(self.subtrees)
        # A stand-in would lack the attributes of a subclass of Parameter.
        has_attributes = isinstance(x, Tensor) and hasattr(x, "__dict__")
        is_kept = is_kept or position in self._as_is or has_attributes
        self.subtrees.append(x)
        if (children := children_of(x)) is None:
            new = self._for_leaf(x, is_kept)
        else:
            new = with_children(x, [self._for(child, is_kept) for child in children])
        if is_kept:
            self.kept.append(position)
        elif new is not x:
            self.subtrees[position] = self.replaced[position] = new
        return self.subtrees[position]

    def _for_leaf(self, leaf: Any, is_kept: bool) -> Any:
        kind, extents = next(self._kinds)
        for length in filter(is_ragged, extents):
            if is_kept:
                raise SizeNeeded(length)
            if not _is_array(kind):
                return Size(self._trace, length)
        if kind is float:
            position = next(self._floats)
            return float_input(self._trace, position, operator.itemgetter(position))
        if not _is_array(kind):
            return leaf
        backing = next(self._backings)
        return leaf.on_backing(backing) if isinstance(leaf, Tensor) else Tensor(backing)


def _is_array(kind: Any) -> bool:
    return isinstance(kind, tuple) and kind[0] is Tensor


def _without_memory(real: Backing, argument: Any, shape: Shape) -> Backing:
    # A view comes as a copy of its elements, so only the argument itself can tell this.
    is_unreached = isinstance(argument, Tensor) and argument.backing.is_unreached
    return replace(
        real,
        shape=shape,
        memory=None,
        is_exported=False,
        has_parameter=False,
        vertex=None,
        former=None,
        saved=None,
        is_unreached=is_unreached,
    )
