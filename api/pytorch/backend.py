"""The backend that `torch.compile(model, backend="eingrad")` finds through its entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base.backtraces import prepare_for_tvm
from ..base.errors import ArgumentError
from .lowering import NotLowered, lowered, notes
from .partition import Partition
from .private import leaves_sizes_open_unasked
from .reports import Fallback, new_report

prepare_for_tvm()  # while Dynamo traces


def compile_graph(module: Any, examples: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Make a function that does what one of Dynamo's graphs does. It compiles at its first call."""
    if options:
        raise ArgumentError(f"the eingrad backend takes no {' or '.join(options)}; leave that out")
    report, had_gradients = new_report(), torch.is_grad_enabled()
    try:
        graph = lowered(module, examples)
    except NotLowered as reason:
        report.fallbacks[module] = Fallback("a whole graph", str(reason), "")
        return module.forward  # type: ignore[no-any-return]
    *nodes, output = graph.nodes
    run = Partition(report, foresees=not leaves_sizes_open_unasked()).assembled(
        [node for node in nodes if node.op != "placeholder" and not notes(node).is_repeated],
        graph.find_nodes(op="placeholder"),
        output.args[0],
        {},
    )
    if notes(output).modes.has_gradients == had_gradients:
        return run

    def switching(*args: Any) -> Any:
        results = run(*args)
        torch.set_grad_enabled(not had_gradients)
        return results

    return switching
