"""Conditions such as `dst[e] == n`, in which data fixes one index, given the others.

Such an index needs no loop. If it is an axis of the result, the reduction becomes a scatter, whose time
is in proportion to the edges `e`. This happens at capture, so that no gradient loops over both.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import affine, algebra
from .conditions import bound_on, pruned
from .dtypes import BOOL, FLOAT32, FLOAT64
from .expr import FALSE, TRUE, Expr, point_count, reads
from .operations import Op, Reducer
from .values import Computed, Scatter, Stage, filled, identity_of, mapped

# With fewer, a pass with vectors for each segment is faster than one pass that looks up.
LEAST_SEGMENTS = 8
_LONGEST_NARROW_SUM = 64  # on average, as a segment's length is not known
_MOST_NARROW_TERMS = 1024

Keys = dict[Expr, Expr]  # for each index that is fixed, its value


def fixed_indices(
    where: Expr, candidates: Collection[Expr], is_wanted: Callable[[Expr, Expr], bool] | None = None
) -> Keys:
    """Find the candidates that `where` sets equal to a lookup. No key uses an index that is fixed."""
    for term in algebra.conjuncts(where):
        for var in sorted(candidates, key=lambda var: -var.capacity) if term.op is Op.ZERO else ():
            if (bound := bound_on(var, term)) and abs(bound[0]) == 1:
                key = affine.times(bound[1], -bound[0])
                if any(e.free for e in reads(key)) and (not is_wanted or is_wanted(var, key)):
                    others = [other for other in candidates if other is not var]
                    keys = fixed_indices(algebra.substitute(where, {var: key}), others, is_wanted)
                    return {var: algebra.substitute(key, keys)} | keys
    return {}


def segment_keys(where: Expr, axes: Collection[Expr], reduce_axes: Collection[Expr]) -> Keys:
    """Find the axes of a result that the terms of its reduction look up."""
    return fixed_indices(where, axes, lambda _, key: not key.free.isdisjoint(reduce_axes))


def objection(reducer: Reducer, keys: Keys) -> str:
    """Say why a reduction over these segments is not to be a scatter, if it is not."""
    if reducer is Reducer.PROD:
        return "each segment goes through all terms, as a scattered product has no gradient"
    if (count := point_count(keys)) < LEAST_SEGMENTS:
        return f"each segment goes through all terms, which is faster for only {count} of them"
    return ""


def with_keys(body: Expr, where: Expr, keys: Keys) -> tuple[Expr, Expr]:
    """Write the keys in place of their indices. A key outside its index's range leaves no term."""
    if not keys:
        return body, where
    body, where = algebra.substitute_all([body, where], keys)
    exists = algebra.inside(list(keys.values()), [var.extent for var in keys])
    return body, pruned(algebra.both(where, exists))


def with_segment_condition(
    reducer: Reducer, axes: Sequence[Expr], reduce_axes: Sequence[Expr], body: Expr, where: Expr
) -> tuple[Expr, Expr]:
    """Move a condition on segments out of the term, as in `sum(where(dst[e] == n, x[e], 0))`."""
    if reducer is Reducer.MAX and body.dtype is BOOL:
        if fixed_indices(body, reduce_axes) or segment_keys(body, axes, reduce_axes):
            return TRUE, algebra.both(where, body)
    elif reducer in (Reducer.SUM, Reducer.LOGSUMEXP) and body.op is Op.SELECT:
        condition, term, otherwise = body.args
        keys = segment_keys(condition, axes, reduce_axes)
        if keys and otherwise is identity_of(reducer, body.dtype) and not objection(reducer, keys):
            return term, algebra.both(where, condition)
    return body, where


def scatter_over(
    variables: Sequence[Expr],
    shape: tuple[int, ...],
    indices: Sequence[Expr],
    body: Expr,
    reducer: Reducer,
    where: Expr,
    names: Mapping[Expr, str],
    **details: Any,
) -> Computed:
    """Reduce the term at each point of any variables into an empty result, at `indices`."""
    base = Stage(shape=shape, dtype=body.dtype, body=identity_of(reducer, body.dtype), **details)
    if where is FALSE:
        return base
    extents = tuple(var.extent for var in variables)
    numbered = dict(zip(variables, affine.variables(extents), strict=True))
    body, where, *indices = algebra.substitute_all([body, where, *indices], numbered)
    scatter = Scatter(
        shape=shape,
        dtype=body.dtype,
        base=base,
        extents=extents,
        indices=tuple(indices),
        body=body,
        reducer=reducer,
        where=where,
        index_names=tuple(names.get(var, "") for var in variables),
        remark=f"the {reducer} over each segment is one pass over the terms, which are scattered",
        **details,
    )
    return summed_accurately(scatter)


def summed_accurately(scatter: Scatter) -> Computed:
    """Have a scatter of long float32 sums into zeros accumulate in float64, as those of a stage do."""
    # One segment may have nearly all the terms, as a hub of a graph does.
    most_terms = point_count(var for var in scatter.variables if var not in scatter.indices)
    is_long = scatter.work > _LONGEST_NARROW_SUM * scatter.size or most_terms > _MOST_NARROW_TERMS
    if not (scatter.reducer is Reducer.SUM and scatter.dtype is FLOAT32 and is_long):
        return scatter
    base = filled(scatter.shape, 0, FLOAT64, origin=scatter.origin, order=scatter.order)
    wide = replace(scatter, dtype=FLOAT64, base=base, body=algebra.cast(scatter.body, FLOAT64))
    result = mapped(wide, algebra.cast(wide.element, FLOAT32))
    return replace(result, order=scatter.order, index_names=())
