"""What a traced function gets in place of its arguments."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from ...runtime.storage import Cell
from ..tensor import Tensor
from ..trace import Trace
from ..trees import children_of, with_children
from .arguments import Arguments


class StandIns:
    """`subtrees` lines up with that of the arguments. Those at `as_is`, and all inside them, are kept."""

    def __init__(self, trace: Trace, arguments: Arguments, as_is: Collection[int]) -> None:
        self.backings = [
            Cell(c.shape, c.dtype, device=c.device, follows_program=c.follows_program)
            for c in arguments.backings
        ]
        self.inputs = list(map(trace.read, self.backings))
        trace.last_read.clear()
        self.subtrees: list[Any] = []
        self.replaced: dict[int, Any] = {}  # by position
        self.kept: list[int] = []
        self._trace, self._as_is = trace, as_is
        self._kinds, self._backings, self._floats = iter(arguments.kinds), iter(self.backings), 0
        self.args, self.kwargs = self._for(arguments.subtrees[0], False)

    def _for(self, x: Any, is_kept: bool) -> Any:
        position = len(self.subtrees)
        # A stand-in would lack the attributes of a subclass of Parameter.
        has_attributes = isinstance(x, Tensor) and hasattr(x, "__dict__")
        is_kept = is_kept or position in self._as_is or has_attributes
        self.subtrees.append(x)
        if (children := children_of(x)) is None:
            new = self._for_leaf(x)
        else:
            new = with_children(x, [self._for(child, is_kept) for child in children])
        if is_kept:
            self.kept.append(position)
        elif new is not x:
            self.subtrees[position] = self.replaced[position] = new
        return self.subtrees[position]

    def _for_leaf(self, leaf: Any) -> Any:
        kind = next(self._kinds)
        if kind is float:
            self._floats += 1
            return self._trace.float_from(self._floats - 1, operator.itemgetter(self._floats - 1))
        if not (isinstance(kind, tuple) and kind[0] is Tensor):
            return leaf
        backing = next(self._backings)
        if not isinstance(leaf, Tensor):
            return Tensor(backing)
        if leaf.backing.is_unreached:
            self._trace.unreached.add(self._trace.initial[backing])
        return leaf.on_backing(backing)
