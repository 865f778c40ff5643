"""The derivative of one stage, as further stages. So it can be differentiated again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...base.integers import ceil_div
from ...base.origin import Origin
from ..ir import affine
from ..ir.algebra import (
    all_of,
    apply,
    both,
    cast,
    conjuncts,
    const,
    masked,
    negation,
    read,
    substitute,
)
from ..ir.conditions import is_affine, pruned, simplified
from ..ir.expr import FALSE, TRUE, Expr, Role, in_order, point_count, reads, walk
from ..ir.hoisting import Hoister
from ..ir.lengths import capacity
from ..ir.operations import Op, Reducer
from ..ir.solver import Preimage, solve
from ..ir.values import Computed, Scatter, Stage, Value, filled, identity_of, is_filled, stage_over
from .partials import Adjoint, adjoints_of_reads, differentiable_reads, element_at

# A gather may do this many times the forward's work before a scatter is the cheaper form.
_GATHER_OVERHEAD = 3
_PRODUCT_BLOCK = 16


@dataclass(frozen=True)
class Cotangent:
    """A gradient, or a share of one. It is zero outside `support`, a condition on its axes."""

    value: Value
    support: Expr = TRUE


def gradient_operands(value: Computed) -> list[Value]:
    """The operands that a gradient can flow to."""
    if not value.dtype.is_floating_point:
        return []
    base = [value.base] if isinstance(value, Scatter) else []
    return base + [node.value for node in differentiable_reads(value.body)]


def pull_back(
    value: Computed, cotangent: Cotangent, wanted: Callable[[Value], bool]
) -> Iterator[tuple[Value, Cotangent]]:
    """The shares that the operands of `value` get of its cotangent."""
    origin = replace(value.origin, backward=True)
    hoister = Hoister(origin, dict(zip(value.variables, value.index_names, strict=False)))
    stored = None
    if isinstance(value, Scatter):
        support = substitute(cotangent.support, dict(zip(value.axes, value.indices, strict=True)))
        remaining = both(value.where, support)
        term, base = scatter_adjoints(value, cotangent, wanted(value.base), origin)
        seed = Adjoint(both(remaining, term.guard), term.value)
        if wanted(value.base):
            yield value.base, replace(cotangent, value=base)
    else:
        assert isinstance(value, Stage)
        remaining = both(value.where, cotangent.support)
        seed = term_adjoint(value, cotangent, hoister)
        if not value.reducer and value.dtype is value.dtype.working:
            stored = value.element
    for access, adjoint in adjoints_of_reads(value.body, seed, wanted, stored).items():
        if share := _transpose(access, adjoint, value, hoister):
            yield access.value, Cotangent(share, _support(access, adjoint.guard, remaining))


def total(target: Value, shares: Sequence[Cotangent]) -> Cotangent:
    """The sum of a value's shares, in its own type."""
    origin = shares[0].value.origin
    scatters = [s.value for s in shares if _scatters_into_zeros(s.value)]
    dense = [s.value for s in shares if not _scatters_into_zeros(s.value)]
    hints = target.index_names or (dense[0].index_names if dense else ())
    names = dict(zip(target.axes, hints, strict=False))

    def stage(body: Expr) -> Value:
        return stage_over(target.axes, body, names=names, origin=origin)

    result = dense[0] if dense else scatters.pop(0)
    for value in dense[1:]:
        result = stage(
            apply(Op.ADD, element_at(result, target.axes), element_at(value, target.axes))
        )
    # Scatters land on the running sum, so a tied embedding needs no second table of zeros.
    for scatter in scatters:
        assert isinstance(scatter, Scatter)
        if result.dtype is not scatter.dtype:
            result = stage(element_at(result, target.axes))
        result = replace(scatter, base=result).renewed()
    if result.dtype is not target.dtype:
        result = stage(cast(result.element, target.dtype))
    if target.name and not result.name:
        result.name = f"d{target.name}"
    common = set.intersection(*(set(conjuncts(share.support)) for share in shares))
    return Cotangent(result, all_of(common))


def _scatters_into_zeros(value: Value) -> bool:
    is_sum = isinstance(value, Scatter) and value.reducer is Reducer.SUM
    return is_sum and is_filled(value.operands[0], const(0, value.dtype))


def _support(access: Expr, guard: Expr, remaining: Expr) -> Expr:
    """A condition on the axes of the tensor that is read, outside which the read gives it nothing.

    It keeps conditions on position, and those that removed terms. A choice by value, such as a
    ReLU's, is left out: carrying that would put a mask in every contraction upstream.
    """
    target: Value = access.value
    preimage = solve(in_order(access.free), access.args, target.axes)
    kept = (
        substitute(term, preimage.values)
        for term in conjuncts(guard)
        if term.free <= access.free
        and (is_affine(term) or not reads(term) or term in conjuncts(remaining))
    )
    terms = conjuncts(all_of((preimage.guard, *kept)))
    return pruned(all_of(term for term in terms if term.free.isdisjoint(preimage.free)))


def term_adjoint(stage: Stage, cotangent: Cotangent, hoister: Hoister) -> Adjoint:
    """The adjoint of one term of the stage's reduction."""
    guard = both(stage.where, cotangent.support)
    g = element_at(cotangent.value, stage.axes)
    match stage.reducer:
        case Reducer.MAX | Reducer.MIN:
            wins = _wins(stage.reducer, stage.body, stage.element)
            one = masked(wins, const(1, g.dtype))
            ties = hoister.stage(stage.axes, one, Reducer.SUM, stage.reduce_axes, stage.where)
            share = stage_over(
                stage.axes, _tie_share(g, stage, ties), names=hoister.names, origin=hoister.origin
            )
            return Adjoint(both(guard, wins), share.element)
        case Reducer.LOGSUMEXP:
            weight = apply(Op.EXP, apply(Op.SUB, stage.body, stage.element))
            return Adjoint(guard, apply(Op.MUL, g, weight))
        case Reducer.PROD:
            return Adjoint(guard, apply(Op.MUL, g, _other_factors(stage, hoister.origin)))
    return Adjoint(guard, g)


def scatter_adjoints(
    scatter: Scatter, cotangent: Cotangent, is_base_wanted: bool, origin: Origin
) -> tuple[Adjoint, Value]:
    """Find the adjoint of one term of a scatter, and the gradient of its base."""
    reducer, base, axes = scatter.reducer, scatter.base, scatter.axes
    g, result = element_at(cotangent.value, scatter.indices), read(scatter, scatter.indices)
    if reducer is Reducer.SUM:
        return Adjoint(TRUE, g), cotangent.value
    if reducer is Reducer.LOGSUMEXP:  # only segments make one, and its base is a constant
        weight = apply(Op.EXP, apply(Op.SUB, scatter.body, result))
        return Adjoint(TRUE, apply(Op.MUL, g, weight)), cotangent.value
    wins, one = _wins(reducer, scatter.body, result), const(1, scatter.dtype)
    # A base that stands for no terms at all takes no share from terms that are infinite too.
    is_empty = is_filled(base, identity_of(reducer, base.dtype)) and not is_base_wanted
    base_wins = FALSE if is_empty else _wins(reducer, base.element, scatter.element)
    ties = Scatter(
        shape=scatter.shape,
        dtype=scatter.dtype,
        origin=origin,
        index_names=scatter.index_names,
        base=stage_over(axes, masked(base_wins, one), origin=origin),
        extents=scatter.extents,
        indices=scatter.indices,
        body=masked(wins, one),
        where=scatter.where,
        reducer=Reducer.SUM,
    )
    share = stage_over(
        axes, _tie_share(element_at(cotangent.value, axes), scatter, ties), origin=origin
    )
    own = stage_over(axes, masked(both(cotangent.support, base_wins), share.element), origin=origin)
    return Adjoint(wins, read(share, scatter.indices)), own


def _wins(reducer: Reducer, term: Expr, result: Expr) -> Expr:
    """Whether a term is the maximum, or minimum. A NaN result is beaten by no term, and passes to all."""
    return negation(apply(Op.LT, *((term, result) if reducer is Reducer.MAX else (result, term))))


def _tie_share(g: Expr, result: Value, ties: Value) -> Expr:
    """Terms that tie share the gradient."""
    nan, count = const(math.nan, g.dtype), apply(Op.MAX, ties.element, 1)
    return apply(Op.DIV, g, apply(Op.SELECT, _is_nan(result.element), nan, count))


def _spare(slot: int, extent: int) -> Expr:
    return affine.variable(slot, extent, Role.SPARE)


def _is_nan(e: Expr) -> Expr:
    return negation(apply(Op.EQ, e, e))


def _other_factors(stage: Stage, origin: Origin) -> Expr:
    """The product of all terms but the current one, with no division: exact at zeros, to any order.

    Terms are grouped into blocks, and those into blocks again, which keeps the work linear.
    """
    axes, count = stage.axes, math.prod(stage.extents)
    position = affine.flat_index(stage.reduce_axes, stage.extents)
    term = _spare(0, count)
    digits = dict(zip(stage.reduce_axes, affine.unflatten(term, stage.extents), strict=True))
    factor = apply(Op.SELECT, stage.where, stage.body, const(1, stage.dtype))
    level = stage_over((*axes, term), substitute(factor, digits), origin=origin)
    result = const(1, stage.dtype)
    while capacity(level.shape[-1]) > 1:
        siblings, level = _block_products(level)
        result = apply(Op.MUL, result, read(siblings, (*axes, position)))
        position = affine.floordiv(position, _PRODUCT_BLOCK)
    return result


def _block_products(factors: Stage) -> tuple[Stage, Stage]:
    """Along the last axis: the product of each factor's siblings, and that of each whole block."""
    *axes, own = factors.axes
    offset = _spare(0, min(own.capacity, _PRODUCT_BLOCK))

    def product(axis: Expr, block: Expr, keep: Expr) -> Stage:
        member = affine.combine((_PRODUCT_BLOCK, block), (1, offset))
        where = both(keep, affine.less(member, affine.integer(own.extent)))
        body = read(factors, (*axes, member))
        return stage_over((*axes, axis), body, Reducer.PROD, [offset], where, origin=factors.origin)

    itself = affine.is_zero(affine.minus(offset, affine.mod(own, _PRODUCT_BLOCK)))
    block = _spare(1, ceil_div(own.extent, _PRODUCT_BLOCK))
    siblings = product(own, affine.floordiv(own, _PRODUCT_BLOCK), negation(itself))
    return siblings, product(block, block, TRUE)


def _transpose(access: Expr, adjoint: Adjoint, source: Computed, hoister: Hoister) -> Value | None:
    """The tensor `dX[subscripts] += adjoint`, for a read `X[subscripts]`."""
    target: Value = access.value
    guard = pruned(adjoint.guard)
    if guard is FALSE or not source.work:
        return None
    placing = [var for var in source.variables if var in access.free]
    summed = [var for var in source.variables if var not in access.free and var.op is Op.VAR]
    preimage = solve(placing, access.args, target.axes)
    if not preimage.free:
        return _placed(access, Adjoint(guard, adjoint.value), placing, summed, preimage, hoister)
    overlap = point_count((*preimage.free, *summed))
    if preimage.searched or target.size * overlap > _GATHER_OVERHEAD * source.work:
        zeros = filled(target.shape, 0, adjoint.value.dtype, origin=hoister.origin)
        return Scatter(
            shape=target.shape,
            dtype=zeros.dtype,
            origin=hoister.origin,
            index_names=source.index_names,
            base=zeros,
            extents=tuple(var.extent for var in source.variables),
            indices=access.args,
            body=adjoint.value,
            where=guard,
            reducer=Reducer.SUM,
        )
    return _gathered(access, Adjoint(guard, adjoint.value), summed, preimage, hoister)


def _placed(
    access: Expr,
    adjoint: Adjoint,
    placing: list[Expr],
    summed: list[Expr],
    preimage: Preimage,
    hoister: Hoister,
) -> Value:
    """No two points of `placing` share an element: sum first, then move each sum into place."""
    target: Value = access.value
    whole = set(access.args) <= {*placing, affine.integer(0)} and preimage.guard is TRUE
    if whole and tuple(index.extent for index in access.args) == target.shape:
        return hoister.stage(access.args, adjoint.value, Reducer.SUM, summed, adjoint.guard)
    if summed:
        sums = hoister.stage(placing, adjoint.value, Reducer.SUM, summed, adjoint.guard)
        element = read(sums, placing)
    else:
        element = masked(*adjoint)
    body = simplified(masked(preimage.guard, substitute(element, preimage.values)))
    return stage_over(target.axes, body, names=_axis_names(access, hoister), origin=hoister.origin)


def _gathered(
    access: Expr, adjoint: Adjoint, summed: list[Expr], preimage: Preimage, hoister: Hoister
) -> Value:
    """Several points land on one element, as in a convolution: sum over them."""
    target: Value = access.value
    # The solution speaks of the target's axes, whose slots the summed variables may hold now.
    moved = {var: _spare(k, var.extent) for k, var in enumerate(summed)}
    body, guard = (substitute(e, preimage.values | moved) for e in (adjoint.value, adjoint.guard))
    guard = both(guard, preimage.guard)
    names = _axis_names(access, hoister) | {moved[v]: hoister.names.get(v, "") for v in summed}

    # Behind a stride, an axis `j` appears as `j // s` and `j % s`. With an axis for each, the sum
    # is a plain contraction again, and a view interleaves its phases.
    phases, positions, split = [], list(target.axes), {}
    phase_indices, position_indices = [], list(target.axes)
    for k, axis in enumerate(target.axes):
        shifted = next((n for n in walk(body, guard) if _divides(n, axis)), None)
        if shifted is not None:
            x, stride = shifted.args[0], shifted.args[1].value
            phases.append(_spare(len(summed) + k, stride))
            positions[k] = _spare(len(summed) + len(positions) + k, x.ends[1] // stride + 1)
            split[axis] = affine.combine((stride, positions[k]), (1, phases[-1]), constant=-x.lo)
            phase_indices.append(affine.mod(x, stride))
            position_indices[k] = affine.floordiv(x, stride)
    body, guard = substitute(body, split), substitute(guard, split)
    stage = Hoister(hoister.origin, names).stage(
        (*phases, *positions), body, Reducer.SUM, (*moved.values(), *preimage.free), guard
    )
    if phases:
        element = read(stage, (*phase_indices, *position_indices))
        stage = stage_over(target.axes, element, names=names, origin=hoister.origin)
    return stage


def _divides(node: Expr, axis: Expr) -> bool:
    return affine.is_division(node) and affine.split(node.args[0])[0] == {axis: 1}


def _axis_names(access: Expr, hoister: Hoister) -> dict[Expr, str]:
    target: Value = access.value
    pairs = zip(target.axes, access.args, strict=True)
    return {axis: hoister.names.get(index, "") for axis, index in pairs}
