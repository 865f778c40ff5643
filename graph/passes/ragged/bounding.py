"""Gives each ragged axis its capacity as its extent, and a bound that stops its loops at its length.

What lies past a length may be anything, and no term or read ever takes it in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.conditions import guards_of, implies, is_affine
from ....dsl.ir.dtypes import INT64
from ....dsl.ir.expr import TRUE, Expr, reads, walk
from ....dsl.ir.lengths import capacities, capacity, is_ragged
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.supplied import supplied
from ....dsl.ir.values import (
    Computed,
    Input,
    Scan,
    Scatter,
    Sizes,
    Stage,
    Value,
    identity_of,
    mapped,
    stage_over,
    topological,
)
from ...planning.plan import Plan


def bound_lengths(plan: Plan) -> Plan:
    computation = plan.computation
    if not (sizes := computation.sizes):
        return plan
    new: dict[Value, Value] = {}
    for value in topological([*computation.inputs, *computation.roots]):
        if isinstance(value, Computed):
            new[value] = _bounded(value, new, sizes)
        elif isinstance(value, Scan):
            new[value] = _bounded_scan(value, new, sizes)
        else:
            own = value.with_operands(new.__getitem__)
            is_static = (shape := capacities(value.shape)) == value.shape
            new[value] = own if is_static else replace(own, shape=shape)
    roots = [new[root] for root in computation.roots]
    shapes = {new[value]: shape for value, shape in plan.live_shapes.items() if value in new}
    computation = computation.with_roots(roots).with_inputs(new)
    return replace(plan, computation=computation, live_shapes=shapes)


def guards_in(value: Computed) -> dict[Expr, Expr]:
    """For each read, a condition that holds wherever it matters what the read gives."""
    outer = value.needed
    bounds = algebra.all_of(t for t in algebra.conjuncts(outer) if is_affine(t) and not reads(t))
    return guards_of(value.body, outer) | dict.fromkeys(reads(*value.expressions[1:]), bounds)


def _below_lengths(indices: Iterable[Expr], extents: Iterable[int], known: Expr) -> Expr:
    pairs = zip(indices, extents, strict=True)
    terms = (affine.less(index, affine.integer(n)) for index, n in pairs if is_ragged(n))
    return algebra.all_of(term for term in terms if not implies(known, term))


def _bounded(value: Computed, new: Mapping[Value, Value], sizes: Sizes) -> Value:
    if not _has_lengths(value) and not any(is_ragged(n) for v in value.operands for n in v.shape):
        return value.with_operands(new.__getitem__)
    guards = guards_in(value)

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        match node.op:
            case Op.VAR:
                return affine.variable(node.value.slot, node.capacity, node.value.role)
            case Op.SIZE:
                return supplied(node.value, sizes)
            case Op.READ:
                inside = _below_lengths(node.args, node.value.shape, guards.get(node, TRUE))
                return algebra.masked(lowered(inside), algebra.read(new[node.value], args))
            case Op.FLOORDIV if node.span:
                # The clamp changes nothing below the lengths, but spares a read its mask.
                return affine.smaller(algebra.rebuild(node, args), affine.integer(node.hi))
        return None

    def lowered(e: Expr) -> Expr:
        return algebra.rewrite(e, rule)

    def bounds(variables: Iterable[Expr]) -> Iterator[Expr]:
        for var in (var for var in variables if is_ragged(var.extent)):
            yield affine.less(lowered(var), lowered(affine.integer(var.extent)))

    own = value.rewritten(rule)
    own = replace(own, shape=capacities(own.shape), extents=capacities(own.extents))
    if isinstance(own, Scatter):
        assert isinstance(value, Scatter)
        inside = lowered(_below_lengths(value.indices, value.shape, value.where))
        where = algebra.both(own.where, inside, *bounds(value.variables))
        return replace(own, base=new[value.base], where=where)
    assert isinstance(own, Stage) and isinstance(value, Stage)
    where, domain = (
        algebra.both(own.where, *bounds(value.reduce_axes)),
        algebra.both(own.domain, *bounds(value.axes)),
    )
    if own.reducer and own.sweep and max(own.sweep.slots) >= len(own.shape):
        where = algebra.both(where, domain)  # a sweep skips a tile that has no terms
    if own.reducer and all(extent == 1 for extent in own.extents):
        body = algebra.select(where, own.body, identity_of(own.reducer, own.dtype))
        return replace(own, body=body, reducer=Reducer.NONE, extents=(), where=TRUE, domain=domain)
    return replace(own, where=where, domain=domain)


def _has_lengths(value: Value) -> bool:
    if isinstance(value, Scan):
        return is_ragged(value.length) or any(
            map(_has_lengths, topological([*value.params, *value.results]))
        )
    if isinstance(value, Computed):
        nodes = walk(*value.variables, *value.expressions)
        return any(node.span for node in nodes) or any(map(is_ragged, value.shape))
    return any(map(is_ragged, value.shape))


def _bounded_scan(scan: Scan, new: Mapping[Value, Value], sizes: Sizes) -> Scan:
    """Its step is bounded when that gets a plan of its own. Steps past the length change nothing."""
    own = scan.with_operands(new.__getitem__)
    if not _has_lengths(scan):
        return own
    param = replace(sizes, is_outermost=False)
    own = replace(own, inputs=(*own.inputs, sizes), params=(*own.params, param))
    if not is_ragged(scan.length):
        return own
    step, count = Input(shape=(), dtype=INT64), scan.carries
    number = affine.variable(0, capacity(scan.length))
    is_live = affine.less(step.element, affine.integer(scan.length))
    idle = [
        *(carry.element for carry in scan.params[:count]),
        *(algebra.const(0, result.dtype) for result in scan.results[count:]),
    ]
    results = (
        mapped(result, algebra.select(is_live, result.element, otherwise))
        for result, otherwise in zip(scan.results, idle, strict=True)
    )
    numbers = stage_over([number], number, origin=scan.origin, order=scan.order)
    return replace(
        own,
        inputs=(*own.inputs[:count], numbers, *own.inputs[count:]),
        params=(*own.params[:count], step, *own.params[count:]),
        results=tuple(results),
        live=(scan.length, scan.results),
        sequences=scan.sequences + 1,
        length=capacity(scan.length),
    )
