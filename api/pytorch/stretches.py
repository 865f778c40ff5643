"""A stretch of a lowered graph as a function of our tensors, with its writes and its modes."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ..base.errors import ArgumentError, Error, first_line
from ..base.origin import inside_operator
from ..dsl.ir.dtypes import as_dtype
from ..dsl.ir.values import Checkpoint, new_scope
from ..tracing.grad_mode import no_grad
from ..tracing.tensor import Tensor
from .evaluating import Evaluation, Library, name_of
from .lowering import base_of, notes
from .symbols import Formula, current_value, example_of

aten = torch.ops.aten
LIBRARY = Library({})


class Lacking(Exception):
    """Some nodes of a lowered graph must run in PyTorch, each for a reason."""

    def __init__(self, reasons: Mapping[Node, str]) -> None:
        self.reasons = reasons


def memory_order(x: Any) -> list[int] | None:
    """The axes of a fake tensor by falling stride, unless they are in order or some element is repeated."""
    sizes, strides = ([example_of(n) for n in own] for own in (x.shape, x.stride()))
    long = [k for k in range(x.ndim) if sizes[k] > 1]
    by_stride = iter(sorted(long, key=lambda k: -strides[k]))
    order = [next(by_stride) if k in long else k for k in range(x.ndim)]
    return None if order == sorted(order) or not all(strides[k] for k in long) else order


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Stretch:
    """Its tensors come and go as their memory has them: in `memory_order`, and complex ones as pairs."""

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        self._graph = Graph(owning_module=nodes[0].graph.owning_module)
        self._own: dict[Node, Node] = {}
        self._sources: dict[Node, Node] = {}
        self._writes: dict[Node, Node] = {}  # from each new value to what it is written to
        self._inputs = [self._graph.placeholder(f"x{k}") for k in range(len(inputs))]
        for source, given in zip(inputs, self._inputs, strict=True):
            self._own[source] = self._unpacked(source, given)
        for source in nodes:
            self._copy_of(source)
        self._outputs = list(map(self._packed, outputs))

    def _noted(self, node: Node, source: Node, value: Any = None) -> Node:
        node.meta["val"] = source.meta["val"] if value is None else value
        self._sources[node] = source
        return node

    def _copy_of(self, source: Node) -> Node:
        if source not in self._own:
            node = self._graph.node_copy(source, self._copy_of)
            node.target, value = notes(source).out_of_place or (node.target, None)
            if notes(source).out_of_place:
                self._writes[node] = node.args[0]
            self._own[source] = self._noted(node, source, value)
        return self._own[source]

    def _unpacked(self, source: Node, node: Node) -> Node:
        if not isinstance(value := source.meta["val"], torch.Tensor):
            return self._noted(node, source)
        node.meta["val"], order = packed(value, memory_order(value)), memory_order(value)
        if value.is_complex():
            node = self._graph.call_function(aten.view_as_complex.default, (node,))
            node.meta["val"] = value.permute(order) if order else value
        if order:
            node = self._graph.call_function(aten.permute.default, (node, inverse(order)))
        node.meta["val"] = value
        return node

    def _packed(self, source: Node) -> Node:
        node, value = self._own[source], source.meta["val"]
        if order := memory_order(value):
            node = self._graph.call_function(aten.permute.default, (node, order))
            node.meta["val"] = value = value.permute(order)
        if value.is_complex():
            node = self._graph.call_function(aten.view_as_real.default, (node,))
            node.meta["val"] = torch.view_as_real(value)
        return node

    def require_operators(self) -> None:
        calls = (n for n in self._sources if not isinstance(n.target, Formula))
        found = {self._sources[n]: LIBRARY.lacking([n]) for n in calls}
        if reasons := {n: f"eingrad has no {', '.join(sorted(x))}" for n, x in found.items() if x}:
            raise Lacking(reasons)

    def like(self, source: Node, error: Error) -> Lacking:
        """With all the nodes that are likely to fail as one has."""

        def settings(node: Node) -> Any:
            return node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: ...))

        alike = (n for n in self._sources.values() if settings(n) == settings(source))
        return Lacking(dict.fromkeys(alike, first_line(error)))

    def blamed(self, error: Error) -> Lacking:
        """For an error that came after the forward pass. Its origin may have the operator's name."""
        sources = [n for n in self._sources.values() if n.op == "call_function"]
        named = [n for n in sources if _label(n) == error.origin.operator]
        return Lacking(dict.fromkeys(named or sources, error.message))

    def __call__(self, _: Tensor, *args: Any) -> list[Tensor]:
        values = dict(zip(self._inputs, args, strict=True))
        evaluation = Evaluation(LIBRARY, values)
        calls = (node for node in self._graph.nodes if node.op != "placeholder")
        for block, nodes in itertools.groupby(calls, self._checkpoint_of):
            with new_scope(Checkpoint) if block else contextlib.nullcontext():
                for node in nodes:
                    if (source := self._sources.get(node)) is None:
                        evaluation.compute([node])
                    elif isinstance(node.target, Formula):
                        values[node] = node.target(*map(values.__getitem__, node.args))
                    else:
                        try:
                            self._compute(node, source, evaluation)
                        except Error as error:
                            raise self.like(_producer(source), error) from error
        return [values[node] for node in self._outputs]

    def _checkpoint_of(self, node: Node) -> Node | None:
        return notes(self._sources[node]).checkpoint if node in self._sources else None

    def _compute(self, node: Node, source: Node, evaluation: Evaluation) -> None:
        own, values = notes(source), evaluation.values
        with (
            inside_operator(_label(source)),
            contextlib.nullcontext() if own.modes.has_gradients else no_grad(),
        ):
            evaluation.compute([node])
            if node in self._writes:
                values[self._writes[node]].assign(values[node])
            elif isinstance(y := values[node], Tensor):
                values[node] = _as_in_pytorch(y, source, node, values)


def _producer(node: Node) -> Node:
    return _producer(node.args[0]) if node.target is operator.getitem else node


def _label(node: Node) -> str:
    return name_of(_producer(node).target).removeprefix("aten.")


def _as_in_pytorch(y: Tensor, source: Node, node: Node, values: Mapping[Node, Any]) -> Tensor:
    """Check a result, and see to it that a write will do to it what it would to PyTorch's."""
    wanted = node.meta["val"]
    sizes = zip(y.shape, wanted.shape, strict=False)
    if (y.ndim, y.dtype) != (wanted.ndim, as_dtype(wanted.dtype)) or any(
        type(n) is int and current_value(own) != n for own, n in sizes
    ):
        raise ArgumentError(f"eingrad's result has shape {y.shape} and dtype {y.dtype}")
    if not notes(base_of(source)).writers:
        return y
    if not notes(source).is_repeated:
        return y.clone()  # ours may be a view that repeats elements
    if y.backing is not values[_producer(node).args[0]].backing:
        raise ArgumentError("eingrad makes a copy, where PyTorch makes a view that is written to")
    return y


def packed(x: Any, order: Sequence[int] | None) -> Any:
    x = x.permute(order) if order else x
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
