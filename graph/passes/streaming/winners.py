"""Turns the element at a row's `argmax`, which is what `max(dim)` gives, back into the row's maximum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.algebra import apply
from ....dsl.ir.expr import TRUE, Expr, Role, reads
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Stage, Value
from ...network import rebuilt
from .region import written_out


def with_plain_maxima(roots: Sequence[Value]) -> list[Value]:
    """A position needs the scores a second time, bit for bit, and the maximum itself does not."""

    def visit(_: Value, value: Value) -> Value:
        if isinstance(value, Stage) and not value.reducer and value.body.op is Op.READ:
            peak = _maximum_for(value.body)
            return replace(value, body=peak) if peak else value
        return value

    return rebuilt(roots, visit)


def _maximum_for(access: Expr) -> Expr | None:
    """A read of a maximum, if `access` reads the first term that equals it."""
    indices = written_out(access.args, lambda value: value.dtype.is_integer)
    for position in reads(*indices):
        first = position.value
        if not _is_along_one_axis(first, Reducer.MIN) or first.body.op is not Op.SELECT:
            continue
        k = affine.variable(0, first.extents[0], Role.SPARE)
        wins, number, otherwise = _term(position, k).args
        if number is not k or otherwise.op is not Op.CONST or otherwise.value < k.capacity:
            continue
        term = algebra.read(access.value, [algebra.replace(e, {position: k}) for e in indices])
        is_nan = algebra.negation(apply(Op.EQ, term, term))
        for peak in reads(wins):
            is_peak = (
                _is_along_one_axis(peak.value, Reducer.MAX) and peak.value.extents == first.extents
            )
            if (
                is_peak
                and _term(peak, k) is term
                and wins is algebra.either(apply(Op.EQ, term, peak), is_nan)
            ):
                return peak
    return None


def _is_along_one_axis(value: Value, reducer: Reducer) -> bool:
    if not isinstance(value, Stage):
        return False
    return value.reducer is reducer and len(value.extents) == 1 and value.where is TRUE


def _term(access: Expr, k: Expr) -> Expr:
    """Term `k` of the element of a reduction that is read."""
    stage: Stage = access.value
    return algebra.substitute(
        stage.body, dict(zip(stage.variables, (*access.args, k), strict=True))
    )
