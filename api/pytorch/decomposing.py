"""What PyTorch makes of an operator that we lack: a graph for its results, and one for its gradients.

A decomposition promises the right values only. Differentiating it would give NaN in the branch that a
`where` hides, so the gradient comes from PyTorch's own formula.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..base.errors import ArgumentError, first_line
from .private import FakeTensorMode, decompositions, is_composite, python_kernel, pytree, schema_of
from .symbols import Assumptions, new_symbols


@dataclass(frozen=True)
class Open:
    """A size that changes: the one at `number` among a call's, with an example of it."""

    number: int
    example: int


@dataclass(frozen=True)
class Blank:
    """A tensor, for all that a graph can know of it."""

    shape: tuple[int | Open, ...]
    dtype: Any


@dataclass(frozen=True)
class Call:
    operator: Any
    arguments: Any = field(compare=False)  # (args, kwargs), with blanks for tensors
    key: str  # they as text, which tells 1 from 1.0 and True
    examples: tuple[int, ...] = ()  # of its open sizes

    @property
    def blanks(self) -> list[Blank]:
        return [x for x in pytree.tree_leaves(self.arguments) if isinstance(x, Blank)]

    def apply(self, f: Callable[..., Any], tensors: Sequence[Any], sizes: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        arguments = pytree.tree_map_only(Open, lambda size: sizes[size.number], self.arguments)
        args, kwargs = pytree.tree_map_only(Blank, lambda _: next(remaining), arguments)
        return f(
            *(list(x) if isinstance(x, list) else x for x in args), **kwargs
        )  # fx's are frozen


def definition_of(operator: Any) -> Callable[..., Any] | None:
    """The operator in terms of others."""
    definition: Callable[..., Any] | None = operator.decompose if is_composite(operator) else None
    return python_kernel(operator) or definition or decompositions().get(operator)


def _graph(
    f: Callable[..., Any],
    blanks: Sequence[Blank],
    wanted: Sequence[bool],
    examples: Sequence[int],
    what: str,
) -> Any:
    """`f` takes the open sizes, and then the tensors. The graph has the `assumptions` that it made."""
    environment, sizes = new_symbols(examples) if examples else (None, [])
    mode = FakeTensorMode(
        allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=environment
    )

    def trace(f: Callable[..., Any], wanted: Sequence[bool]) -> Any:
        with mode:
            shapes = (
                [sizes[n.number] if isinstance(n, Open) else n for n in b.shape] for b in blanks
            )
            tensors = [
                torch.empty(shape, dtype=b.dtype) for shape, b in zip(shapes, blanks, strict=True)
            ]
            for x, is_wanted in zip(tensors, wanted, strict=False):
                x.requires_grad_(is_wanted)
            return make_fx(lambda *inputs: f(*inputs))(*sizes, *tensors)

    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            module = trace(f, wanted)
            schemas = (schema_of(node.target) for node in module.graph.nodes)
            if any(schema and schema.is_mutable for schema in schemas):
                module = trace(torch.func.functionalize(module), ())
    except Exception as error:  # a custom operator's own code, too
        raise ArgumentError(f"PyTorch cannot trace {what}: {first_line(error)}") from error
    module.assumptions = Assumptions.about(sizes)
    return module


@functools.lru_cache(maxsize=1024)
def forward_of(call: Call) -> Any:
    """A graph from the call's open sizes and tensors to its results."""
    definition = definition_of(call.operator)
    assert definition is not None

    count = len(call.examples)

    def forward(*inputs: Any) -> Any:
        results = call.apply(definition, inputs[count:], inputs[:count])
        if results is NotImplemented:
            raise NotImplementedError("it has no decomposition for these arguments")
        return tuple(results) if isinstance(results, tuple) else results  # with no field names

    return _graph(forward, call.blanks, (), call.examples, str(call.operator))


@functools.lru_cache(maxsize=1024)
def backward_of(call: Call, wanted: tuple[bool, ...], results: tuple[Blank, ...]) -> Any:
    """A graph from the call's inputs, and a cotangent for each result, to the wanted gradients.

    With it come the positions of the results that have gradients.
    """
    smooth: list[int] = []

    def backward(*inputs: Any) -> list[Any]:
        sizes, tensors = inputs[: len(call.examples)], inputs[len(call.examples) :]
        xs, dys = tensors[: len(wanted)], tensors[len(wanted) :]
        ys = pytree.tree_leaves(call.apply(call.operator, xs, sizes))
        ys = [y for y in ys if isinstance(y, torch.Tensor)]
        smooth[:] = [k for k, y in enumerate(ys) if y.requires_grad]
        if not smooth:
            return [None] * sum(wanted)
        return list(
            torch.autograd.grad(
                [ys[k] for k in smooth],
                [x for x in xs if x.requires_grad],
                [dys[k] for k in smooth],
                create_graph=True,  # for the formulas that can be differentiated again
                allow_unused=True,
            )
        )

    module = _graph(
        backward,
        [*call.blanks, *results],
        wanted,
        call.examples,
        f"the gradient of {call.operator}",
    )
    # These only stand for autograd's saving of a result, which stops no gradient.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    return module, smooth
