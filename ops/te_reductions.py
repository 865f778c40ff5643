"""TVM's reductions in index notation. A reducer is a pair of arbitrary functions, to be recognised."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import ops
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import DType
from ..dsl.scalar import as_scalar
from .limits import finfo, iinfo
from .te_expressions import Node, Scope, Translator, branches_of, dtype_of, key_of, kind_of, refuse

_ARITHMETIC = {"Add": "sum", "Mul": "prod", "Or": "max", "And": "min"}
_ORDER_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
    "And": operator.and_,
    "Or": operator.or_,
    "Min": min,
    "Max": max,
}
_ORDERS = [(0, 1), (1, 0), (0, 0)]
_EXTREMES: dict[str, Callable[[int, int], int]] = {"max": max, "min": min}
_TIE_RULES = {**_EXTREMES, "first": lambda a, _: a, "last": lambda _, b: b}


def _by_order(node: Node, ranks: Mapping[int, tuple[int, int]]) -> tuple[int, int]:
    """Evaluate on pairs of a component and a rank, or raise `KeyError` if more than order matters."""
    kind = kind_of(node)
    if kind == "Var":
        return ranks[key_of(node)]
    if kind in ("Select", "if_then_else"):
        condition, a, b = (_by_order(x, ranks) for x in branches_of(node))
        return a if condition[1] else b
    if kind == "Not":
        return -1, not _by_order(node.a, ranks)[1]
    apply = _ORDER_OPERATORS[kind]
    a, b = _by_order(node.a, ranks), _by_order(node.b, ranks)
    if a[0] != b[0]:
        raise KeyError(kind)
    return a[0] if kind in ("Min", "Max") else -1, apply(a[1], b[1])


def _outcome(combiner: Node, k: int, orders: Mapping[int, tuple[int, int]]) -> int | None:
    """The rank of result `k`, when the components in `orders` have those ranks left and right."""
    ranks = {
        key_of(side[component]): (component, rank)
        for component, order in orders.items()
        for side, rank in zip((combiner.lhs, combiner.rhs), order, strict=True)
    }
    try:
        component, rank = _by_order(combiner.result[k], ranks)
    except KeyError:
        return None
    return rank if component == k else None


def _own_kind(combiner: Node, k: int) -> str | None:
    """The reduction of a component that depends on no other."""
    result, sides = combiner.result[k], {key_of(combiner.lhs[k]), key_of(combiner.rhs[k])}
    if kind_of(result) in _ARITHMETIC and {key_of(result.a), key_of(result.b)} == sides:
        return _ARITHMETIC[kind_of(result)]
    for name, pick in _EXTREMES.items():
        if all(_outcome(combiner, k, {k: order}) == pick(*order) for order in _ORDERS):
            return name
    return None


def _followed(combiner: Node, k: int, kinds: Sequence[str | None]) -> tuple[int, str]:
    """The max or min whose winner supplies component `k`, and what settles ties.

    A combiner that only compares and chooses is known from its result for each order.
    """
    for (leader, kind), (name, on_tie) in itertools.product(enumerate(kinds), _TIE_RULES.items()):
        if kind in _EXTREMES and all(
            _outcome(combiner, k, {leader: (a, b), k: own})
            == (on_tie(*own) if a == b else own[_EXTREMES[kind](a, b) == b])
            for (a, b), own in itertools.product(_ORDERS, _ORDERS)
        ):
            return leader, name
    raise ArgumentError(
        f"from_te cannot translate the reducer {combiner.result[k]}, which is no sum, product, "
        "max, min, argmax or argmin"
    )


def _is_neutral(start: Node, kind: str | None, may_be_empty: bool) -> bool:
    if kind_of(start) not in ("IntImm", "FloatImm"):
        return False
    if kind not in _EXTREMES:
        return bool(start.value == (kind == "prod"))
    if may_be_empty or (dtype := dtype_of(start)) is DType.bool:
        return False
    limits = finfo(dtype) if dtype.is_floating_point else iinfo(dtype)
    return bool(start.value <= limits.min if kind == "max" else start.value >= limits.max)


class Reduction:
    """All the results of one `Reduce`. `outer` has the extent of each of its stage's axes."""

    def __init__(self, node: Node, translate: Translator, outer: Mapping[int, Any]) -> None:
        combiner, self._outer = node.combiner, outer
        self._axes = [key_of(axis.var) for axis in node.axis]
        self._firsts = [translate(axis.dom.min) for axis in node.axis]
        self._extents = [translate(axis.dom.extent) for axis in node.axis]
        for axis, extent in zip(node.axis, self._extents, strict=True):
            if not extent.is_index:
                refuse(
                    f"the axis {axis.var.name}, whose extent is not integer arithmetic on sizes and "
                    "axes; give it a fixed one, and put the bound in where="
                )
        inner = translate.knowing(self._axes)
        self._terms, self._condition = list(map(inner, node.source)), inner(node.condition)
        self._kinds = [_own_kind(combiner, k) for k in range(len(node.source))]
        self._follows = {
            k: _followed(combiner, k, self._kinds) for k, kind in enumerate(self._kinds) if not kind
        }
        starts = list(node.init or combiner.identity_element)
        self._starts = list(map(translate, starts))
        self._sides = list(map(key_of, (*combiner.lhs, *combiner.rhs)))
        self._combined = list(map(translate.knowing(self._sides), combiner.result))
        self._varies = [bool(extent.variables & outer.keys()) for extent in self._extents]
        is_total = kind_of(node.condition) == "IntImm" and node.condition.value
        self._may_be_empty = any(self._varies) or not is_total
        self._needs_start = [
            not kind or not _is_neutral(start, kind, self._may_be_empty)
            for start, kind in zip(starts, self._kinds, strict=True)
        ]

    def _longest(self, k: int, scope: Scope) -> int:
        extent = self._extents[k]
        used = list(extent.variables & self._outer.keys())
        points = itertools.product(*(range(self._outer[axis](scope)) for axis in used))
        return max(
            (extent(scope.binding(dict(zip(used, p, strict=True)))) for p in points), default=0
        )

    def __call__(self, scope: Scope) -> list[Any]:
        shape = [self._longest(k, scope) for k in range(len(self._axes))]
        starts = [start(scope) for start in self._starts]
        if any(size <= 0 for size in shape):
            return starts
        terms = _Terms(self, scope, shape)
        totals = {
            k: terms.reduce(kind, self._terms[k]) for k, kind in enumerate(self._kinds) if kind
        }
        for k, (leader, tie) in self._follows.items():
            totals[k] = terms.of_winner(self._terms[k], self._terms[leader], totals[leader], tie)
        found = [totals[k] for k in range(len(starts))]
        both = scope.binding(dict(zip(self._sides, (*starts, *found), strict=True)))
        results = [
            combined(both) if needs_start else total
            for combined, needs_start, total in zip(
                self._combined, self._needs_start, found, strict=True
            )
        ]
        for k in self._follows if self._may_be_empty else ():
            results[k] = ops.where(terms.reduce("max", lambda _: 1) > 0, results[k], starts[k])
        return results

    def at(self, scope: Scope, indices: Sequence[Any]) -> Scope:
        """The scope of one term. Our indices start at 0, and TVM's anywhere."""
        axes = zip(self._axes, self._firsts, indices, strict=True)
        return scope.binding({axis: first(scope) + i for axis, first, i in axes})

    def counts(self, scope: Scope, indices: Sequence[Any]) -> Any:
        condition = as_scalar(self._condition(self.at(scope, indices)))
        for i, extent, varies in zip(indices, self._extents, self._varies, strict=True):
            condition = condition & (i < extent(scope)) if varies else condition
        return condition

    def position(self, term: Scope, scope: Scope, shape: Sequence[int]) -> Any:
        """A term's place in the order in which TVM's loops would come to it."""
        place = 0
        for axis, first, size in zip(self._axes, self._firsts, shape, strict=True):
            place = place * size + (term.variables[axis] - first(scope))
        return place


Term = Callable[[Scope], Any]


class _Terms:
    """The terms of a reduction, for one element of its stage."""

    def __init__(self, reduction: Reduction, scope: Scope, shape: Sequence[int]) -> None:
        self._reduction, self._scope, self._shape = reduction, scope, shape

    def reduce(self, kind: str, term: Term, only: Term | None = None) -> Any:
        reduction, scope = self._reduction, self._scope

        def where(*indices: Any) -> Any:
            counts = reduction.counts(scope, indices)
            return counts & only(reduction.at(scope, indices)) if only else counts

        return getattr(ops, kind)(
            lambda *k: term(reduction.at(scope, k)), shape=self._shape, where=where
        )

    def of_winner(self, term: Term, value: Term, best: Any, tie: str) -> Any:
        def wins(at: Scope) -> Any:
            return (value(at) == best) | ops.isnan(as_scalar(value(at)))

        def position(at: Scope) -> Any:
            return self._reduction.position(at, self._scope, self._shape)

        if tie in _EXTREMES:
            return self.reduce(tie, term, wins)
        chosen = self.reduce("min" if tie == "first" else "max", position, wins)
        return self.reduce("max", term, lambda at: position(at) == chosen)
