"""Compares two results of a kernel, or of a program, where they are, since on a GPU they may be gigabytes."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ...base.errors import Error
from ...dsl.ir import algebra
from ...dsl.ir.algebra import apply
from ...dsl.ir.dtypes import BOOL, DType
from ...dsl.ir.expr import reads
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Input, Stage, Value, stage_over
from ...graph.computation import Computation
from ...runtime.building import executable_for
from ...runtime.device import DeviceArray
from ..rehearsal import Candidate, Rehearsal

RANDOM_BLOCK = 65521  # a prime, so that repeating the block lines up with no axis
# Of the largest element. Sums that are only reordered stay well within it.
_ROUNDING = {DType.float64: 1e-11, DType.float32: 2e-5, DType.float16: 2e-3, DType.bfloat16: 2e-2}


def programs_agree(rehearsal: Rehearsal, candidate: Candidate, known: Candidate) -> bool:
    """Whether all results and all new state do: on the real inputs, on others, and around a NaN."""

    def scaled(x: Array) -> Array:
        factors = np.random.default_rng(0).uniform(0.5, 1.5, min(x.size, RANDOM_BLOCK))
        return x * np.resize(factors.astype(x.dtype), x.shape)

    def with_nan(x: Array) -> Array:
        (own := x.copy()).reshape(-1)[x.size // 3 :][:1] = np.nan
        return own

    for change in (None, scaled, with_nan):
        outcomes = []
        for built in (candidate, known):
            try:
                outcomes.append(rehearsal.outcome(built, change))
            except Error:  # a check has failed, as one may for inputs that were made up
                outcomes.append([])
        if len(outcomes[0]) != len(outcomes[1]):
            return False
        for a, b in zip(*outcomes, strict=True):
            if not agree(Input(shape=(math.prod(a.shape),), dtype=a.dtype), a, b, {}):
                return False
    return True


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
