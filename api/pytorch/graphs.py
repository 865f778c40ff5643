"""Runs an exported program's graph on our tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ..dsl.dtypes import as_dtype
from ..dsl.errors import ArgumentError, DTypeError, ShapeError
from ..runtime.tensor import Tensor, tensor
from .aten import OPERATORS, OTHER_OVERLOADS
from .detaching import mark_detached
from .exporting import FUNCTIONS

Operators = Mapping[str, Callable[..., Any]]

# Where and how PyTorch would store a result is no concern of ours.
_STORAGE_OPTIONS = ("device", "layout", "memory_format", "non_blocking", "pin_memory", "implicit")
_ON_SIZES = ("_operator", "math", "builtins", "torch")  # the modules of functions on symbolic sizes


def name_of(target: Any) -> str:
    """Such as "aten.add", for all of its overloads that mean the same."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = str(target).replace("::", ".")
    return name if name in OTHER_OVERLOADS else ".".join(name.split(".")[:2])


def _depends_on_layout(node: Any) -> bool:
    """Strides count in PyTorch's memory, which is laid out as ours only in the plainest case."""
    source = node.args[0].meta["val"] if name_of(node.target) == "aten.as_strided" else None
    return source is not None and not (source.is_contiguous() and source.storage_offset() == 0)


class Graph:
    """A program in which every operator is one that we have."""

    def __init__(self, program: Any, supplied: Operators) -> None:
        self._operators = {f"aten.{name}": f for name, f in OPERATORS.items()}
        self._operators |= {"eingrad.detach": OPERATORS["detach"], **FUNCTIONS, **supplied}
        mark_detached(program)
        decompositions = torch.export.default_decompositions().materialize()
        self._program = program.run_decompositions(
            {op: f for op, f in decompositions.items() if name_of(op) not in self._operators}
        )
        calls = (node for node in self._program.graph.nodes if node.op == "call_function")
        lacking = (n.target for n in calls if not self._function(n.target) or _depends_on_layout(n))
        if missing := sorted(set(map(name_of, lacking))):
            raise ArgumentError(
                f"eingrad has no operator for {', '.join(missing)}; write each in index notation, and pass "
                f"it to from_torch as operators={{{missing[0]!r}: function}}"
            )

    def _function(self, target: Any) -> Callable[..., Any] | None:
        is_operator = isinstance(target, torch._ops.OperatorBase)
        if not is_operator and getattr(target, "__module__", "") in _ON_SIZES:
            function: Callable[..., Any] = target
            return function
        return self._operators.get(name_of(target))

    def nested(self, results: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(results, self._program.call_spec.out_spec)

    def run(self, state: Callable[[str], Tensor], inputs: Sequence[Any]) -> list[Any]:
        """Inside a trace. `state` gives a parameter or a buffer by its name."""
        program, given = self._program, iter(inputs)
        values: dict[Any, Any] = {}
        sizes: dict[Any, int] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                values[node] = next(given)
                _require_fit(node, values[node], sizes, program.range_constraints)
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                values[node] = state(spec.target)
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                values[node] = tensor(program.constants[spec.target].cpu())

        for node in program.graph.nodes:
            if node.op == "call_function" and (function := self._function(node.target)):
                args, kwargs = torch.fx.node.map_aggregate(
                    (
                        node.args,
                        {k: v for k, v in node.kwargs.items() if k not in _STORAGE_OPTIONS},
                    ),
                    lambda x: (
                        values[x]
                        if isinstance(x, torch.fx.Node)
                        else as_dtype(x)
                        if isinstance(x, torch.dtype)
                        else x
                    ),
                )
                values[node] = function(*args, **kwargs)

        by_name = {node.name: values[node] for node in placeholders}
        produced = torch.fx.node.map_arg(program.graph.output_node().args[0], values.__getitem__)
        # Copies first, since a result can be a view of what is about to be assigned.
        copies = [x.clone() if isinstance(x, Tensor) else x for x in produced]
        results = []
        for spec, value in zip(program.graph_signature.output_specs, copies, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(value)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                by_name[spec.target].assign(value)
            else:
                state(spec.target).assign(value.detach())
        return results


def _require_fit(node: Any, given: Any, sizes: dict[Any, int], ranges: Mapping[Any, Any]) -> None:
    """Whatever was fixed or assumed in the export is written into its graph."""
    expected = node.meta.get("val")
    if not isinstance(expected, torch.Tensor):
        if not isinstance(expected, torch.SymInt) and given != expected:
            raise ArgumentError(
                f"{node.name} is {given!r}, but this program was exported for {expected!r}"
            )
        return

    def fits(size: Any, own: int) -> bool:
        if isinstance(size, int):
            return size == own
        bounds = ranges.get(size.node.expr)
        # PyTorch writes a lower bound of 2 where none was asked for, and takes 0 and 1 as well.
        is_inside = bounds is None or (
            (bounds.lower <= 2 or bounds.lower <= own) and own <= bounds.upper
        )
        return bool(is_inside) and sizes.setdefault(size.node.expr, own) == own

    shape = getattr(given, "shape", ())
    if len(shape) != expected.ndim or not all(map(fits, expected.shape, shape)):
        raise ShapeError(
            f"{node.name} has shape {shape}, but this program was exported for {tuple(expected.shape)}; "
            "export it with wider dynamic_shapes, or import the module itself"
        )
    if getattr(given, "dtype", None) is not as_dtype(expected.dtype):
        raise DTypeError(
            f"{node.name} must be a tensor of {as_dtype(expected.dtype)}, as it was in the export"
        )
