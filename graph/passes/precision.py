"""Rounds the factors of a streamed kernel's products to bfloat16, where their results are only seen so.

A tensor core needs two products for a float32 factor, such as attention's weights, and one for a rounded
one. The error of that rounding reaches a result only through multiples, so it is of the size of the
result's own. A sum could cancel all but that error, so only a gradient's may follow the rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...dsl.ir import algebra
from ...dsl.ir.dtypes import FLOAT32, DType
from ...dsl.ir.expr import Expr, reads, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Computed, Stage, Value, topological
from ..network import rebuilt
from ..planning.plan import Plan

_HALF = DType.bfloat16  # float16 lacks the range
# The arguments that an operation only scales, and those in which it is linear.
_SCALED = {Op.MUL: (0, 1), Op.NEG: (0,), Op.DIV: (0,), Op.CAST: (0,), Op.SELECT: (1, 2)}
_LINEAR = _SCALED | dict.fromkeys((Op.ADD, Op.SUB), (0, 1))


def round_streamed_products(plan: Plan) -> Plan:
    if not plan.limits.has_tensor_cores:
        return plan
    roots = plan.computation.roots
    order = topological(roots)
    products = [v for v in order if isinstance(v, Stage) and v.sweep and _is_dot(v)]
    in_half = {p.sweep.name for p in products if p.sweep and any(map(_is_half, p.body.args))}
    if not in_half:
        return plan
    exact, narrow = _needed_exactly(order, roots), _only_read_rounded(order, roots)
    rounded = {p for p in products if p.sweep and p.sweep.name in in_half} - exact
    rounded = {p for p in rounded if all(map(_may_round, p.body.args))}
    narrow &= {product for product in products if _is_total(product)}
    stored: dict[Value, Value] = {}
    tails: dict[Value, Value] = {}

    def in_half_type(factor: Expr) -> Expr:
        source = factor.value
        if (
            factor.op is Op.READ
            and isinstance(source, Stage)
            and not (source.reducer or source.sweep)
        ):
            half = stored.setdefault(source, _rounded(source, source.body))
            return algebra.read(half, factor.args)
        return algebra.cast(factor, _HALF)

    def from_tail(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is Op.READ and node.value in tails:
            return algebra.cast(algebra.read(tails[node.value], args), FLOAT32)
        return None

    def visit(old: Value, value: Value) -> Value:
        if isinstance(value, Computed) and not tails.keys().isdisjoint(value.operands):
            value = value.rewritten(from_tail)
        if old in rounded and isinstance(value, Stage):
            factors = (algebra.cast(in_half_type(e), FLOAT32) for e in value.body.args)
            value = replace(value, body=algebra.apply(Op.MUL, *factors))
        if old in narrow and isinstance(value, Stage):
            tails[value] = _rounded(value, value.element)
        return value

    return replace(plan, computation=plan.computation.with_roots(rebuilt(roots, visit)))


def _rounded(like: Stage, body: Expr) -> Stage:
    return Stage(
        shape=like.shape,
        dtype=_HALF,
        body=algebra.cast(body, _HALF),
        domain=like.domain,
        sweep=like.sweep,
        origin=like.origin,
        order=like.order,
        index_names=like.index_names[: len(like.shape)],
    )


def _is_dot(stage: Stage) -> bool:
    is_sum = stage.reducer is Reducer.SUM and stage.dtype is FLOAT32
    return is_sum and stage.body.op is Op.MUL and stage.contraction is not None


def _is_total(stage: Stage) -> bool:
    """Whether it sums along a side of its sweep, and so is a result of the kernel."""
    return stage.sweep is not None and max(stage.sweep.slots) >= len(stage.shape)


def _is_half(factor: Expr) -> bool:
    return factor.op is Op.CAST and factor.args[0].dtype is _HALF


def _may_round(factor: Expr) -> bool:
    """Whether it is in the half type, or is made by a sweep or a gradient, and so is no float32 data."""
    sources = (access.value for access in reads(factor))
    return _is_half(factor) or any(
        isinstance(value, Stage) and (value.sweep or value.may_recompute) for value in sources
    )


def _is_rounding(e: Expr) -> bool:
    return e.op is Op.CAST and e.dtype is _HALF


def _needed_exactly(order: Sequence[Value], roots: Sequence[Value]) -> set[Value]:
    """The values that reach a result, or anything but a multiple or a gradient's sum, unrounded."""
    exact = set(roots)
    for value in reversed(order):
        if not isinstance(value, Stage):
            exact.update(value.operands)
            continue
        needed = {value.where, value.domain}
        is_gradient = value.may_recompute
        if value in exact or (value.reducer and not (is_gradient and value.reducer is Reducer.SUM)):
            needed.add(value.body)
        for node in reversed(list(walk(*value.expressions))):
            passed = (_LINEAR if is_gradient else _SCALED).get(node.op, ())
            passed = () if node in needed and not _is_rounding(node) else passed
            needed.update(arg for k, arg in enumerate(node.args) if k not in passed)
        exact.update(access.value for access in value.reads if access in needed)
    return exact


def _only_read_rounded(order: Sequence[Value], roots: Sequence[Value]) -> set[Value]:
    """Such a value is better rounded before it is stored."""
    whole = set(roots)
    for value in order:
        if not isinstance(value, Stage):
            whole.update(value.operands)
            continue
        users = (node for node in walk(*value.expressions) if not _is_rounding(node))
        taken = (value.body, *(arg for node in users for arg in node.args))
        whole.update(e.value for e in taken if e.op is Op.READ)
    return set(order) - whole
