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
from ..loops import Block, Pointer, flattened, load, stride
from ..nest import Nest, loads
from .builder import CpuBuilder
from .product import MOST_THIN_ROWS
from .vector import vector_loops

_LEAST_DEPTH = 32
_LEAST_USES = 64  # of each element of an operand that has to be copied in pairs


def in_pairs(builder: CpuBuilder, nest: Nest) -> tuple[Block, Nest]:
    """The contraction that takes two terms at a time, if this one can be that; and what must run first."""
    body, roles = nest.body, nest.contraction
    if not (builder.machine.multiplies_pairs and roles and nest.reducer is Reducer.SUM):
        return [], nest
    halves = [e.args[0] for e in body.args if body.op is Op.MUL and e.op is Op.CAST]
    depth = nest.reduce_axes[-1]
    is_half = [e.dtype for e in halves] == [DType.bfloat16] * 2 and body.dtype is FLOAT32
    is_thin = point_count(roles.rows) <= MOST_THIN_ROWS  # it waits for memory either way
    if not is_half or is_thin or depth.extent < _LEAST_DEPTH:
        return [], nest
    limits = [term for term in algebra.conjuncts(nest.where) if depth in term.free]
    if not all(_is_upper_limit(term, depth, roles.rows + roles.columns) for term in limits):
        return [], nest

    pair = builder.var(ceil_div(depth.extent, 2))
    first, second = (affine.combine((2, pair), constant=k) for k in (0, 1))
    has_second = algebra.both(
        algebra.substitute(algebra.all_of(limits), {depth: second}),
        affine.less(second, affine.integer(depth.extent)),
    )

    def joined(half: Expr) -> Expr:
        low, high = (algebra.substitute(half, {depth: at}) for at in (first, second))
        # A last term that has no partner is paired with zeros on both sides.
        high = algebra.masked(has_second, algebra.apply(Op.SHL, _bits(high), 16))
        return algebra.apply(Op.BITOR, algebra.apply(Op.BITAND, _bits(low), 0xFFFF), high)

    def in_place(half: Expr) -> Expr | None:
        """The pairs, unless to take them apart for each block would cost more than they save."""
        if not any(stride(access.args[0], depth) == 1 for access in loads(half)[-1:]):
            return joined(half)
        low, high = (algebra.substitute(half, {depth: at}) for at in (first, second))
        is_whole = half.op is Op.LOAD and low.args[1] is high.args[1] and has_second.op is Op.CONST
        if not is_whole or affine.mod(affine.without_mod(low.args[0]), 2) is not ZERO:
            return None
        # LLVM takes two buffers for different memory, and would not see those stores.
        if builder.rereads_stores:
            return None
        end = half.value.end and affine.floordiv(half.value.end, 2)
        words = replace(half.value, dtype=INT32, size=half.value.size // 2, end=end)
        return load(words, affine.floordiv(affine.without_mod(low.args[0]), 2), low.args[1])

    words = {half: in_place(half) for half in halves}
    straddling = [half for half, own in words.items() if not own]
    can_pair = all(_pays_to_copy(nest, half) for half in straddling)
    if not (can_pair and builder.pick("pairs", 1, (0, 1))):
        return [], nest
    copies: Block = []
    for half in straddling:
        loops, words[half] = _stored(builder, nest, joined(half), pair)
        copies += loops
    left, right = (words[half] for half in halves)
    assert left and right
    return copies, replace(
        nest,
        reduce_axes=(*nest.reduce_axes[:-1], pair),
        body=make(Op.PAIRED_FMA, (left, right, algebra.const(0, FLOAT32)), FLOAT32),
        where=algebra.substitute(nest.where, {depth: first}),
    )


def _pays_to_copy(nest: Nest, half: Expr) -> bool:
    """Whether it is a whole operand, with no element twice, and each is used often."""
    size = point_count(half.free.intersection(nest.variables))
    is_plain = nest.is_unconditional and half.op is Op.LOAD and size <= half.value.size
    return is_plain and point_count(nest.variables) >= _LEAST_USES * size


def _stored(builder: CpuBuilder, nest: Nest, words: Expr, pair: Expr) -> tuple[Block, Expr]:
    """The loops that copy the words, and a load from that copy."""
    row, digits = flattened(builder, [var for var in nest.variables if var in words.free])
    copy = Pointer(builder.workspace(INT32, row.extent * pair.extent))
    address = affine.flat_index([*digits, pair], [var.extent for var in (*digits, pair)])
    copying = Nest((pair,), (copy.store(address, words),)).substituted(digits)
    with builder.untuned():
        return builder.on_all_threads(row, vector_loops(builder, copying)), copy.load(address)


def _is_upper_limit(term: Expr, depth: Expr, tiled: tuple[Expr, ...]) -> bool:
    """Whether the condition ends the depth, at the same place for all outputs of a product."""
    bound = bound_on(depth, term) if term.op is Op.NONNEGATIVE else None
    return bound is not None and bound[0] < 0 and term.free.isdisjoint(tiled)


def _bits(half: Expr) -> Expr:
    return algebra.cast(algebra.bitcast(half, DType.int16), INT32)
