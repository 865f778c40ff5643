"""Products of bfloat16 operands, on processors that multiply and add two of their terms at once.

Two neighbours along the depth share one int32. The result is a contraction of half the depth, which
is packed and tiled like any other.
"""

from __future__ import annotations

from dataclasses import replace

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import bound_on
from ...dsl.ir.dtypes import FLOAT32, INT32, DType
from ...dsl.ir.expr import ZERO, Expr, make, point_count
from ...dsl.ir.operations import Op, Reducer
from ..loops import load, stride
from ..nest import Nest, loads
from .builder import CpuBuilder
from .product import MOST_THIN_ROWS

_LEAST_DEPTH = 32


def in_pairs(builder: CpuBuilder, nest: Nest) -> Nest:
    """Give the contraction that takes two terms at a time, if this one can be that."""
    body, roles = nest.body, nest.contraction
    if not (builder.machine.multiplies_pairs and roles and nest.reducer is Reducer.SUM):
        return nest
    halves = [e.args[0] for e in body.args if body.op is Op.MUL and e.op is Op.CAST]
    depth = nest.reduce_axes[-1]
    is_half = [e.dtype for e in halves] == [DType.bfloat16] * 2 and body.dtype is FLOAT32
    is_thin = point_count(roles.rows) <= MOST_THIN_ROWS  # it waits for memory either way
    if not is_half or is_thin or depth.extent < _LEAST_DEPTH:
        return nest
    limits = [term for term in algebra.conjuncts(nest.where) if depth in term.free]
    if not all(_is_upper_limit(term, depth, roles.rows + roles.columns) for term in limits):
        return nest

    pair = builder.var(ceil_div(depth.extent, 2))
    first, second = (affine.combine((2, pair), constant=k) for k in (0, 1))
    has_second = algebra.both(
        algebra.substitute(algebra.all_of(limits), {depth: second}),
        affine.less(second, affine.integer(depth.extent)),
    )

    def paired(half: Expr) -> Expr | None:
        low, high = (algebra.substitute(half, {depth: at}) for at in (first, second))
        if not any(stride(access.args[0], depth) == 1 for access in loads(half)[-1:]):
            # A last term that has no partner is paired with zeros on both sides.
            high = algebra.masked(has_second, algebra.apply(Op.SHL, _bits(high), 16))
            return algebra.apply(Op.BITOR, algebra.apply(Op.BITAND, _bits(low), 0xFFFF), high)
        is_whole = half.op is Op.LOAD and low.args[1] is high.args[1] and has_second.op is Op.CONST
        if not is_whole or affine.mod(affine.without_mod(low.args[0]), 2) is not ZERO:
            return None  # Taking such pairs apart would cost more than they save.
        if builder.rereads_stores:
            return (
                None  # LLVM takes two buffers for different memory, and would not see those stores.
            )
        end = half.value.end and affine.floordiv(half.value.end, 2)
        words = replace(half.value, dtype=INT32, size=half.value.size // 2, end=end)
        return load(words, affine.floordiv(affine.without_mod(low.args[0]), 2), low.args[1])

    left, right = map(paired, halves)
    if not (left and right and builder.pick("pairs", 1, (0, 1))):
        return nest
    return replace(
        nest,
        reduce_axes=(*nest.reduce_axes[:-1], pair),
        body=make(Op.PAIRED_FMA, (left, right, algebra.const(0, FLOAT32)), FLOAT32),
        where=algebra.substitute(nest.where, {depth: first}),
    )


def _is_upper_limit(term: Expr, depth: Expr, tiled: tuple[Expr, ...]) -> bool:
    """Whether the condition ends the depth, at the same place for all outputs of a product."""
    bound = bound_on(depth, term) if term.op is Op.NONNEGATIVE else None
    return bound is not None and bound[0] < 0 and term.free.isdisjoint(tiled)


def _bits(half: Expr) -> Expr:
    return algebra.cast(algebra.bitcast(half, DType.int16), INT32)
