"""Runs a lowered graph: each stretch of operators that we have as one program, and the rest in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, GraphModule, Node

from ..base.errors import DeviceError, Error
from ..dsl.ir.dtypes import DType
from .evaluating import name_of, settings_of
from .lowering import base_of, is_part, name_of_call, notes
from .modes import Modes
from .private import Operator, Overload, is_in_forward_mode, is_transforming, python_kernel, pytree
from .programs import Program
from .reports import Fallback, GraphReport
from .skeletons import span_of
from .stretches import LIBRARY, Lacking, Stretch, inverse, memory_order, packed
from .symbols import SYMBOLIC

_Group: TypeAlias = Node | dict[Node, None]  # a call for PyTorch, or a stretch
_DTYPES = {getattr(torch, dtype) for dtype in DType} | {torch.complex64, torch.complex128}


def _fakes(nodes: Sequence[Node]) -> list[Any]:
    leaves = pytree.tree_leaves([node.meta["val"] for node in nodes])
    return [x for x in leaves if isinstance(x, torch.Tensor)]


def _devices(node: Node) -> set[Any]:
    """As in PyTorch, a single number on the CPU goes with any."""
    operands = (x for x in _fakes(node.all_input_nodes) if x.ndim or not x.is_cpu)
    return {x.device for x in (*operands, *_fakes([node]))} or {torch.device("cpu")}


def _setting(node: Node) -> Any:
    """What all the nodes of a program have in common."""
    return _devices(node), notes(node).modes.is_inference


def _difference(node: Node) -> str:
    """How ours would differ from PyTorch's, in ways that only an imported model can accept."""
    if not isinstance(node.target, Overload):
        return ""
    name, settings = name_of(node.target), settings_of(node)
    if notes(node).has_gradient and (settings.get("sparse") or settings.get("sparse_grad")):
        return "its gradient is sparse"
    sizes = (n for x in _fakes(node.all_input_nodes) for n in x.shape)
    if (
        notes(node).has_gradient
        and name != "aten.cat"
        and any(type(n) is int and not n for n in sizes)
    ):
        return "an empty operand would leave gradients None that are zeros in PyTorch"
    if settings.get("check_errors") is False and name != "aten.linalg_lu_factor_ex":
        return "eingrad raises where it returns a code"
    if python_kernel(node.target) and not LIBRARY.function(node.target):
        return "a custom operator's Python must run at each call"
    return ""


def _objection(node: Node, stretch: Container[Node]) -> str:
    """Why it cannot come next in a program."""
    if is_part(node):
        return ""
    if notes(node).is_opaque:
        return "it is no plain operator"
    if others := {x.dtype for x in _fakes([node, *node.all_input_nodes])} - _DTYPES:
        return f"eingrad has no {others.pop()}"
    if len(devices := _devices(node)) > 1 or devices.pop().type not in ("cpu", "cuda"):
        return "it is not all on the CPU, nor all on one GPU"
    if reason := _difference(node):
        return reason
    is_tracked_write = notes(node).out_of_place and notes(node).has_gradient
    if is_tracked_write and base_of(node.args[0]) not in stretch:
        return "it writes to an input, with a gradient"
    return ""


def _sources(node: Node) -> list[Node]:
    """The nodes that it reads, directly or through views and formulas."""
    found = (_sources(x) if notes(x).is_repeated else [x] for x in node.all_input_nodes)
    return [source for sources in found for source in sources]


class Partition:
    """If it `foresees`, a size that is a symbol is left open from the first call."""

    def __init__(self, report: GraphReport, foresees: bool) -> None:
        self.report, self.foresees = report, foresees

    def assembled(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Any,
        lacking: Mapping[Node, str] | None,
    ) -> Callable[..., Any]:
        """A function from the inputs' values to the outputs'. With None for `lacking`, all is PyTorch's."""
        graph = Graph()
        own = {node: graph.placeholder(f"x{k}") for k, node in enumerate(inputs)}

        def copy_of(node: Node) -> Node:
            if node not in own:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy_of)
                own[node] = graph.call_function(_runnable(node), args, kwargs)
            return own[node]

        results: list[Node] = []
        torch.fx.map_arg(outputs, results.append)
        wanted = {x for y in results for x in (_sources(y) if notes(y).is_repeated else [y])}
        groups = self._groups(nodes, lacking)
        for group in groups:
            wanted.update(
                x for node in _members(group) for x in _sources(node) if x not in _members(group)
            )
        for group in groups:
            if isinstance(group, Node):
                copy_of(group)
                continue
            region = Region(self, list(group), [node for node in group if node in wanted])
            made = graph.call_function(region.call, tuple(map(copy_of, region.inputs)))
            for k, node in enumerate(region.outputs):
                own[node] = graph.call_function(operator.getitem, (made, k))
        graph.output(torch.fx.map_arg(outputs, copy_of))
        forward: Callable[..., Any] = GraphModule(torch.nn.Module(), graph).forward
        return forward

    def _groups(self, nodes: Sequence[Node], lacking: Mapping[Node, str] | None) -> list[_Group]:
        """In order: the nodes that PyTorch runs, and the stretches between them."""
        if lacking is None:
            return list(nodes)
        groups: list[_Group] = []
        latest: dict[Node, None] = {}  # the stretch that is still open
        for node in nodes:
            is_apart = node.args[0] not in latest if is_part(node) else False
            if is_apart or (reason := lacking.get(node) or _objection(node, latest)):
                if not is_apart and _is_work(node):
                    self.report.fallbacks[node] = Fallback(_name(node), reason, notes(node).line)
                if latest and not _may_precede(node, latest):
                    groups.append(latest)
                    latest = {}
                groups.append(node)
            elif latest and not is_part(node) and _setting(node) != _setting(next(iter(latest))):
                groups.append(latest)
                latest = {node: None}
            else:
                latest[node] = None
        return [*groups, latest] if latest else groups


def _may_precede(node: Node, stretch: Collection[Node]) -> bool:
    """Whether it can run before nodes that it follows, and so need not part them from the next ones."""
    if is_part(node) or node.op == "get_attr":
        return True
    if notes(node).is_opaque or notes(node).written or any(x in stretch for x in _sources(node)):
        return False
    # Any two tensors from outside the stretch may turn out to share memory.
    return all(x in stretch for own in stretch for x in notes(own).written)


def _is_work(node: Node) -> bool:
    """Or else it only fetches an attribute, or a number that is on the host already."""
    is_number = isinstance(node.meta["val"], SYMBOLIC) and all(
        x.is_cpu for x in _fakes(node.all_input_nodes)
    )
    return node.op != "get_attr" and not is_number and bool(_fakes([node, *node.all_input_nodes]))


def _name(node: Node) -> str:
    return name_of(node.target) if isinstance(node.target, Operator) else name_of_call(node)


def _members(group: _Group) -> Any:
    return (group,) if isinstance(group, Node) else group


def _runnable(node: Node) -> Callable[..., Any]:
    """What the node does, under the modes that it had."""
    target = node.target
    if node.op == "get_attr":
        held = getattr(node.graph.owning_module, target)
        return lambda: held
    if is_part(node):
        return operator.getitem
    if node.op == "call_method":
        return notes(node).modes.around(lambda x, *a, **k: getattr(x, target)(*a, **k))
    return notes(node).modes.around(target)


class Region:
    """A stretch as a program. If that turns out to be impossible, it is taken apart."""

    def __init__(self, partition: Partition, nodes: list[Node], outputs: list[Node]) -> None:
        self._partition, self._nodes, self.outputs, own = partition, nodes, outputs, set(nodes)
        self.inputs = list({x: None for node in nodes for x in _sources(node) if x not in own})
        self._fakes = [node.meta["val"] for node in self.inputs]
        self._packing = [
            (k, memory_order(x))
            for k, x in enumerate(self._fakes)
            if isinstance(x, torch.Tensor) and (x.is_complex() or memory_order(x))
        ]
        self._unpacking = [
            (k, memory_order(y), y.is_complex())
            for k, y in enumerate(node.meta["val"] for node in outputs)
            if y.is_complex() or memory_order(y)
        ]
        # Our backward pass may need an input of which PyTorch's would have kept only some result.
        self._copied = [k for k, x in enumerate(self.inputs) if _cannot_be_saved(x, nodes)]
        self._in_parts: Callable[..., Any] | None = None
        has_gradients = any(notes(node).modes.has_gradients for node in nodes)
        self.call = Modes(has_gradients, (), notes(nodes[0]).modes.is_inference).around(self._call)

    @cached_property
    def _stretch(self) -> Stretch:
        stretch = Stretch(self._nodes, self.inputs, self.outputs)
        stretch.require_operators()
        return stretch

    @cached_property
    def _program(self) -> Program:
        (device,) = _devices(self._nodes[0])
        return Program(self._stretch, "a compiled graph", keeps_arguments=False, device=device)

    @cached_property
    def _changing(self) -> set[int]:
        orders, numbers = dict(self._packing), []
        for k, x in enumerate(self._fakes):
            if isinstance(x, torch.Tensor):
                numbers += [x.shape[axis] for axis in orders.get(k) or range(x.ndim)]
                numbers += [2] * x.is_complex()
            elif not isinstance(x, torch.SymFloat | torch.SymBool):
                numbers.append(x)
        changes = (isinstance(n, torch.SymInt) and bool(n.node.expr.free_symbols) for n in numbers)
        return {k for k, does in enumerate(changes) if does and self._partition.foresees}

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        return self._partition.assembled(self._nodes, self.inputs, self.outputs, None)

    def _call(self, *given: Any) -> Sequence[Any]:
        if self._in_parts is None:
            if is_transforming() or is_in_forward_mode():
                return self._in_pytorch(*given)  # type: ignore[no-any-return]
            try:
                return self._compiled(given)
            except Lacking as lacking:
                reasons = lacking.reasons
            if not reasons.keys() & set(self._nodes):  # a view, which is made where it is read
                reasons = dict.fromkeys(self._nodes, next(iter(reasons.values())))
            self._in_parts = self._partition.assembled(
                self._nodes, self.inputs, self.outputs, reasons
            )
        return self._in_parts(*given)  # type: ignore[no-any-return]

    def _compiled(self, given: Sequence[Any]) -> Sequence[Any]:
        args = list(given)
        for k in self._copied if torch.is_grad_enabled() else ():
            args[k] = args[k].clone()
        for k, order in self._packing:
            args[k] = packed(args[k], order)
        try:
            form, tensors = self._program.prepared(args, changing=self._changing)
        except DeviceError:
            raise
        except Error as error:
            raise self._stretch.blamed(error) from error
        if form.call.written and _overlap(tensors, [k - 1 for k in form.call.written]):
            return self._in_pytorch(*given)  # type: ignore[no-any-return]
        self._partition.report.programs.add(id(self))
        results = list(form.run(tensors))
        for k, order, is_complex in self._unpacking:
            y = torch.view_as_complex(results[k]) if is_complex else results[k]
            results[k] = y.permute(inverse(order)) if order else y
        return results


def _cannot_be_saved(x: Node, stretch: Sequence[Node]) -> bool:
    """Whether autograd would refuse an input, or may find it changed: later on, or by the next call."""
    writers = notes(x).writers
    if not set(writers).isdisjoint(stretch):
        return False
    is_state = x.op == "placeholder" and any(not notes(w).has_gradient for w in writers)
    is_inference = notes(x).modes.is_inference and isinstance(x.meta["val"], torch.Tensor)
    return is_state or is_inference or any(w > stretch[0] for w in writers)


def _overlap(tensors: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether one that is written may share memory with another, which the trace took it not to."""
    spans = sorted((*span_of(x), k in written) for k, x in enumerate(tensors))
    end = written_end = 0
    for start, stop, is_written in spans:
        if start < (end if is_written else written_end):
            return True
        end, written_end = max(end, stop), max(written_end, stop * is_written)
    return False
