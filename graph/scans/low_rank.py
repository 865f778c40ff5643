"""Multiplies out a step's sums over outer products: `(I - k k') @ state` is `state - k (k' @ state)`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import TRUE, Expr
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Scan, Stage, Value, new_scope, stage_over, topological
from ..network import rebuilt
from .products import Product, added, expanded, spread_stages, summed

_REMARK = "a sum over an outer product, multiplied out"
_LEAST_GAIN = 4
_MOST_VALUES = 200  # of a step
_MOST_CONSTANT_DEPTH = 6


def with_sums_factored(scan: Scan) -> Scan:
    if len(topological(scan.results)) > _MOST_VALUES:
        return scan
    shared = list(zip(scan.params, scan.inputs, strict=True))[scan.carries + scan.sequences :]
    constants: dict[Value, Stage] = {
        param: stage for param, x in shared if (stage := _as_constant(x))
    }

    def visit(_: Value, value: Value) -> Value:
        if value in constants:  # so that an identity matrix from outside is a formula too
            return constants[value]
        if not (isinstance(value, Stage) and value.reducer is Reducer.SUM and value.where is TRUE):
            return value
        if value.work < _LEAST_GAIN * max(v.size for v in (value, *value.operands)):
            return value  # It has about as many terms as there are elements to read.
        with new_scope() as scope:
            factored = _factored(value)
        made = topological([factored], stop=lambda v: not v.is_inside(scope))
        work = sum(v.work for v in made if isinstance(v, Stage) and v.is_inside(scope))
        return replace(factored, remark=_REMARK) if work * _LEAST_GAIN <= value.work else value

    results = tuple(rebuilt(scan.results, visit))
    is_factored = any(value.remark == _REMARK for value in topological(results))
    return replace(scan.renewed(), results=results) if is_factored else scan


def _as_constant(value: Value, depth: int = 0) -> Stage | None:
    """The value as one stage that reads nothing, as an identity matrix is."""
    if not isinstance(value, Stage) or value.reducer or depth > _MOST_CONSTANT_DEPTH:
        return None
    operands = {operand: _as_constant(operand, depth + 1) for operand in value.operands}
    known = {operand: stage for operand, stage in operands.items() if stage}
    return value.rewritten(_inlining(known)) if len(known) == len(operands) else None


def _inlining(stages: Mapping[Value, Stage]) -> algebra.Rule:
    return lambda e, args: (
        stages[e.value].at(args) if e.op is Op.READ and e.value in stages else None
    )


def _factored(stage: Stage) -> Stage:
    terms = []
    for term in expanded(stage.body, spread_stages(topological([stage]))):
        over = list(stage.reduce_axes)
        for var in stage.reduce_axes:
            if (picked := _picked(term, var)) is not None:
                term = algebra.substitute_all(term, {var: picked})
                over.remove(var)
        terms.append(summed(term, over, stage.axes, stage.origin))
    return stage_over(stage.axes, added(terms), origin=stage.origin, name=stage.name)


def _picked(term: Product, var: Expr) -> Expr | None:
    """The other index of a factor that is an identity matrix in `var`. Only that term of the sum is left."""
    for factor in term:
        for other in factor.free - {var}:
            is_equal = affine.is_zero(affine.minus(var, other))
            ones = (
                algebra.cast(is_equal, factor.dtype),
                algebra.masked(is_equal, algebra.const(1, factor.dtype)),
            )
            if factor in ones and other.extent == var.extent:
                return other
    return None
