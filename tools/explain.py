"""`explain`: a function's forward pass, its derived backward, and the kernels that they become."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from textwrap import indent
from typing import Any

from rich.text import Text

from ..codegen.backends import backend_for
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.printing import Printer
from ..dsl.ir.scan_kernel import ScanKernel
from ..dsl.ir.values import Input, Scan, Value, topological
from ..graph import autodiff
from ..graph.computation import Computation
from ..graph.network import graph_of, in_source_order
from ..graph.passes.inlining import inline_views
from ..graph.passes.simplify import merge_equal_values, settle_choices
from ..graph.pipeline import after_each_pass
from ..graph.planning.plan import Plan
from ..runtime.building import regions_of
from ..schedules.records import winners
from ..tracing.function import as_function
from .reports import Report


@dataclass(repr=False)
class Explanation(Report):
    """What `explain` returns. Each part is text in index notation.

    `rewrites` says what was given a faster form, and why something that looks as if it could be
    was not. `passes` has the name of each pass, in order, with the graph
    or the plan that it left.
    """

    inputs: str
    forward: str
    backward: str
    kernels: str
    rewrites: str
    passes: dict[str, str] = field(default_factory=dict, kw_only=True)

    def __repr__(self) -> str:
        parts = {"Inputs": self.inputs, "Forward": self.forward, "Backward": self.backward}
        parts |= {f"After {name!r}": text for name, text in self.passes.items()}
        parts |= {"Kernels": self.kernels, "Rewrites": self.rewrites}
        return "\n\n".join(
            f"{title}\n{indent(text, '  ')}" for title, text in parts.items() if text
        )

    def __rich__(self) -> Text:
        return Text(repr(self))


def explain(f: Callable[..., Any], *args: Any, passes: bool = False, **kwargs: Any) -> Explanation:
    """Describe `f(*args)` and its gradient for the float arguments. Nothing is compiled or run.

    A function that takes gradients itself, such as a training step, is described as it is. With
    `passes`, the graph after each of the compiler's passes is shown too.

    >>> def square_sum(x):
    ...     return eg.sum(lambda i: x[i] * x[i])
    >>> print(eg.explain(square_sum, eg.zeros(8)).backward)
    dx[i] = 2 * (dy * x[i])
    >>> list(eg.explain(square_sum, eg.zeros(8), passes=True).passes)[-3:]
    ['fit to arrays', 'shift operands', 'plan scan bodies']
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
    # The stages much as they were written, less copies, views and repeats.
    written = inline_views([*computation.outputs, *computation.updates.values()])
    for value in in_source_order(graph_of(settle_choices(merge_equal_values(written)))):
        if value.origin.backward or any(operand in backward for operand in value.operands):
            backward[value] = None
        else:
            forward.append(value)
    sections = inputs, printer.lines(forward), printer.lines(backward)
    machine = traced.device.machine
    regions = regions_of(winners(machine))
    plans = dict(after_each_pass(computation, backend_for(machine).limits, (), regions))
    *_, plan = plans.values()
    kernels = _kernel_lines(plan, Printer(plan.computation.inputs))
    remarks = dict.fromkeys(
        line for plan in plans.values() for line in _remarks(plan.computation.roots)
    )
    texts = ("\n".join(lines) for lines in (*sections, kernels, remarks))
    return Explanation(*texts, passes=dict(_pass_texts(plans)) if passes else {})


def _remarks(roots: Sequence[Value]) -> Iterator[str]:
    for value in topological(roots):
        if value.remark:
            yield f"{value.origin.label}, line {value.origin.line}: {value.remark}"
        if isinstance(value, Scan):
            yield from _remarks(value.results)


def _pass_texts(plans: Mapping[str, Plan]) -> Iterator[tuple[str, str]]:
    before = ""
    for name, plan in plans.items():
        printer = Printer(plan.computation.inputs)
        if plan.jobs:
            text = "\n".join(_job_lines(plan, printer))
        else:
            lines = printer.lines(in_source_order(plan.graph))
            roots = ", ".join(map(printer.name, plan.computation.roots))
            text = "\n".join([*lines, f"return {roots}"])
        yield name, "no change" if text == before else text
        before = text


def _job_lines(plan: Plan, printer: Printer) -> Iterator[str]:
    def placed(value: Value) -> str:
        if not (storage := plan.storage.get(value)):
            return printer.name(value)
        is_in_arena = storage.external is None
        place = f"arena byte {storage.offset}" if is_in_arena else f"array {storage.external}"
        return f"{printer.name(value)} in {place}"

    for number, job in enumerate(plan.jobs, 1):
        task = job.task
        lines = _equations(task, printer) if isinstance(task, Kernel) else printer.lines([task])
        yield f"{number}. stores {', '.join(map(placed, job.writes))}"
        if not isinstance(task, Kernel) and task in plan.bodies:
            lines[2:] = (f"        {line}" for line in _job_lines(plan.bodies[task], printer))
        yield from (f"     {line}" for line in lines)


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
        lines = _equations(kernel, printer)
        stored = ", ".join(map(printer.name, kernel.outputs))
        yield f"{number}. {kernel.name} ({_kind(kernel)}) stores {stored}"
        if first_of.setdefault(kernel.key, number) == number:
            yield from (f"     {line}" for line in lines)
        else:
            operands = ", ".join(map(printer.name, kernel.inputs))
            yield f"     the same code as {first_of[kernel.key]}, on {operands}"


def _equations(kernel: Kernel, printer: Printer) -> list[str]:
    if not isinstance(kernel, ScanKernel):
        return printer.lines(kernel.stages)
    scan = kernel.scan
    given = (
        f"{printer.name(p)} from {printer.name(x)}"
        for p, x in zip(scan.params, scan.inputs, strict=True)
    )
    lines = [
        f"{'backwards ' * scan.reverse}for each of {scan.length} steps, given {', '.join(given)}:"
    ]
    lines += (f"    {line}" for inner in kernel.body for line in _equations(inner, printer))
    lines += [f"    yield {', '.join(map(printer.name, scan.results))}"]
    results = (f"{printer.name(scan.results[k])}" for k in kernel.positions)
    return [
        *lines,
        f"{', '.join(map(printer.name, kernel.outputs))} = results for {', '.join(results)}",
    ]


def _kind(kernel: Kernel) -> str:
    if isinstance(kernel, ScanKernel):
        return f"scan, in up to {math.prod(split.extent for split in kernel.splits)} parts"
    contractions = sum(step.contraction is not None for step in kernel.steps)
    if contractions:
        return "contraction" if contractions == 1 else f"{contractions} contractions"
    return "reduction" if any(stage.reducer for stage in kernel.stages) else "elementwise"
