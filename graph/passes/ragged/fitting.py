"""Lets kernels work in the caller's own arrays, which have no room beyond their lengths."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ....dsl.ir import affine
from ....dsl.ir.expr import ZERO, Expr, walk
from ....dsl.ir.kernel import Kernel
from ....dsl.ir.lengths import capacity, is_ragged, least, multiples_and_rest
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Computed, Shape, Stage, Value, topological
from ...planning.plan import Job, Plan, Storage

_LEAST_ROW = 16  # elements that pay for a division


def find_gapless(plan: Plan) -> Plan:
    """Note the values whose elements lie end to end, and make more results so by giving them rows."""
    computation = plan.computation
    if not (plan.limits.heeds_lengths and computation.sizes and computation.sizes.is_outermost):
        return plan
    order = topological([*computation.inputs, *computation.roots])
    read = {operand for value in order for operand in value.operands}
    in_rows = {y: own for y in computation.outputs if y not in read and (own := _in_rows(y))}
    gapless = [*filter(_has_no_gaps, order), *in_rows.values()]
    roots = [in_rows.get(root, root) for root in computation.roots]
    shapes = {value: value.shape for value in gapless}
    return replace(plan, computation=computation.with_roots(roots), live_shapes=shapes)


def _has_no_gaps(value: Value) -> bool:
    """An empty array may have no address, and a load that is masked off still reads at the start."""
    first, *others = [extent for extent in value.shape if extent != 1] or [1]
    is_filled = all(least(extent) > 0 for extent in value.shape)
    return is_ragged(first) and not any(map(is_ragged, others)) and is_filled


def _in_rows(result: Value) -> Stage | None:
    """A result whose first axis is only a number for others, with those as its axes.

    That spares a division for each element, and it can join the kernel that makes its operands.
    """
    if not (isinstance(result, Stage) and _has_no_gaps(result)) or result.reducer or result.sweep:
        return None
    place, flat = next((k, var) for k, var in enumerate(result.axes) if var is not ZERO)
    follows_kernel = any(isinstance(e.value, Computed) and flat in e.args for e in result.reads)
    if follows_kernel and math.prod(result.shape[place + 1 :]) >= _LEAST_ROW:
        return None
    strides = sorted({1, flat.extent, *_divisors(result, flat)}, key=capacity, reverse=True)
    extents, rests = zip(*(multiples_and_rest(*pair) for pair in pairwise(strides)), strict=True)
    if any(rest != 0 for rest in rests) or min(map(least, extents)) < 1:
        return None
    if not any(map(is_ragged, extents[1:])):
        return None
    shape = (*result.shape[:place], *extents, *result.shape[place + 1 :])
    axes, end = affine.variables(shape), place + len(extents)
    position = affine.flat_index(axes[place:end], extents)
    old = dict(zip(result.axes, (*axes[:place], position, *axes[end:]), strict=True))
    own = result.rewritten(lambda node, _: old.get(node) if node.op is Op.VAR else None)
    return replace(own, shape=shape, index_names=())


def _divisors(stage: Stage, flat: Expr) -> Iterator[int]:
    """The place value of each digit that is taken of a variable."""
    for node in walk(stage.body):
        if division := affine.as_division(node):
            number, divisor = division
            inner = affine.as_division(number) if number.op is Op.FLOORDIV else None
            number, unit = inner or (number, 1)
            if number is flat:
                yield unit * divisor


def fit_to_arrays(plan: Plan) -> Plan:
    """Tell the kernels where each of the caller's arrays ends, if all who use it can keep within it."""
    shapes: dict[Storage, set[Shape | None]] = defaultdict(set)
    for value, storage in plan.storage.items() if plan.live_shapes else ():
        if storage.external is not None:
            shapes[storage].add(plan.live_shapes.get(value))
    heedless = [value for job in plan.jobs if not _knows_sizes(job, plan) for value in _uses(job)]
    for value in (*heedless, *(value for pair in plan.copies for value in pair)):
        shapes.pop(plan.storage[value], None)
    fitted = {storage: shape for storage, (shape, *rest) in shapes.items() if shape and not rest}

    def told(job: Job) -> Job:
        own = tuple(fitted.get(plan.storage[value], ()) for value in _uses(job))
        if not (any(own) and isinstance(job.task, Kernel)):
            return job
        return replace(job, task=replace(job.task, live_shapes=own))

    numbers = sorted(storage.external for storage in fitted if storage.external is not None)
    return replace(plan, jobs=list(map(told, plan.jobs)), fitted=numbers)


def _uses(job: Job) -> tuple[Value, ...]:
    return job.reads + job.writes


def _knows_sizes(job: Job, plan: Plan) -> bool:
    return isinstance(job.task, Kernel) and plan.computation.sizes in job.reads
