"""Lets kernels work in the caller's own arrays, whose rows lie end to end, with no room after them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from ....dsl.ir.kernel import Kernel
from ....dsl.ir.lengths import has_ragged_rows, is_ragged, least
from ....dsl.ir.values import Part, Scan, Scatter, Shape, Stage, Value, mapped
from ...network import rebuilt
from ...planning.plan import Job, Plan


def may_be_fitted(shape: Shape) -> bool:
    """An empty array may have no address, and a load that is masked off still reads at the start."""
    return any(map(is_ragged, shape)) and all(least(extent) > 0 for extent in shape)


def find_live_shapes(plan: Plan) -> Plan:
    """Note which values will be in such arrays, and give copies to the readers that need room."""
    computation = plan.computation
    if not (plan.limits.heeds_lengths and computation.sizes and computation.sizes.is_outermost):
        return plan
    given = set(_in_arrays([*computation.inputs, *computation.roots]))
    uneven = {value for value in given if has_ragged_rows(value.shape)}
    new: dict[Value, Value] = {}

    def needs_room(reader: Value, operand: Value) -> bool:
        """A scan needs fixed strides, and a product finds its windows by a table, which has no end."""
        if isinstance(reader, Stage) and reader.contraction and operand in given:
            return any(reader.windows(e) for e in reader.reads if e.value is operand)
        return isinstance(reader, Scan) and operand in uneven

    @cache
    def copy(value: Value) -> Value:
        return replace(mapped(value, value.element), order=value.order)

    def visit(old: Value, value: Value) -> Value:
        if copies := {new[x]: copy(new[x]) for x in old.operands if needs_room(old, x)}:
            value = value.with_operands(lambda operand: copies.get(operand, operand))
        new[old] = copy(value) if isinstance(value, Part) and old in uneven else value
        return new[old]

    computation = computation.with_roots(rebuilt(computation.roots, visit))
    shapes = {value: value.shape for value in _in_arrays([*computation.inputs, *computation.roots])}
    return replace(plan, computation=computation, live_shapes=shapes)


def _in_arrays(values: Iterable[Value]) -> Iterator[Value]:
    """A scatter is made in the memory of its base."""
    for value in (value for value in values if may_be_fitted(value.shape)):
        yield value
        while isinstance(value, Scatter):
            yield (value := value.base)


def fit_to_arrays(plan: Plan) -> Plan:
    """Tell the kernels where each array ends. One that is also copied, or cut in steps, keeps its room."""
    sizes, storage = plan.computation.sizes, plan.storage
    if not (sizes and plan.live_shapes):
        return plan
    loops = (job for job in plan.jobs if type(job.task) is not Kernel)
    heedless = [job for job in loops if isinstance(job.task, Scan) or sizes not in job.reads]
    pairs = (*plan.copies, *(job.reads + job.writes for job in heedless))
    roomy = {storage[value] for values in pairs for value in values}
    fitted = {value: own for value, own in plan.live_shapes.items() if storage[value] not in roomy}

    def told(job: Job) -> Job:
        if not isinstance(job.task, Kernel) or fitted.keys().isdisjoint(job.task.arguments):
            return job
        shapes = {value: fitted[value] for value in job.task.arguments if value in fitted}
        kernel = replace(job.task, sizes=sizes, live_shapes=shapes)
        return replace(job, task=kernel, reads=kernel.inputs)

    numbers = {number for value in fitted if (number := storage[value].external) is not None}
    return replace(plan, jobs=list(map(told, plan.jobs)), fitted=sorted(numbers))
