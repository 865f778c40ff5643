"""How one stage moves when its operands do, as further stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..ir.algebra import (
    all_of,
    apply,
    both,
    cast,
    conjuncts,
    const,
    is_movement,
    masked,
    multiplied,
    negation,
    read,
    substitute,
)
from ..ir.conditions import eliminate, is_affine
from ..ir.dtypes import BOOL
from ..ir.expr import FALSE, TRUE, Expr, in_order, reads
from ..ir.hoisting import Hoister
from ..ir.operations import Op, Reducer
from ..ir.values import Computed, Scatter, Stage, Value, filled, stage_over
from .derivative import Cotangent, scatter_adjoints, term_adjoint
from .partials import Adjoint, differentiable_reads, element_at, tangent_of


@dataclass(frozen=True)
class Tangent:
    """It is zero outside `support`, a condition on its axes, and no slope may make a NaN of that."""

    value: Value
    support: Expr = TRUE

    def at(self, indices: tuple[Expr, ...]) -> Adjoint:
        support = substitute(self.support, dict(zip(self.value.axes, indices, strict=True)))
        return Adjoint(support, element_at(self.value, indices))


def push_forward(value: Computed, tangents: Mapping[Value, Tangent]) -> Tangent | None:
    """The tangent of `value`, in its own type, given those of the operands that have one."""
    names = dict(zip(value.variables, value.index_names, strict=False))
    hoister = Hoister(replace(value.origin, backward=True), names)
    moving = {
        access: tangents[access.value].at(access.args)
        for access in differentiable_reads(value.body)
        if access.value in tangents
    }
    if isinstance(value, Scatter):
        return _of_scatter(value, tangent_of(value.body, moving), tangents.get(value.base), hoister)
    assert isinstance(value, Stage)
    if value.reducer is Reducer.SUM and _is_product(value.body):
        return _of_product(value, moving, hoister)
    is_stored = not value.reducer and value.dtype is value.dtype.working
    term = tangent_of(value.body, moving, value.element if is_stored else None)
    return None if term is None else _of_stage(value, term, hoister)


def _factors(e: Expr) -> list[Expr]:
    """Those of `a * b * c`, in order."""
    later = []
    while e.op is Op.MUL:
        e, last = e.args
        later.append(last)
    return [e, *reversed(later)]


def _is_product(e: Expr) -> bool:
    """Whether it only multiplies elements, and some are broadcast, as in a product of matrices."""
    factors = _factors(e)
    return all(map(is_movement, factors)) and any(f.free and f.free != e.free for f in factors)


def _of_product(stage: Stage, moving: Mapping[Expr, Adjoint], hoister: Hoister) -> Tangent | None:
    """A plain contraction for each factor. Its slopes are finite where it is, so it needs no masks."""
    unmasked = {access: Adjoint(TRUE, tangent.value) for access, tangent in moving.items()}
    factors = _factors(stage.body)
    total: Value | None = None
    for k, factor in enumerate(factors):
        if (tangent := tangent_of(factor, unmasked)) is None:
            continue
        term = multiplied([*factors[:k], masked(*tangent), *factors[k + 1 :]])
        share: Value = hoister.stage(stage.axes, term, Reducer.SUM, stage.reduce_axes, stage.where)
        if total:
            share = _mapped(apply(Op.ADD, total.element, share.element), stage, hoister)
        total = share
    return Tangent(total, _support(stage.where, stage, hoister)) if total else None


def _of_stage(stage: Stage, term: Adjoint, hoister: Hoister) -> Tangent:
    support = _support(both(stage.where, term.guard), stage, hoister)
    if not stage.reducer:
        return Tangent(hoister.stage(stage.axes, cast(masked(*term), stage.dtype)), support)
    if stage.reducer is not Reducer.SUM:
        term = _weighted(term, term_adjoint(stage, _ones(stage), hoister))
    where = both(stage.where, term.guard)
    total = hoister.stage(stage.axes, term.value, Reducer.SUM, stage.reduce_axes, where)
    if total.dtype is not stage.dtype:
        total = _mapped(cast(total.element, stage.dtype), stage, hoister)
    return Tangent(total, support)


def _of_scatter(
    scatter: Scatter, term: Adjoint | None, base: Tangent | None, hoister: Hoister
) -> Tangent | None:
    if term is None and base is None:
        return None
    origin = hoister.origin
    start = base.value if base else filled(scatter.shape, 0, scatter.dtype, origin=origin)
    support = base.support if base else FALSE
    if scatter.reducer is not Reducer.SUM:
        weight, of_base = scatter_adjoints(scatter, _ones(scatter), base is not None, origin)
        term = term and _weighted(term, weight)
        if base:
            counts = negation(apply(Op.EQ, of_base.element, 0))
            share = masked(both(counts, support), apply(Op.MUL, of_base.element, start.element))
            start = _mapped(share, scatter, hoister)
    if term is None:
        return Tangent(start, support)

    def scattered(onto: Value, body: Expr, reducer: Reducer) -> Scatter:
        where = both(scatter.where, term.guard)
        own = replace(scatter, base=onto, dtype=body.dtype, body=body, reducer=reducer, where=where)
        return replace(own.renewed(), origin=origin, name="", remark="")

    if support is not TRUE:
        support = scattered(_mapped(support, scatter, hoister), const(1, BOOL), Reducer.MAX).element
    return Tangent(scattered(start, term.value, Reducer.SUM), support)


def _ones(like: Value) -> Cotangent:
    """With this cotangent, the adjoint of a term is its weight in the result."""
    return Cotangent(filled(like.shape, 1, like.dtype, origin=like.origin))


def _weighted(term: Adjoint, weight: Adjoint) -> Adjoint:
    return Adjoint(both(term.guard, weight.guard), apply(Op.MUL, weight.value, term.value))


def _mapped(body: Expr, like: Value, hoister: Hoister) -> Stage:
    return stage_over(like.axes, body, origin=hoister.origin)


def _support(guard: Expr, stage: Stage, hoister: Hoister) -> Expr:
    """Where the guard holds for some term. All but its bounds becomes a stage, so that it never grows."""
    projected, stuck = eliminate(guard, stage.reduce_axes)
    bounds = [term for term in conjuncts(projected) if is_affine(term) and not reads(term)]
    rest = all_of((stuck, *(term for term in conjuncts(projected) if term not in bounds)))
    if rest.op is Op.CONST:
        return all_of((rest, *bounds))
    kept = [axis for axis in stage.axes if axis in rest.free]
    gone = in_order(rest.free.difference(kept))
    flags = hoister.stage(kept, rest, Reducer.MAX if gone else Reducer.NONE, gone)
    return all_of((read(flags, kept), *bounds))
