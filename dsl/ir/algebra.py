"""Builds expressions in normal form. No rule here changes a float's value, NaN included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Protocol

import numpy as np

from . import affine, primitives
from .dtypes import BOOL, INT64, DType
from .expr import FALSE, TRUE, Expr, in_order, make, reads, walk
from .lengths import is_ragged
from .operations import Op


class Readable(Protocol):
    """What an expression needs to know of a tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...


Rule = Callable[[Expr, tuple[Expr, ...]], Expr | None]


def const(number: float, dtype: DType) -> Expr:
    """`number`, rounded or wrapped to fit `dtype`."""
    if dtype is INT64 and isinstance(number, int):
        return affine.integer(number)
    if is_ragged(number):
        return cast(affine.integer(number), dtype)
    source = np.asarray(float(number) if dtype.is_floating_point else number)
    return _from_array(primitives.evaluate(Op.CAST, [source], dtype), dtype)


def _from_array(array: primitives.Array, dtype: DType) -> Expr:
    return make(Op.CONST, (), dtype, float(array) if dtype.is_floating_point else array.item())


def is_const(e: Expr, number: float) -> bool:
    return e.op is Op.CONST and bool(e.value == number)


def read(tensor: Readable, indices: Sequence[Expr]) -> Expr:
    """An element. Outside the tensor it is zero; the front end sees to it that this never shows."""
    if 0 in tensor.shape:
        return const(0, tensor.dtype)
    return make(Op.READ, tuple(indices), tensor.dtype, tensor)


def inside(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The condition that `indices` name an element of `shape`."""
    return all_of(
        condition
        for index, size in zip(indices, shape, strict=True)
        for condition in (affine.nonnegative(index), affine.less(index, affine.integer(size)))
    )


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """The conditions that `condition` joins with `and`."""
    return condition.args if condition.op is Op.AND else () if condition is TRUE else (condition,)


def all_of(conditions: Iterable[Expr]) -> Expr:
    terms = {term for condition in conditions for term in conjuncts(condition)}
    if FALSE in terms or any(term.op is Op.NOT and term.args[0] in terms for term in terms):
        return FALSE
    if len(terms) <= 1:
        return terms.pop() if terms else TRUE
    return make(Op.AND, tuple(in_order(terms)), BOOL)


def both(*conditions: Expr) -> Expr:
    return all_of(conditions)


def either(a: Expr, b: Expr) -> Expr:
    if a is FALSE or b is FALSE:
        return b if a is FALSE else a
    # Shared conjuncts stay outside, where they can still become loop bounds.
    shared = set(conjuncts(a)) & set(conjuncts(b))
    a, b = (all_of(set(conjuncts(side)) - shared) for side in (a, b))
    if TRUE in (a, b) or a is negation(b):
        return all_of(shared)
    terms = {term for side in (a, b) for term in (side.args if side.op is Op.OR else (side,))}
    return all_of((*shared, make(Op.OR, tuple(in_order(terms)), BOOL)))


def negation(condition: Expr) -> Expr:
    match condition.op:
        case Op.CONST:
            return FALSE if condition.value else TRUE
        case Op.NOT:
            return condition.args[0]
        case Op.NONNEGATIVE:
            return affine.nonnegative(affine.combine((-1, condition.args[0]), constant=-1))
        case Op.OR:
            return all_of(map(negation, condition.args))
    return make(Op.NOT, (condition,), BOOL)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a` where the condition holds, and `b` elsewhere."""
    if condition.op is Op.CONST or a is b:
        return b if condition is FALSE else a
    if b is FALSE and not reads(a):  # `and` guards no read
        return both(condition, a)
    if a.op is Op.SELECT and a.args[2] is b:
        return select(both(condition, a.args[0]), a.args[1], b)
    return make(Op.SELECT, (condition, a, b), a.dtype)


def masked(condition: Expr, e: Expr) -> Expr:
    """`e` where the condition holds, and zero elsewhere."""
    return select(condition, e, const(0, e.dtype))


def cast(e: Expr, dtype: DType) -> Expr:
    if e.dtype is dtype:
        return e
    if e.op is Op.CONST:
        return _fold(Op.CAST, (e,), dtype)
    if e.op is Op.SELECT and e.args[1].op == e.args[2].op is Op.CONST:
        return select(e.args[0], cast(e.args[1], dtype), cast(e.args[2], dtype))
    if e.op is Op.CAST and _holds_exactly(e.dtype, e.args[0].dtype):
        return cast(e.args[0], dtype)
    return make(Op.CAST, (e,), dtype)


def _holds_exactly(wide: DType, narrow: DType) -> bool:
    same_kind = wide.is_floating_point == narrow.is_floating_point and wide is not BOOL
    return same_kind and wide.itemsize > narrow.itemsize


def bitcast(e: Expr, dtype: DType) -> Expr:
    return _fold(Op.BITCAST, (e,), dtype) if e.op is Op.CONST else make(Op.BITCAST, (e,), dtype)


def _fold(op: Op, args: Sequence[Expr], dtype: DType) -> Expr:
    arrays = [np.asarray(arg.value, arg.dtype.numpy) for arg in args]
    return _from_array(primitives.evaluate(op, arrays, dtype), dtype)


def apply(op: Op, *operands: Expr | float) -> Expr:
    """The primitive `op` on operands of one type. Python numbers take that type."""
    dtype = next(e.dtype for e in operands if isinstance(e, Expr))
    args = tuple(e if isinstance(e, Expr) else const(e, dtype) for e in operands)
    match op:
        case Op.SELECT:
            return select(*args)
        case Op.AND:
            return all_of(args)
        case Op.OR:
            result = FALSE
            for arg in args:
                result = either(result, arg)
            return result
        case Op.NOT:
            return negation(args[0])
    result_type = BOOL if op in primitives.PREDICATES else dtype
    if all(arg.op is Op.CONST for arg in args):
        return _fold(op, args, result_type)
    if result_type is BOOL and args[-1].op is Op.CONST and _chooses_numbers(args[0]):
        # A mask that was made of ones and zeros is a condition again.
        condition, *numbers = args[0].args
        a, b = (apply(op, number, args[-1]) for number in numbers)
        return a if a is b else condition if a is TRUE else negation(condition)
    simpler = _index_rule(op, args) if dtype is INT64 else _number_rule(op, args)
    return simpler or make(op, args, result_type)


def _chooses_numbers(e: Expr) -> bool:
    return e.op is Op.SELECT and e.args[1].op is e.args[2].op is Op.CONST


def multiplied(factors: Sequence[Expr]) -> Expr:
    """The product of the factors, from left to right."""
    return reduce(lambda a, b: apply(Op.MUL, a, b), factors)


def _number_rule(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in (Op.MUL, Op.DIV) and is_const(b, 1):
        return a
    if op is Op.MUL and is_const(a, 1):
        return b
    if op is Op.NEG and a.op is Op.NEG:
        return a.args[0]
    if op is Op.DIV and b.op is Op.CONST:
        mantissa, exponent = math.frexp(b.value)
        if abs(mantissa) == 0.5 and abs(exponent) < 64:
            return apply(Op.MUL, a, 1 / b.value)
    if op is Op.DETACH and not a.dtype.is_floating_point:
        return a
    return None


def _index_rule(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case Op.ADD:
            return affine.plus(a, b)
        case Op.SUB:
            return affine.minus(a, b)
        case Op.NEG:
            return affine.times(a, -1)
        case Op.MUL if (factor := affine.as_extent(a)) is not None:
            return affine.times(b, factor)
        case Op.MUL if (factor := affine.as_extent(b)) is not None:
            return affine.times(a, factor)
        case Op.FLOORDIV | Op.MOD if b.lo > 0 and (divisor := affine.as_extent(b)) is not None:
            return affine.floordiv(a, divisor) if op is Op.FLOORDIV else affine.mod(a, divisor)
        case Op.FLOORDIV if b.op is Op.CONST and b.value < 0 and affine.is_safe(a):
            return affine.floordiv(affine.times(a, -1), -b.value)
        case Op.MOD if b.op is Op.CONST and b.value < 0 and affine.is_safe(a):
            return affine.times(affine.mod(affine.times(a, -1), -b.value), -1)
        case Op.MIN:
            return affine.smaller(a, b)
        case Op.MAX:
            return affine.larger(a, b)
        case Op.ABS if a.lo >= 0:
            return a
        case Op.DETACH:
            return a
        case Op.NONNEGATIVE:
            return affine.nonnegative(a)
        case Op.ZERO:
            return affine.is_zero(a)
        case Op.LT | Op.LE | Op.EQ if _comparable_as_indices(a, b):
            gap = affine.minus(affine.saturated(b), affine.saturated(a))
            if op is Op.EQ:
                return affine.is_zero(gap)
            return affine.nonnegative(affine.plus(gap, -1 if op is Op.LT else 0))
    return None


def _comparable_as_indices(a: Expr, b: Expr) -> bool:
    if affine.is_safe(a) and affine.is_safe(b):
        return True
    # Saturating data keeps its order against anything small.
    small = any(max(-side.lo, side.hi) < 1 << 38 for side in (a, b))
    return small and any(term.op is Op.VAR for side in (a, b) for term in affine.split(side)[0])


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other arguments, in normal form."""
    match node.op:
        case Op.CONST | Op.VAR | Op.EXTENT | Op.SIZE:
            return node
        case Op.LINEAR:
            return affine.combine(*zip(node.value[0], args, strict=True), constant=node.value[1])
        case Op.READ:
            return read(node.value, args)
        case Op.CAST:
            return cast(args[0], node.dtype)
        case Op.BITCAST:
            return bitcast(args[0], node.dtype)
        case op if op in primitives.MEANING:
            return apply(op, *args)
    return make(node.op, args, node.dtype, node.value)


def rewrite_all(
    roots: Sequence[Expr], rule: Rule, stop: Callable[[Expr], bool] | None = None
) -> list[Expr]:
    """Rebuild from the leaves up. `rule(node, new_args)` gives a replacement, or None for none."""
    done: dict[Expr, Expr] = {}
    for node in walk(*roots, stop=stop):
        args = node.args if stop and stop(node) else tuple([done[arg] for arg in node.args])
        done[node] = rule(node, args) or (node if args == node.args else rebuild(node, args))
    return [done[root] for root in roots]


def rewrite(root: Expr, rule: Rule, stop: Callable[[Expr], bool] | None = None) -> Expr:
    """As `rewrite_all`, for one expression."""
    return rewrite_all([root], rule, stop)[0]


def substitute_all(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace variables, all at once."""
    changed = {old for old, new in values.items() if old is not new and old.op is Op.VAR}
    if all(changed.isdisjoint(root.free) for root in roots):
        return list(roots)
    return rewrite_all(
        roots,
        lambda node, _: values[node] if node in changed else None,
        stop=lambda node: changed.isdisjoint(node.free),
    )


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace variables in one expression, all at once."""
    return substitute_all([root], values)[0]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace whole subexpressions."""
    return rewrite(root, lambda node, _: replacements.get(node), stop=replacements.__contains__)


def cost(*roots: Expr) -> int:
    """Roughly the instructions per evaluation, apart from subscripts and from what never changes."""
    nodes = walk(
        *roots, stop=lambda e: e.op in (Op.READ, Op.LOAD, Op.NONNEGATIVE, Op.ZERO) or not e.free
    )
    return sum(primitives.COST.get(node.op, 1) for node in nodes if node.free)


def is_movement(e: Expr) -> bool:
    """Whether `e` only picks among elements and constants, with no arithmetic on them."""
    while e.op in (Op.CAST, Op.DETACH):
        e = e.args[0]
    if e.op is Op.SELECT and Op.CONST in (e.args[1].op, e.args[2].op):
        by_position = all(term.op in (Op.NONNEGATIVE, Op.ZERO) for term in conjuncts(e.args[0]))
        return by_position and is_movement(e.args[1]) and is_movement(e.args[2])
    return e.op in (Op.READ, Op.CONST)
