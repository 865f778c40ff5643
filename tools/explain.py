"""`explain`: a function's forward pass, its derived backward, and the kernels that they become."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from ..dsl.ir.kernel import Kernel
from ..dsl.ir.printing import Printer
from ..dsl.ir.values import Input, Value, topological
from ..graph import autodiff
from ..graph.network import graph_of, in_source_order
from ..graph.passes.simplify import tidied
from ..graph.planning.plan import Computation, Plan
from ..runtime.building import plan_for
from ..tracing.function import as_function
from .reports import Report


@dataclass(repr=False)
class Explanation(Report):
    """Each part is text in index notation."""

    inputs: str
    forward: str
    backward: str
    kernels: str

    def __repr__(self) -> str:
        parts = ((name.capitalize(), text) for name, text in vars(self).items() if text)
        return "\n\n".join(f"{name}\n  " + text.replace("\n", "\n  ") for name, text in parts)

    def __rich__(self) -> Text:
        return Text(repr(self))


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Describe `f(*args)` and its gradient for the float arguments. Nothing is compiled or run.

    A function that takes gradients itself, such as a training step, is described as it is.
    """
    traced, arguments = as_function(f).specialize(args, kwargs)
    computation = traced.computation
    for k, output in enumerate(computation.outputs):
        output.name = output.name or ("y" if len(computation.outputs) == 1 else f"y{k}")
    values = topological(computation.roots)
    if not any(value.origin.backward for value in values):
        # Named now, so that the gradient of t1 can be called dt1.
        for k, value in enumerate((value for value in values if not value.name), 1):
            value.name = f"t{k}"
        computation = _with_gradients(computation, computation.inputs[: len(arguments.backings)])

    printer = Printer()
    inputs = [f"{printer.name(v)}: {v.dtype}{list(v.shape)}" for v in computation.inputs]
    forward: list[Value] = []
    backward: dict[Value, None] = {}
    for value in in_source_order(
        graph_of(tidied([*computation.outputs, *computation.updates.values()]))
    ):
        if value.origin.backward or any(operand in backward for operand in value.operands):
            backward[value] = None
        else:
            forward.append(value)
    sections = inputs, printer.lines(forward), printer.lines(backward)
    plan = plan_for(computation, traced.device.machine, {})
    kernels = _kernel_lines(plan, Printer(plan.computation.inputs))
    return Explanation(*("\n".join(lines) for lines in (*sections, kernels)))


def _with_gradients(computation: Computation, arguments: Sequence[Value]) -> Computation:
    outputs, targets = (
        [v for v in values if v.dtype.is_floating_point]
        for values in (computation.outputs, arguments)
    )
    if not (outputs and targets):
        return computation
    cotangents = [Input(shape=y.shape, dtype=y.dtype, name=f"d{y.name}") for y in outputs]
    found = autodiff.gradients(outputs, cotangents, targets)
    return replace(
        computation,
        inputs=[*computation.inputs, *cotangents],
        outputs=[*computation.outputs, *found],
    )


def _kernel_lines(plan: Plan, printer: Printer) -> Iterator[str]:
    first_of: dict[str, int] = {}
    for number, kernel in enumerate(plan.kernels, 1):
        lines = printer.lines(kernel.stages)
        stored = ", ".join(map(printer.name, kernel.outputs))
        yield f"{number}. {kernel.name} ({_kind(kernel)}) stores {stored}"
        if first_of.setdefault(kernel.key, number) == number:
            yield from (f"     {line}" for line in lines)
        else:
            operands = ", ".join(map(printer.name, kernel.inputs))
            yield f"     the same code as {first_of[kernel.key]}, on {operands}"


def _kind(kernel: Kernel) -> str:
    contractions = sum(step.contraction is not None for step in kernel.steps)
    if contractions:
        return "contraction" if contractions == 1 else f"{contractions} contractions"
    return "reduction" if any(stage.reducer for stage in kernel.stages) else "elementwise"
