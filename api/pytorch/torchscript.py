"""TorchScript as an exported program, by way of a record of what it runs on stand-in inputs."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import torch

from ..base.errors import ArgumentError
from .private import traced_with_data


def require_stateless(script: Any) -> None:
    """A record of its operators would leave out what it assigns to its attributes."""
    graph = script.inlined_graph  # its nodes last only as long as it is held
    for node in graph.findAllNodes("prim::SetAttr"):
        if "no_grad" not in str(node.inputsAt(0).type()):
            raise ArgumentError(
                f"this script assigns to its attribute {node.s('name')}, which cannot be imported; "
                "write to a buffer in place, or import the module itself"
            )


def gradient_refusal(script: Any) -> str:
    refusal = "a script's no_grad cannot be imported; use detach, or import the module itself"
    return refusal * ("grad_mode.no_grad" in str(script.inlined_graph))


def _require_static(graph: Any) -> None:
    """Sizes are computed on tensors too, but only those that come from the inputs are data."""
    from_inputs: set[Any] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or from_inputs.intersection(node.all_input_nodes):
            from_inputs.add(node)
            if torch.Tag.data_dependent_output in getattr(node.target, "tags", ()):
                raise ValueError("its control flow or its shapes depend on data")


def export_script(
    saved: bytes, modes: Mapping[str, bool], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # A fresh copy, which has no fused plan from earlier calls, and whose buffers may change.
    script = torch.jit.load(io.BytesIO(saved))
    for path, training in modes.items():
        _descend(script, path).training = training
    named = dict(script.named_parameters(remove_duplicate=False)) | dict(
        script.named_buffers(remove_duplicate=False)
    )

    def call(state: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for name, x in zip(named, state, strict=True):
            path, _, own = name.rpartition(".")
            setattr(_descend(script, path), own, x)
        return script(*args, **kwargs)

    state = [x.detach().clone() for x in named.values()]
    with torch.jit.optimized_execution(False):
        recorded = traced_with_data(call, state, args, kwargs)
    _require_static(recorded.graph)
    recorded.graph.eliminate_dead_code()
    recorded.recompile()

    class Shell(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return recorded(list(map(self.get_buffer, named)), args, kwargs)

    # Our graph only needs their names, so buffers serve for parameters too.
    shell = Shell()
    for name, x in zip(named, state, strict=True):
        path, _, own = name.rpartition(".")
        _descend(shell, path).register_buffer(own, x)
    return torch.export.export(shell, args, kwargs, strict=False)


def _descend(module: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        if not hasattr(module, name):
            module.add_module(name, torch.nn.Module())
        module = getattr(module, name)
    return module
