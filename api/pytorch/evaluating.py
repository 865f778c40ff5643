"""Computes the nodes of PyTorch's graphs on our tensors, with the gradients that PyTorch gives them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, getitem
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ..base.errors import ArgumentError, GradientError
from ..dsl.capture import as_extent
from ..dsl.ir.dtypes import as_dtype
from ..tracing.checks import require
from ..tracing.custom import with_pull_back
from ..tracing.differentiate import gradients, is_smooth
from ..tracing.grad_mode import no_grad
from ..tracing.running.runner import interpreted
from ..tracing.sizes import is_open
from ..tracing.tensor import Tensor, tensor
from ..tracing.trace import current_trace, untraced
from . import markers
from .aliasing import apart_where_theirs_are
from .aten import DERIVED, OPERATORS, OTHER_OVERLOADS, UNDERIVED
from .aten_linalg import grouped_product
from .complex import OPERATORS as COMPLEX_OPERATORS, constant, converted, touches_complex
from .decomposing import (
    Blank,
    Call,
    Open,
    backward_of,
    definition_of,
    forward_of,
)
from .masks import deciding_shapes
from .private import (
    HigherOrderOperator,
    Operator,
    Overload,
    has_own_gradient,
    is_composite,
    pytree,
    schema_of,
)
from .registering import FUNCTIONS
from .symbols import current_value

Operators = Mapping[str, Callable[..., Any]]

# Where and how PyTorch would store a result is no concern of ours.
_STORAGE_OPTIONS = ("device", "layout", "memory_format", "non_blocking", "pin_memory", "implicit")
_CHECK_FACTORS = torch.ops.aten._linalg_check_errors.default  # it has no result, but may raise
_ON_SIZES = ("_operator", "math", "builtins", "torch")  # the modules of functions on symbolic sizes
_BUILT_IN = {f"aten.{name}": f for name, f in OPERATORS.items()} | {
    "eingrad.detach": OPERATORS["detach"],
    "eingrad.grad": gradients,
}
# Custom operators that stand in for one of ATen's, and whose Python reads its data.
_STAND_INS = {"transformers.grouped_mm_fallback": grouped_product}
_ON_COMPLEX = {f"aten.{name}": f for name, f in COMPLEX_OPERATORS.items()} | {
    "eingrad.detach": COMPLEX_OPERATORS["detach"]
}
# A placeholder's `meta` has this key if its value is known: a constant's tensor, or None for a buffer.
KNOWN = "eingrad_known"


def name_of(target: Any) -> str:
    """Such as "aten.add", for all of its overloads that mean the same."""
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = str(target).replace("::", ".")
    return name if name in OTHER_OVERLOADS else ".".join(name.split(".")[:2])


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """In the graph's order, with the roots. The search ends before what is known."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    settings = settings_of(node)
    switches = ("train", "training", "dropout", "dropout_p", "p")
    return all(settings.get(name) != 0 for name in switches)


def settings_of(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with its defaults."""
    parameters = schema.arguments if (schema := schema_of(node.target)) else ()
    defaults = {p.name: p.default_value for p in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _depends_on_layout(node: Node) -> bool:
    """Strides count in PyTorch's memory, which is laid out as ours only in the plainest case."""
    source = node.args[0].meta["val"] if "as_strided" in name_of(node.target) else None
    return source is not None and not (source.is_contiguous() and source.storage_offset() == 0)


def _is_known(node: Node) -> bool:
    """Whether it comes from constants and buffers alone."""
    return not any(
        KNOWN not in n.meta
        if n.op == "placeholder"
        else is_random(n) or n.target is markers.RESULTS
        for n in ancestors([node])
    )


def _unsupported_use(node: Node) -> str:
    """What keeps the table from serving this call of one of its operators, if anything."""
    name, schema = name_of(node.target), schema_of(node.target)
    if not (schema and name.startswith("aten.")):
        return ""
    if any(parameter.is_out for parameter in schema.arguments):
        return "with out="
    settings = settings_of(node)
    if settings.get("generator") is not None:
        return "with a generator of its own"
    if settings.get("layout") not in (None, torch.strided):
        return "with a sparse layout"
    if settings.get("num_classes") == -1 or not all(map(_is_known, deciding_shapes(name, node))):
        return "with a shape that depends on data"
    return ""


class _OpenSizes(list[int]):
    """The sizes that change among those of one call of an operator."""

    def stand_in(self, size: Any) -> Any:
        if not is_open(size):
            return size
        if current_value(size) < 2:  # PyTorch has no symbol for those
            return int(size)
        extents = list(map(as_extent, self))
        if as_extent(size) not in extents:
            self.append(size)
        return Open([*extents, as_extent(size)].index(as_extent(size)), current_value(size))

    def blank(self, x: Any, dtype: Any) -> Blank:
        return Blank(tuple(map(self.stand_in, x.shape)), dtype)


def _call(node: Node, value: Callable[[Node], Any], sizes: _OpenSizes) -> Call:
    """With the dtypes of the export, which `eg.autocast` may have changed on our side."""

    def blank(argument: Node) -> Any:
        x = value(argument)
        if not isinstance(x, Tensor | torch.Tensor):
            return float(x) if isinstance(x, float) else sizes.stand_in(x)
        return sizes.blank(x, argument.meta["val"].dtype)

    arguments = map_arg((node.args, node.kwargs), blank)
    arguments = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
    return Call(node.target, arguments, repr(arguments), tuple(map(current_value, sizes)))


def _is_static(node: Node) -> bool:
    values = pytree.tree_leaves([argument.meta.get("val") for argument in node.all_input_nodes])
    return all(isinstance(x, torch.Tensor) and all(type(n) is int for n in x.shape) for x in values)


class Library:
    """The operators that a graph can use."""

    def __init__(self, supplied: Operators) -> None:
        self._supplied = supplied

    def function(self, target: Any) -> Callable[..., Any] | None:
        if not isinstance(target, Operator):
            return target if getattr(target, "__module__", "") in _ON_SIZES else None
        name = name_of(target)
        tables = self._supplied, _BUILT_IN, _STAND_INS, FUNCTIONS
        return next((table[name] for table in tables if name in table), None)

    def takes_their_gradient(self, target: Any) -> bool:
        """Or else ours is derived from whatever computes it."""
        if not isinstance(target, Overload) or is_composite(target):
            return False
        if name_of(target) in _STAND_INS:
            return False
        if target.namespace != "aten":
            return target.namespace != "eingrad" and has_own_gradient(target)
        name = target.overloadpacket.__name__
        if self.function(target):
            return name in UNDERIVED and name_of(target) not in self._supplied
        return not (target.is_view or name in DERIVED)

    def _refusal(self, node: Node) -> str:
        """How the node uses its operator in a way that we cannot follow, if it does."""
        name = name_of(node.target)
        if node.target is not getitem and touches_complex(node):
            return _unsupported_use(node) if name in _ON_COMPLEX else "on complex numbers"
        return _unsupported_use(node) if name in _BUILT_IN and name not in self._supplied else ""

    def lacking(self, nodes: Iterable[Node], above: tuple[Call, ...] = ()) -> set[str]:
        """The operators' names. After a space may come the use of one that is lacking."""
        found: set[str] = set()
        for node in nodes:
            target = node.target
            if node.op != "call_function":
                continue
            if refusal := self._refusal(node):
                found.add(f"{name_of(target)} {refusal}")
            elif target in (markers.RESULTS, markers.COTANGENTS) or touches_complex(node):
                continue
            elif _depends_on_layout(node):
                found.add(name_of(target))
            elif self.function(target):
                continue
            elif not isinstance(target, Overload) or not definition_of(target):
                found.add(name_of(target))
            elif _is_static(node):
                call = _call(node, lambda argument: argument.meta["val"], _OpenSizes())
                try:
                    parts = None if call in above else _needed(forward_of(call))
                except ArgumentError:
                    parts = None
                found |= {name_of(target)} if parts is None else self.lacking(parts, (*above, call))
        return found

    def require(self, nodes: Iterable[Node]) -> None:
        if missing := sorted(self.lacking(nodes)):
            hints = (
                "; write each in index notation, and pass it to from_torch as "
                f"operators={{{name!r}: function}}"
                for name in missing
                if " " not in name
            )
            raise ArgumentError(
                f"eingrad has no operator for {', '.join(missing)}{next(hints, '')}"
            )


def _needed(module: Any, known: Container[Node] = ()) -> list[Node]:
    checks = module.graph.find_nodes(op="call_function", target=_CHECK_FACTORS)
    return ancestors([*module.graph.output_node().all_input_nodes, *checks], known)


class Evaluation:
    """One run of a graph, or of a part of it. `forward` is all that its forward pass computes."""

    def __init__(
        self, library: Library, values: dict[Node, Any], forward: Container[Node] = ()
    ) -> None:
        self._library, self.values, self._forward = library, values, forward

    def compute(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "get_attr":
                self.values[node] = constant(attrgetter(node.target)(node.graph.owning_module))
            elif node.target is markers.RESULTS:
                self.values[node] = self._with_recorded_backward(node)
            elif node.op == "call_function":
                self.values[node] = self._operator(node)
                if self.values[node] is None and isinstance(node.meta.get("val"), torch.Tensor):
                    raise ArgumentError(
                        f"eingrad does not compute result {node.args[1]} of {name_of(node.args[0].target)}"
                    )

    def _results_of(
        self, module: Any, sizes: Sequence[int], tensors: Sequence[Any], known: dict[Node, Any]
    ) -> Any:
        for size in () if module.assumptions.hold(sizes) else sizes:
            int(size)  # the graph is only sure to hold for these values
        inputs = [*sizes, *tensors]
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)) | known
        nodes = _needed(module, values)
        self._library.require(nodes)
        Evaluation(self._library, values).compute(nodes)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _operator(self, node: Node) -> Any:
        name, arguments = name_of(node.target), self._arguments(node)
        if name in _ON_COMPLEX and touches_complex(node):
            results = _ON_COMPLEX[name](*arguments[0], **arguments[1])
            results = converted(results, node.meta.get("val"))
        else:
            results = self._on_reals(node, arguments)
        is_atens = name.startswith("aten.")
        return apart_where_theirs_are(node, results, self.values) if is_atens else results

    def _arguments(self, node: Node) -> Any:
        name = name_of(node.target)
        is_ours = self._library.function(node.target) is _BUILT_IN.get(name)
        arrays = {x: self._array(x) for x in deciding_shapes(name, node)} if is_ours else {}

        def argument(x: Any) -> Any:
            if isinstance(x, Node):
                return arrays[x] if x in arrays else self.values[x]
            return as_dtype(x) if isinstance(x, torch.dtype) and not x.is_complex else x

        kwargs = {
            key: x
            for key, x in node.kwargs.items()
            if key not in _STORAGE_OPTIONS and not (key == "generator" and x is None)
        }
        return map_aggregate((node.args, kwargs), argument)

    def _array(self, node: Node) -> Any:
        """The elements of a node that `_is_known`. Each call checks that they are still those."""
        nodes = ancestors([node])
        with untraced(), interpreted(), no_grad():
            values: dict[Node, Any] = {
                n: self.values[n] if n.meta[KNOWN] is None else constant(n.meta[KNOWN])
                for n in nodes
                if n.op == "placeholder"
            }
            Evaluation(self._library, values).compute(nodes)
            array = values[node].numpy()
        require(
            self.values[node] == tensor(array),
            "a mask or a count that decides a shape has changed since it was traced; set it in "
            "PyTorch, and import the module again",
        )
        return array

    def _on_reals(self, node: Node, arguments: Any) -> Any:
        function = self._library.function(node.target)
        takes_theirs = current_trace() and self._library.takes_their_gradient(node.target)
        if function and not takes_theirs:
            return function(*arguments[0], **arguments[1])

        call = _call(node, self.values.__getitem__, sizes := _OpenSizes())
        xs = _tensors(arguments)
        if function:
            results = function(*arguments[0], **arguments[1])
        else:
            results = self._results_of(forward_of(call), sizes, xs, {})
        if not (
            takes_theirs and any(map(is_smooth, xs)) and any(map(is_smooth, _tensors(results)))
        ):
            return results
        kinds = [y.dtype for y in pytree.tree_leaves(node.meta["val"]) if y is not None]

        def pull_back(dys: Any, ys: Any, xs: Any, wanted: Sequence[bool]) -> list[Any]:
            own = _OpenSizes(sizes)
            blanks = tuple(map(own.blank, ys, kinds))
            whole = replace(call, examples=tuple(map(current_value, own)))
            module, smooth = backward_of(whole, tuple(wanted), blanks)
            ys = [y if k in smooth else y.detach() for k, y in enumerate(ys)]
            # It starts with the operator itself, which must not draw its random numbers again.
            first = module.graph.find_nodes(op="call_function", target=call.operator)[:1]
            known = dict.fromkeys(first, _with_tensors(results, ys))
            found = iter(self._results_of(module, own, [*xs, *dys], known))
            return [next(found) if is_wanted else None for is_wanted in wanted]

        return _with_tensors(results, with_pull_back(_tensors(results), xs, pull_back))

    def _with_recorded_backward(self, node: Node) -> Any:
        number, results, inputs = node.args
        start, end = (
            [n for n in node.graph.find_nodes(op="call_function", target=t) if n.args[0] == number]
            for t in (markers.COTANGENTS, markers.GRADIENTS)
        )
        _, slopes, refusal = end[0].args
        own = {node, *start}
        # The rule may run on other values than these, as in a scan, so all that it reads is passed in.
        region = ancestors(end, self.values.keys() | own)
        read = list({x: None for n in region for x in n.all_input_nodes if x in self.values})
        given = [self.values[x] for x in read]

        def pull_back(dys: Any, ys: Any, xs: Any, wanted: Sequence[bool]) -> list[Any]:
            if not any(wanted[: len(inputs)]):
                return [None] * len(xs)
            if refusal:
                raise GradientError(refusal)
            values = dict(zip(read, _with_tensors(given, xs[len(inputs) :]), strict=True))
            values |= {node: ys} | dict.fromkeys(start, dys)
            found = [
                dx if is_wanted else None for dx, is_wanted in zip(slopes, wanted, strict=False)
            ]
            nodes = ancestors((dx for dx in found if dx is not None), values)
            if any(is_random(n) and n in self._forward for n in nodes):
                raise GradientError(
                    "a hook reads random numbers that were drawn after its tensor; draw them before it"
                )
            self._library.require(nodes)
            Evaluation(self._library, values, self._forward).compute(nodes)
            return [None if dx is None else values[dx] for dx in found] + [None] * (
                len(xs) - len(found)
            )

        ys, xs = ([self.values[x] for x in nodes] for nodes in (results, inputs))
        return with_pull_back(ys, [*xs, *_tensors(given)], pull_back)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), tree)
