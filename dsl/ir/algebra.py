"""Builds expressions in normal form. No rule here changes a float's value, NaN included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from . import affine, primitives
from .dtypes import BOOL, INT64, DType
from .expr import FALSE, TRUE, Expr, in_order, make, walk

if TYPE_CHECKING:
    from .values import Value

Rule = Callable[[Expr, tuple[Expr, ...]], Expr | None]


def const(number: float, dtype: DType) -> Expr:
    """`number`, rounded or wrapped to fit `dtype`."""
    if dtype is INT64 and isinstance(number, int):
        return affine.integer(number)
    source = np.asarray(float(number) if dtype.is_floating_point else number)
    return _from_array(primitives.evaluate("cast", [source], dtype), dtype)


def _from_array(array: primitives.Array, dtype: DType) -> Expr:
    return make("const", (), dtype, float(array) if dtype.is_floating_point else array.item())


def is_const(e: Expr, number: float) -> bool:
    return e.op == "const" and bool(e.value == number)


def read(tensor: Value, indices: Sequence[Expr]) -> Expr:
    """An element. Outside the tensor it is zero; the front end sees to it that this never shows."""
    if 0 in tensor.shape:
        return const(0, tensor.dtype)
    return make("read", tuple(indices), tensor.dtype, tensor)


def inside(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The condition that `indices` name an element of `shape`."""
    return all_of(
        condition
        for index, size in zip(indices, shape, strict=True)
        for condition in (affine.nonnegative(index), affine.less(index, affine.integer(size)))
    )


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return condition.args if condition.op == "and" else () if condition is TRUE else (condition,)


def all_of(conditions: Iterable[Expr]) -> Expr:
    terms = {term for condition in conditions for term in conjuncts(condition)}
    if FALSE in terms or any(term.op == "not" and term.args[0] in terms for term in terms):
        return FALSE
    if len(terms) <= 1:
        return terms.pop() if terms else TRUE
    return make("and", tuple(in_order(terms)), BOOL)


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
    terms = {term for side in (a, b) for term in (side.args if side.op == "or" else (side,))}
    return all_of((*shared, make("or", tuple(in_order(terms)), BOOL)))


def negation(condition: Expr) -> Expr:
    match condition.op:
        case "const":
            return FALSE if condition.value else TRUE
        case "not":
            return condition.args[0]
        case "nonnegative":
            return affine.nonnegative(affine.combine((-1, condition.args[0]), constant=-1))
        case "or":
            return all_of(map(negation, condition.args))
    return make("not", (condition,), BOOL)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition.op == "const" or a is b:
        return b if condition is FALSE else a
    if a.op == "select" and a.args[2] is b:
        return select(both(condition, a.args[0]), a.args[1], b)
    return make("select", (condition, a, b), a.dtype)


def masked(condition: Expr, e: Expr) -> Expr:
    """`e` where the condition holds, and zero elsewhere."""
    return select(condition, e, const(0, e.dtype))


def cast(e: Expr, dtype: DType) -> Expr:
    if e.dtype is dtype:
        return e
    if e.op == "const":
        return _fold("cast", (e,), dtype)
    if e.op == "select" and e.args[1].op == e.args[2].op == "const":
        return select(e.args[0], cast(e.args[1], dtype), cast(e.args[2], dtype))
    if e.op == "cast" and _holds_exactly(e.dtype, e.args[0].dtype):
        return cast(e.args[0], dtype)
    return make("cast", (e,), dtype)


def _holds_exactly(wide: DType, narrow: DType) -> bool:
    same_kind = wide.is_floating_point == narrow.is_floating_point and wide is not BOOL
    return same_kind and wide.itemsize > narrow.itemsize


def bitcast(e: Expr, dtype: DType) -> Expr:
    return _fold("bitcast", (e,), dtype) if e.op == "const" else make("bitcast", (e,), dtype)


def _fold(op: str, args: Sequence[Expr], dtype: DType) -> Expr:
    arrays = [np.asarray(arg.value, arg.dtype.numpy) for arg in args]
    return _from_array(primitives.evaluate(op, arrays, dtype), dtype)


def apply(op: str, *operands: Expr | float) -> Expr:
    """The primitive `op` on operands of one type. Python numbers take that type."""
    dtype = next(e.dtype for e in operands if isinstance(e, Expr))
    args = tuple(e if isinstance(e, Expr) else const(e, dtype) for e in operands)
    match op:
        case "select":
            return select(*args)
        case "and":
            return all_of(args)
        case "or":
            result = FALSE
            for arg in args:
                result = either(result, arg)
            return result
        case "not":
            return negation(args[0])
    result_type = BOOL if op in primitives.PREDICATES else dtype
    if all(arg.op == "const" for arg in args):
        return _fold(op, args, result_type)
    simpler = _index_rule(op, args) if dtype is INT64 else _number_rule(op, args)
    return simpler or make(op, args, result_type)


def _number_rule(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in ("mul", "div") and is_const(b, 1):
        return a
    if op == "mul" and is_const(a, 1):
        return b
    if op == "neg" and a.op == "neg":
        return a.args[0]
    if op == "div" and b.op == "const":
        mantissa, exponent = math.frexp(b.value)
        if abs(mantissa) == 0.5 and abs(exponent) < 64:
            return apply("mul", a, 1 / b.value)
    if op == "detach" and not a.dtype.is_floating_point:
        return a
    return None


def _index_rule(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case "add":
            return affine.plus(a, b)
        case "sub":
            return affine.minus(a, b)
        case "neg":
            return affine.times(a, -1)
        case "mul" if "const" in (a.op, b.op):
            return affine.times(b, a.value) if a.op == "const" else affine.times(a, b.value)
        case "floordiv" | "mod" if b.op == "const" and b.value > 0:
            return affine.floordiv(a, b.value) if op == "floordiv" else affine.mod(a, b.value)
        case "floordiv" if b.op == "const" and b.value < 0 and affine.is_safe(a):
            return affine.floordiv(affine.times(a, -1), -b.value)
        case "mod" if b.op == "const" and b.value < 0 and affine.is_safe(a):
            return affine.times(affine.mod(affine.times(a, -1), -b.value), -1)
        case "min":
            return affine.smaller(a, b)
        case "max":
            return affine.larger(a, b)
        case "abs" if a.lo >= 0:
            return a
        case "detach":
            return a
        case "nonnegative":
            return affine.nonnegative(a)
        case "zero":
            return affine.is_zero(a)
        case "lt" | "le" | "eq" if _comparable_as_indices(a, b):
            gap = affine.minus(affine.saturated(b), affine.saturated(a))
            if op == "eq":
                return affine.is_zero(gap)
            return affine.nonnegative(affine.plus(gap, -1 if op == "lt" else 0))
    return None


def _comparable_as_indices(a: Expr, b: Expr) -> bool:
    if affine.is_safe(a) and affine.is_safe(b):
        return True
    # Saturating data keeps its order against anything small.
    small = any(max(-side.lo, side.hi) < 1 << 38 for side in (a, b))
    return small and any(term.op == "var" for side in (a, b) for term in affine.split(side)[0])


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other arguments, in normal form."""
    match node.op:
        case "const" | "var" | "extent":
            return node
        case "linear":
            return affine.combine(*zip(node.value[0], args, strict=True), constant=node.value[1])
        case "read":
            return read(node.value, args)
        case "cast":
            return cast(args[0], node.dtype)
        case "bitcast":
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
    return rewrite_all([root], rule, stop)[0]


def substitute_all(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace variables, all at once."""
    changed = {old for old, new in values.items() if old is not new and old.op == "var"}
    if all(changed.isdisjoint(root.free) for root in roots):
        return list(roots)
    return rewrite_all(
        roots,
        lambda node, _: values[node] if node in changed else None,
        stop=lambda node: changed.isdisjoint(node.free),
    )


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return substitute_all([root], values)[0]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace whole subexpressions."""
    return rewrite(root, lambda node, _: replacements.get(node), stop=replacements.__contains__)


def cost(*roots: Expr) -> int:
    """Roughly the instructions per evaluation, apart from subscripts and from what never changes."""
    nodes = walk(
        *roots, stop=lambda e: e.op in ("read", "load", "nonnegative", "zero") or not e.free
    )
    return sum(primitives.COST.get(node.op, 1) for node in nodes if node.free)


def is_movement(e: Expr) -> bool:
    """Whether `e` only picks among elements and constants, with no arithmetic on them."""
    while e.op in ("cast", "detach"):
        e = e.args[0]
    if e.op == "select" and "const" in (e.args[1].op, e.args[2].op):
        by_position = all(term.op in ("nonnegative", "zero") for term in conjuncts(e.args[0]))
        return by_position and is_movement(e.args[1]) and is_movement(e.args[2])
    return e.op in ("read", "const")
