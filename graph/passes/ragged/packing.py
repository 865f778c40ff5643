"""Merges neighbouring axes of which one is ragged, so that there are no gaps between their rows.

A batch of sequences then is one tall matrix to a product, with a single edge. The program's inputs and
outputs have no gaps at all, so they are merged too, unless kernels can find their rows by the lengths.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.conditions import implies
from ....dsl.ir.expr import ZERO, Expr, make
from ....dsl.ir.lengths import has_ragged_rows, is_ragged
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Computed, Input, Scatter, Shape, Stage, Value, topological
from ...planning.plan import Plan
from .bounding import guards_in
from .fitting import may_be_fitted

# Each old value at its own axes, as a read of the value that has taken its place.
_Elements = Mapping[Value, Expr]


def pack_rows(plan: Plan) -> Plan:
    computation = plan.computation
    if not (computation.sizes and computation.sizes.is_outermost):
        return plan
    order = topological([*computation.inputs, *computation.roots])
    arrays = (*computation.inputs, *computation.roots)
    kinds = _kinds(order, arrays, plan.limits.heeds_lengths)
    state = {*computation.updates, *computation.updates.values()}
    flat = {
        value
        for value in arrays
        if has_ragged_rows(value.shape)
        if _proper(_gapped(value.shape)) in kinds
        or value in state
        or not may_be_fitted(value.shape)
    }
    if not (kinds or flat):
        return plan
    longest_first = sorted(kinds, key=lambda kind: (-len(kind), repr(kind)))
    elements: dict[Value, Expr] = {}
    for value in order:
        if isinstance(value, Input):
            elements[value] = _packed_input(value) if value in flat else _whole(value)
        else:
            elements[value] = _packed(value, longest_first, elements)

    roots = [(_without_gaps if y in flat else _as_stage)(y, elements[y]) for y in computation.roots]
    inputs = {old: elements[old].value for old in computation.inputs}
    computation = computation.with_roots(roots).with_inputs(inputs)
    return replace(plan, computation=computation)


def _kinds(order: Sequence[Value], arrays: Sequence[Value], heeds_lengths: bool) -> set[Shape]:
    """The runs of axes to merge. One that ends with the innermost would hide an image from the passes."""
    kinds = {
        _gapped(x.shape)
        for x in arrays
        if not heeds_lengths
        or _proper(_gapped(x.shape)) != _proper(x.shape)
        or _is_only_mapped(_proper(x.shape), order)
    }
    kinds.update(
        tuple(var.extent for var in value.contraction.rows)
        for value in order
        if isinstance(value, Stage) and value.contraction
    )
    return {own for kind in kinds if any(map(is_ragged, own := _proper(kind))) and len(own) > 1}


def _is_only_mapped(kind: Shape, order: Sequence[Value]) -> bool:
    """Whether all that makes or reads such a tensor goes through its elements in order, and no others."""

    def is_in_order(value: Value) -> bool:
        if not isinstance(value, Stage):
            return isinstance(value, Input)
        own = tuple(var for var in value.variables if var is not ZERO)
        subscripts = (tuple(i for i in e.args if i is not ZERO) for e in value.reads if e.free)
        is_whole = kind in (_proper(value.shape), value.extents) and len(own) == len(kind)
        return is_whole and all(indices == own for indices in subscripts)

    users = (v for v in order if any(_proper(x.shape) == kind for x in (v, *v.operands)))
    return all(map(is_in_order, users))


def _proper(extents: Shape) -> Shape:
    return tuple(extent for extent in extents if extent != 1)


def _gapped(shape: Shape) -> Shape:
    """The leading axes, up to the last that is ragged."""
    return shape[: max((k + 1 for k, extent in enumerate(shape) if is_ragged(extent)), default=0)]


def _merged(extents: Shape, run: range) -> Shape:
    return (*extents[: run.start], math.prod(extents[run.start : run.stop]), *extents[run.stop :])


def _digits(variables: Sequence[Expr], extents: Shape, run: range) -> tuple[Expr, ...]:
    """The variables of `extents`, in terms of those with the run merged."""
    digits = affine.unflatten(variables[run.start], extents[run.start : run.stop])
    return (*variables[: run.start], *digits, *variables[run.start + 1 :])


def _element(new: Value, old: Value, run: range) -> Expr:
    own = slice(run.start, run.stop)
    row = affine.flat_index(old.axes[own], old.shape[own])
    return algebra.read(new, (*old.axes[: run.start], row, *old.axes[run.stop :]))


def _as_stage(old: Value, element: Expr) -> Value:
    """A value in the old shape, for what does not read through subscripts."""
    if element.op is Op.READ and element.value.shape == old.shape:
        return element.value  # type: ignore[no-any-return]
    return Stage(shape=old.shape, dtype=old.dtype, body=element, origin=old.origin, order=old.order)


def _without_gaps(old: Value, element: Expr) -> Value:
    run = range(len(_gapped(old.shape)))
    shape = _merged(old.shape, run)
    digits = _digits(affine.variables(shape), old.shape, run)
    body = algebra.substitute(element, dict(zip(old.axes, digits, strict=True)))
    if body.op is Op.READ and body is body.value.element and body.value.shape == shape:
        return body.value  # type: ignore[no-any-return]
    return Stage(shape=shape, dtype=old.dtype, body=body, origin=old.origin, order=old.order)


def _whole(value: Value) -> Expr:
    """As `Value.element`, but it names the value even if that is empty."""
    return make(Op.READ, value.axes, value.dtype, value)


def _packed_input(old: Input) -> Expr:
    run = range(len(_gapped(old.shape)))
    if not old.size:
        return _whole(old)
    return _element(replace(old, shape=_merged(old.shape, run), index_names=()), old, run)


def _packed(old: Value, kinds: Sequence[Shape], elements: _Elements) -> Expr:
    if not isinstance(old, Computed):
        return _whole(old.with_operands(lambda operand: _as_stage(operand, elements[operand])))

    def redirected(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.READ:
            return None
        element, shape = elements[node.value], node.value.shape
        if element.value.shape == shape:
            return algebra.read(element.value, args)
        found = algebra.substitute(element, dict(zip(node.value.axes, args, strict=True)))
        # A read outside a row gave zero, and would now give an element of the next.
        inside = algebra.inside(args, shape)
        return found if implies(guards[node], inside) else algebra.masked(inside, found)

    guards = guards_in(old)
    new = old.rewritten(redirected)
    if isinstance(new, Scatter):
        new = replace(new, base=_as_stage(new.base, elements[new.base]))
    if (run := _run_in(old, kinds, elements)) is None:
        return _whole(new)
    extents = tuple(var.extent for var in old.variables)
    merged = _merged(extents, run)
    digits = dict(zip(old.variables, _digits(affine.variables(merged), extents, run), strict=True))
    new = new.rewritten(lambda node, _: digits.get(node) if node.op is Op.VAR else None)
    names = (*old.index_names[: run.start + 1], *old.index_names[run.stop :])
    rank = 0 if isinstance(old, Scatter) else len(old.shape)
    if run.start >= rank:
        return _whole(replace(new, extents=merged[rank:], index_names=names))
    return _element(replace(new, shape=_merged(old.shape, run), index_names=names), old, run)


def _run_in(value: Computed, kinds: Sequence[Shape], elements: _Elements) -> range | None:
    """The positions of the variables to merge. They must be all of its ragged ones."""
    variables = value.variables
    rank = len(value.shape) if isinstance(value, Stage) else 0
    proper = [k for k, var in enumerate(variables) if var is not ZERO]
    for kind in kinds if value.work else ():
        for places in zip(*(proper[k:] for k in range(len(kind))), strict=False):
            run = [variables[k] for k in places]
            if (
                tuple(var.extent for var in run) == kind
                and (places[0] >= rank or places[-1] < rank)
                and not any(is_ragged(var.extent) for var in variables if var not in run)
                and _may_merge(value, run, elements)
            ):
                return range(places[0], places[-1] + 1)
    return None


def _may_merge(value: Computed, run: Collection[Expr], elements: _Elements) -> bool:
    """Taking a row's number apart costs a division, which is cheap only outside the inner loops."""
    used = [access for access in value.reads if not access.free.isdisjoint(run)]
    if isinstance(value, Stage) and value.contraction:
        return all(set(run).issubset(access.args) for access in used)
    if [var for var in value.variables if var is not ZERO][-1] not in run:
        return True
    row = affine.flat_index(list(run), [var.extent for var in run])
    places = (
        algebra.substitute(elements[e.value], dict(zip(e.value.axes, e.args, strict=True)))
        for e in used
    )
    return all(row in place.args for place in places)
