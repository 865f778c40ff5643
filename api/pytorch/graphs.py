"""Runs an exported program's graph on our tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from ..base.errors import ArgumentError, DTypeError, GradientError, ShapeError
from ..dsl.ir.dtypes import as_dtype
from ..tracing.custom import with_pull_back
from ..tracing.differentiate import is_smooth
from ..tracing.tensor import Tensor
from . import markers
from .complex import Complex, constant, is_complex
from .detaching import functional
from .evaluating import KNOWN, Evaluation, Library, ancestors
from .private import ASSERTIONS, pytree
from .symbols import Assumptions, does_the_same

_ENDS = (markers.GRADIENTS, markers.HOOK)  # results only so that the export keeps them
OUTER_HOOK = (
    "a hook on a parameter or an input cannot be imported, as it needs the whole of a gradient that "
    "the module has only a part of; remove it, and change what eg.gradients returns"
)


def _place_hooks(graph: Any) -> None:
    """The first to be registered ends up outermost, so that it is the first to run."""
    for hook in graph.find_nodes(op="call_function", target=markers.HOOK):
        number, x = hook.args
        if x.op == "placeholder":
            for end in graph.find_nodes(op="call_function", target=markers.GRADIENTS):
                if end.args[0] == number:
                    end.args = number, [], OUTER_HOOK
        with graph.inserting_before(
            next(n for n in graph.nodes if n > x and n.op != "placeholder")
        ):
            results = graph.call_function(markers.RESULTS, (number, [x], [x]))
            hooked = graph.call_function(operator.getitem, (results, 0))
        hooked.meta = dict(x.meta)
        x.replace_all_uses_with(
            hooked, lambda user, own=results: user is not own and user.target is not markers.HOOK
        )


class Graph:
    """A program in which every operator is one that we have, or can be made of those.

    With a `refusal`, that is what a gradient through the program raises.
    """

    def __init__(self, program: Any, library: Library, refusal: str = "") -> None:
        self._program, self._library, self._refusal = functional(program), library, refusal
        graph = self._program.graph
        if any(spec.kind is InputKind.CUSTOM_OBJ for spec in program.graph_signature.input_specs):
            raise ArgumentError(
                "this module gives an operator a torch.Generator or another opaque object, which "
                "cannot be imported; draw from the default generator"
            )
        specs = self._program.graph_signature.input_specs
        nodes = list(zip(graph.find_nodes(op="placeholder"), specs, strict=True))
        for node, spec in nodes:
            if spec.kind is InputKind.CONSTANT_TENSOR:
                node.meta[KNOWN] = self._program.constants[spec.target].cpu()
            elif spec.kind is InputKind.BUFFER:
                node.meta[KNOWN] = None
        ends = [node for node, spec in nodes if spec.kind is InputKind.USER_INPUT]
        ends += graph.output_node().all_input_nodes
        if any(is_complex(node.meta.get("val")) for node in ends):
            raise ArgumentError(
                "eingrad has no complex dtype, so a module cannot take, return or update a complex "
                "tensor; use its torch.view_as_real"
            )
        given = (node.meta.get("val") for node, spec in nodes if spec.kind is InputKind.USER_INPUT)
        sizes = [size for x in given if isinstance(x, torch.Tensor) for size in x.shape]
        self.sizes = sizes
        self.assumptions = Assumptions.about(sizes)
        self.has_open_sizes = any(isinstance(size, torch.SymInt) for size in sizes)
        _place_hooks(graph)
        self._outputs = [
            None if getattr(x, "target", None) in _ENDS else x for x in graph.output_node().args[0]
        ]
        starts = graph.find_nodes(op="call_function", target=markers.COTANGENTS)
        assertions = (
            n for n in graph.nodes if n.target in ASSERTIONS and not (starts and n > starts[0])
        )
        results = (x for x in self._outputs if isinstance(x, torch.fx.Node))
        self._forward = ancestors([*results, *assertions])
        library.require(self._forward)
        self._counts_strides = any("as_strided" in str(node.target) for node in graph.nodes)

    def agrees_with(self, exact: Graph) -> bool:
        """A symbol is no `int`, so Python may have taken another way, of which PyTorch knows nothing."""
        if exact.has_open_sizes or not self.assumptions.hold(exact.sizes):
            return True
        return does_the_same(self._program.graph, exact._program.graph)

    def require_layouts(self, inputs: Sequence[Any]) -> None:
        """Before a call, which would copy them into ours."""
        if self._counts_strides and not all(map(_is_plain, inputs)):
            raise ArgumentError(
                "this module uses as_strided, so its inputs must own their memory, in row-major "
                "order; pass .contiguous().clone()"
            )

    def nested(self, results: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(results, self._program.call_spec.out_spec)

    def run(self, state: Callable[[str], Tensor], inputs: Sequence[Any]) -> list[Any]:
        """Inside a trace. `state` gives a parameter or a buffer by its name."""
        program, given = self._program, iter(inputs)
        values: dict[Any, Any] = {}
        sizes: dict[Any, int] = {}
        targets: dict[str, Any] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.CONSTANT_TENSOR:
                values[node] = constant(node.meta[KNOWN])
            elif spec.kind in (InputKind.USER_INPUT, InputKind.PARAMETER, InputKind.BUFFER):
                values[node] = next(given) if spec.target is None else state(spec.target)
                _require_fit(node, values[node], sizes, program.range_constraints)
                targets[spec.target or node.name] = values[node]
        sources = [x for x in values.values() if isinstance(x, Tensor)]
        used = [x for node, x in values.items() if node.users and isinstance(x, Tensor)]
        for node, x in values.items():
            if isinstance(x, Tensor) and is_complex(node.meta.get("val")):
                values[node] = Complex(x)
        Evaluation(self._library, values, set(self._forward)).compute(self._forward)

        produced = torch.fx.node.map_arg(self._outputs, values.__getitem__)
        # Copies first, since a result can be a view of what is about to be assigned.
        copies = [self._result(x, sources) if isinstance(x, Tensor) else x for x in produced]
        results = []
        for spec, value in zip(program.graph_signature.output_specs, copies, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(value)
            else:
                _require_alone(targets[spec.target], spec.target, used)
                targets[spec.target].assign(value)
        return results

    def _result(self, y: Tensor, sources: Sequence[Tensor]) -> Any:
        def refuse(*_: Any) -> NoReturn:
            raise GradientError(self._refusal)

        if self._refusal and is_smooth(y):
            return with_pull_back([y], sources, refuse)[0]
        return y.clone()


def _is_plain(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return bool(x.is_contiguous() and not x.storage_offset())
    if isinstance(x, Tensor):
        strided = x.view_.to_backing.strided if x.view_ else (0, ())
        return x.is_contiguous() and strided is not None and not strided[0]
    return not isinstance(x, np.ndarray) or x.flags.c_contiguous


def _require_alone(x: Tensor, name: str, used: Sequence[Tensor]) -> None:
    """The export took its inputs to be apart, so none of them would see a write to another."""
    if sum(other.backing is x.backing for other in used) > 1:
        raise ArgumentError(
            f"this module writes to {name}, which shares its memory with another of its tensors; "
            "pass a .clone()"
        )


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
            (bounds.lower <= 2 or int(bounds.lower) <= own)
            and (not bounds.upper.is_Integer or own <= int(bounds.upper))
        )
        return bool(is_inside) and sizes.setdefault(size.node.expr, own) == own

    shape, wanted, dtype = getattr(given, "shape", ()), tuple(expected.shape), expected.dtype
    if dtype.is_complex:
        wanted, dtype = (*wanted, 2), dtype.to_real()
    if len(shape) != len(wanted) or not all(map(fits, wanted, shape)):
        raise ShapeError(
            f"{node.name} has shape {shape}, but this program was exported for {wanted}; "
            "export it with wider dynamic_shapes, or import the module itself"
        )
    if getattr(given, "dtype", None) is not as_dtype(dtype):
        raise DTypeError(
            f"{node.name} must be a tensor of {as_dtype(dtype)}, as it was in the export"
        )
