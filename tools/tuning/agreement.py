"""Compares two results of a kernel where they are, since on a GPU they may be gigabytes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ...dsl.ir import algebra
from ...dsl.ir.algebra import apply
from ...dsl.ir.dtypes import BOOL, DType
from ...dsl.ir.expr import reads
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Input, Stage, Value, stage_over
from ...graph.computation import Computation
from ...runtime.building import executable_for
from ...runtime.device import DeviceArray

# Of the largest element. Sums that are only reordered stay well within it.
_ROUNDING = {DType.float64: 1e-11, DType.float32: 2e-5, DType.float16: 2e-3, DType.bfloat16: 2e-2}


def agree(
    output: Value, actual: DeviceArray, expected: DeviceArray, inputs: Mapping[Value, DeviceArray]
) -> bool:
    """Whether they do in the output's domain, as far as the kernel's `inputs` decide that."""
    terms = algebra.conjuncts(output.domain) if isinstance(output, Stage) else ()
    domain = algebra.all_of(t for t in terms if all(e.value in inputs for e in reads(t)))
    ours, theirs = (Input(shape=output.shape, dtype=output.dtype) for _ in range(2))
    a, b = (algebra.cast(value.element, output.dtype.working) for value in (ours, theirs))
    is_close = apply(Op.EQ, a, b)
    if rounding := _ROUNDING.get(output.dtype):
        size = apply(Op.ABS, b)
        is_finite = algebra.both(domain, apply(Op.LT, size, math.inf))
        scale = stage_over((), size, Reducer.MAX, output.axes, is_finite).element
        is_near = apply(Op.LE, apply(Op.ABS, apply(Op.SUB, a, b)), apply(Op.MUL, scale, rounding))
        are_nan = algebra.both(*(algebra.negation(apply(Op.EQ, e, e)) for e in (a, b)))
        is_close = apply(Op.OR, is_close, is_near, are_nan)
    differs = stage_over((), algebra.negation(is_close), Reducer.MAX, output.axes, domain)

    arrays = {ours: actual, theirs: expected} | {e.value: inputs[e.value] for e in reads(domain)}
    device, verdict = actual.device, DeviceArray.empty((), BOOL, actual.device)
    executable = executable_for(Computation(list(arrays), [differs]), device)
    device.launch(executable, [x.address for x in arrays.values()], [verdict.address], (), None)
    return not verdict.read()
