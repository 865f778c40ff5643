"""Turns products whose operand is chosen by data, such as `w[chosen[t], o, d]`, into plain contractions.

The rows `t` are sorted by their choice, and each group is padded to whole tiles. All rows of a tile
then share one operand. The gradient of that operand, a scatter, becomes a contraction for each group.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from ...dsl.ir import affine, algebra
from ...dsl.ir.algebra import all_of, conjuncts
from ...dsl.ir.contraction import find_contraction
from ...dsl.ir.dtypes import INT32
from ...dsl.ir.expr import TRUE, ZERO, Expr, Role, reads, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import (
    Computed,
    Scatter,
    Shape,
    Stage,
    Value,
    identity_of,
    stage_over,
    topological,
)
from ..network import rebuilt
from ..planning.plan import Plan
from .count_sort import CountSort
from .inlining import inline_views

# Below any of these, sorting and packing cost more than they save.
_LEAST_ROWS_PER_GROUP = 3
_LEAST_OPERAND_SIZE = 128
_LEAST_WORK = 1 << 19
_ENOUGH_SHARING_ROWS = 32  # a product in which so many rows share each choice is fast as it is
_TILES_PER_GROUP = 4  # on average, which keeps the padding to about an eighth
_MOST_ROWS = 1 << 30  # the sort counts in int32


@dataclass(frozen=True)
class _Route:
    """Subscripts that choose a part of a tensor by data, and run over that part."""

    subscripts: tuple[Expr, ...]
    choices: dict[
        Expr, int
    ]  # the terms of the subscripts that choose, and how many values each has
    choosers: tuple[Expr, ...]  # the variables that the choices depend on
    own: frozenset[Expr]  # the variables that run over the part

    @property
    def groups(self) -> int:
        return math.prod(self.choices.values())

    @property
    def group(self) -> Expr:
        """The number of the chosen part. All choices outside the tensor make one more group."""
        choices, extents = list(map(affine.saturated, self.choices)), list(self.choices.values())
        number = affine.flat_index(choices, extents)
        return algebra.select(algebra.inside(choices, extents), number, affine.integer(self.groups))

    def subscripts_in(self, group: Expr) -> tuple[Expr, ...]:
        """The subscripts, for rows that are known to be of this group."""
        digits = affine.unflatten(group, list(self.choices.values()))
        known = dict(zip(self.choices, digits, strict=True))

        def subscript(e: Expr) -> Expr:
            if e.free.isdisjoint(self.choosers):
                return e
            radix, choice, rest = _split(e, self.choosers)
            return affine.combine((radix, known[choice]), (1, rest))

        return tuple(map(subscript, self.subscripts))


def _split(subscript: Expr, choosers: Sequence[Expr]) -> tuple[int, Expr, Expr]:
    """Find `(radix, choice, rest)` in a subscript such as `chosen[t] * width + o`."""
    digits = None if subscript.free.issubset(choosers) else affine.split_digits(subscript)
    return digits or (1, subscript, ZERO)


def _route_of(subscripts: Sequence[Expr], shape: Shape) -> _Route | None:
    # The variables are in the order of the lookup's own subscripts, so that all its users sort alike.
    lookups = (e for subscript in subscripts for e in reads(subscript))
    choosers = tuple(e for e in walk(*lookups) if e.op is Op.VAR)
    choices: dict[Expr, int] = {}
    own: set[Expr] = set()
    for subscript, size in zip(subscripts, shape, strict=True):
        rest = subscript
        if not subscript.free.isdisjoint(choosers):
            radix, choice, rest = _split(subscript, choosers)
            if choice in choices or not choice.free.issubset(choosers) or size % radix:
                return None
            choices[choice] = size // radix
        own |= rest.free
    # A matrix has two axes. With one, each row has a vector of its own, and there is nothing to reuse.
    is_routed = choices and len(own) > 1 and own.isdisjoint(choosers)
    return _Route(tuple(subscripts), choices, choosers, frozenset(own)) if is_routed else None


def _routes(value: Value) -> Iterator[tuple[Expr | None, _Route]]:
    """Yield the routed reads of a reduction, or with None the routed subscripts of a scatter."""
    if isinstance(value, Scatter):
        if route := _route_of(value.indices, value.shape):
            yield None, route
    elif isinstance(value, Stage) and value.reducer:
        for access in reads(value.body):
            if reads(*access.args) and (route := _route_of(access.args, access.value.shape)):
                yield access, route


def _terms(value: Computed) -> tuple[list[Expr], Expr]:
    """Split a reduction's term into factors, and find the condition under which it counts."""
    body, where = value.body, value.where
    if body.op is Op.SELECT and body.args[2] is identity_of(value.reducer, value.dtype):
        body, where = body.args[1], algebra.both(where, body.args[0])
    return _factors(body) if value.reducer is Reducer.SUM else [body], where


def _factors(e: Expr) -> list[Expr]:
    if e.op is Op.CAST and e.args[0].op is Op.CAST:
        # The gradient of a gathered half tensor rounds each product, which a contraction need not do.
        exact = e.args[0].args[0]
        is_rounding = exact.dtype is e.dtype is e.args[0].dtype.working
        if (
            is_rounding
            and exact.op is Op.MUL
            and len(exact.free) > max(len(a.free) for a in exact.args)
        ):
            return _factors(exact)
    return [factor for arg in e.args for factor in _factors(arg)] if e.op is Op.MUL else [e]


def _product(*sides: Iterable[Expr]) -> Expr:
    """Multiply the factors of each side, and then the sides."""
    multiplied = partial(reduce, partial(algebra.apply, Op.MUL))
    result: Expr = multiplied(multiplied(side) for side in map(list, sides) if side)
    return result


def _points(variables: Iterable[Expr]) -> int:
    return math.prod(var.extent for var in variables)


def _details(value: Value) -> dict[str, Any]:
    return {key: getattr(value, key) for key in ("origin", "order", "scope", "may_recompute")}


def _spare(slot: int, extent: int) -> Expr:
    return affine.variable(slot, extent, Role.SPARE)


def _lookups(route: _Route) -> set[Value]:
    return {access.value for access in reads(*route.choices)}


def group_routed_operands(plan: Plan) -> Plan:
    """Sort the rows of each routed product by their choice, where that pays."""
    roots = plan.computation.roots
    values = topological(roots)
    # For each elementwise stage, the lookups of the routed products that it feeds.
    feeds: dict[Value, set[Value]] = defaultdict(set)
    for value in reversed(values):
        feeds[value].update(*(_lookups(route) for _, route in _routes(value)))
        for operand in value.operands if feeds[value] else ():
            if isinstance(operand, Stage) and not operand.reducer:
                feeds[operand] |= feeds[value]
    if not any(feeds.values()):
        return plan
    grouped = rebuilt(roots, _Grouping(plan.limits.group_heights, feeds).visit)
    return replace(plan, computation=plan.computation.with_roots(inline_views(grouped)))


class _Grouping:
    def __init__(self, heights: Sequence[int], feeds: dict[Value, set[Value]]) -> None:
        self._heights, self._feeds = heights, feeds
        self._sorts: dict[Hashable, CountSort] = {}
        self._lookups: dict[CountSort, set[Value]] = defaultdict(set)
        self._products: dict[Hashable, Stage] = {}
        self._current: set[Value] = set()
        self._views: set[Value] = set()  # the stages that only put sorted rows back in order

    def visit(self, original: Value, value: Value) -> Value:
        if not isinstance(value, Computed):
            return value
        if not self._views.isdisjoint(value.operands):
            value = value.rewritten(
                lambda e, args: (
                    e.value.at(args) if e.op is Op.READ and e.value in self._views else None
                )
            )
        self._current = {lookup for _, route in _routes(original) for lookup in _lookups(route)}
        for access, route in _routes(value):
            if isinstance(value, Scatter):
                result = self._scatter(value, route)
            else:
                assert isinstance(value, Stage) and access
                result = self._reduction(value, access, route)
            if isinstance(result, str):
                value = replace(value, remark=result) if result else value
            else:
                value = result
                break
        if isinstance(value, Stage) and not value.reducer:
            if value.body.op is not Op.READ:
                value = self._kept_sorted(value, self._feeds[original])
            if value.body.op is Op.READ and any(s.rows in value.operands for s in self._lookups):
                self._views.add(value)
        return value

    def _objection(self, route: _Route, rows: Sequence[Expr]) -> str:
        """Say why sorting would not pay, if it would not."""
        count, size = _points(rows), _points(route.own)
        if count < _LEAST_ROWS_PER_GROUP * route.groups:
            reason = f"{count} rows are too few for {route.groups} groups"
        elif size < _LEAST_OPERAND_SIZE or count * size < _LEAST_WORK:
            reason = "the product is too small"
        elif count > _MOST_ROWS:
            reason = "there are more than 2**30 rows"
        else:
            return ""
        return f"the rows are not sorted by their routed operand, as {reason}"

    def _sort(self, route: _Route, rows: Sequence[Expr], user: Value) -> CountSort:
        item = _spare(0, _points(rows))
        key = algebra.substitute(route.group, _digits(item, rows))
        order = max(access.value.order for access in reads(key))
        keys = stage_over([item], algebra.cast(key, INT32), origin=user.origin, order=order)
        if keys.content not in self._sorts:
            keys.name, most = "group", item.extent // (route.groups * _TILES_PER_GROUP)
            height = max((h for h in self._heights if h <= most), default=self._heights[0])
            self._sorts[keys.content] = CountSort(keys, route.groups + 1, height)
        sort = self._sorts[keys.content]
        self._lookups[sort] |= self._current
        return sort

    def _reduction(self, stage: Stage, access: Expr, route: _Route) -> Stage | str:
        """Reduce over the routed operand's axes on sorted rows, and over the rest afterwards."""
        factors, where = _terms(stage)
        roles = find_contraction(stage.axes, stage.reduce_axes, stage.reads)
        if roles and _points(roles.rows) >= _ENOUGH_SHARING_ROWS:
            return ""
        depths = [route.own.intersection(stage.reduce_axes)]
        if depths[0] == route.own:
            # As in the gradient of a gate: the operand is multiplied by one factor, and then by the other.
            depths = [route.own & factor.free for factor in factors if not route.own <= factor.free]
        found: list[Stage] = []
        objection = ""
        for depth in filter(None, depths):
            inner = [factor for factor in factors if factor.free & depth]
            conditions = all_of(term for term in conjuncts(where) if term.free & depth)
            used = conditions.free.union(*(factor.free for factor in inner))
            rows = _rows(route, stage, used)
            columns = [var for var in stage.variables if var in route.own - depth]
            over = [var for var in stage.variables if var in depth]
            if not _shares(access, rows, columns, over, reads(*inner, conditions)):
                continue
            if objection := self._objection(route, rows):
                continue
            sort = self._sort(route, rows, stage)
            tile, offset = _spare(0, sort.tiles), _spare(1, sort.height)
            shared = algebra.read(access.value, route.subscripts_in(sort.group_of(tile)))
            conditions, *inner = _in_row(
                sort,
                rows,
                affine.combine((sort.height, tile), (1, offset)),
                [algebra.replace(e, {access: shared}) for e in (conditions, *inner)],
            )
            body = _product(
                *([f for f in inner if (offset in f.free) is side] for side in (True, False))
            )
            product = _sorted(sort, [tile, offset, *columns], body, stage, over, conditions)
            product.remark = (
                f"{sort.items} rows are sorted into {route.groups} groups by their routed operand, "
                f"and multiplied in tiles of {sort.height}"
            )
            is_known = product.content in self._products
            product = self._products.setdefault(product.content, product)
            outer = [factor for factor in factors if not factor.free & depth]
            result = _restated(
                stage,
                _product([_unsorted(sort, product, rows, columns)], outer),
                [var for var in stage.reduce_axes if var not in depth],
                all_of(term for term in conjuncts(where) if not term.free & depth),
            )
            found.insert(0 if is_known else len(found), result)
        return found[0] if found else objection

    def _scatter(self, scatter: Scatter, route: _Route) -> Computed | str:
        """Reduce each group's terms in a contraction, and then put the results in their places."""
        factors, where = _terms(scatter)
        rows = _rows(route, scatter, scatter.variables)
        own = [var for var in walk(*scatter.indices) if var in route.own]
        roles = find_contraction(own, rows, reads(*factors, where))
        if not roles or scatter.reducer not in (Reducer.SUM, Reducer.MAX, Reducer.MIN):
            return ""
        if objection := self._objection(route, rows):
            return objection
        sort = self._sort(route, rows, scatter)
        group, member = _spare(0, route.groups), _spare(1, sort.items)
        where, *factors = _in_row(
            sort, rows, affine.plus(sort.start_of(group), member), [where, *factors]
        )
        body = _product(
            *(
                [f for f in factors if f.free.isdisjoint(roles.columns) is side]
                for side in (True, False)
            )
        )
        where = algebra.both(where, affine.less(member, sort.size_of(group)))
        indices = route.subscripts_in(group)
        axes = [group, *own]
        is_whole = _are_axes(indices, scatter.shape)
        axes = list(indices) if is_whole else axes
        totals = stage_over(axes, body, scatter.reducer, [member], where, **_details(scatter))
        totals.remark = (
            f"a scatter becomes a contraction over the sorted rows of each of {route.groups} groups"
        )
        base = scatter.base
        if (
            is_whole
            and isinstance(base, Stage)
            and not base.reducer
            and base.body is identity_of(scatter.reducer, base.dtype)
        ):
            return replace(totals, name=scatter.name)
        numbered = dict(zip(axes, totals.axes, strict=True))
        return replace(
            scatter,
            extents=totals.shape,
            indices=tuple(algebra.substitute_all(indices, numbered)),
            body=totals.element,
            where=TRUE,
            index_names=(),
        )

    def _kept_sorted(self, stage: Stage, feeds: set[Value]) -> Stage:
        """Compute an elementwise stage between two products on their sorted rows, as part of the first."""
        for sort, lookups in self._lookups.items():
            items = {e.args[0] for e in stage.reads if e.value is sort.rows}
            if len(items) != 1 or lookups.isdisjoint(feeds):
                continue
            (item,) = items
            rows = sorted(item.free, key=lambda var: -affine.coefficient(item, var))
            if _points(rows) == sort.items and item is _item(rows):
                tile, offset = _spare(0, sort.tiles), _spare(1, sort.height)
                row = affine.combine((sort.height, tile), (1, offset))
                columns = [var for var in stage.axes if var not in (*rows, ZERO)]
                (body,) = _in_row(sort, rows, row, [stage.body])
                twin = _sorted(sort, [tile, offset, *columns], body, stage)
                return replace(stage, body=_unsorted(sort, twin, rows, columns))
        return stage


def _rows(route: _Route, value: Computed, used: Iterable[Expr]) -> list[Expr]:
    """List the variables that count the rows: those that choose, and those that the operand ignores."""
    others = set(used) - route.own - {*route.choosers, ZERO}
    return [*route.choosers, *(var for var in value.variables if var in others)]


def _shares(
    access: Expr,
    rows: Sequence[Expr],
    columns: Sequence[Expr],
    depth: Sequence[Expr],
    accesses: Sequence[Expr],
) -> bool:
    """Whether rows that made the same choice in `access` would form a contraction."""
    row = _spare(0, _MOST_ROWS)
    others = (algebra.substitute(e, dict.fromkeys(rows, row)) for e in accesses if e is not access)
    return bool(find_contraction([row, *columns], depth, [access, *others]))


def _item(rows: Sequence[Expr]) -> Expr:
    return affine.flat_index(rows, [var.extent for var in rows])


def _digits(item: Expr, rows: Sequence[Expr]) -> dict[Expr, Expr]:
    return dict(zip(rows, affine.unflatten(item, [var.extent for var in rows]), strict=True))


def _in_row(sort: CountSort, rows: Sequence[Expr], row: Expr, roots: Sequence[Expr]) -> list[Expr]:
    """Evaluate expressions for the item in a sorted row. What is sorted already is read in place."""
    in_place = [algebra.replace(e, {sort.row_of(_item(rows)): row}) for e in roots]
    return algebra.substitute_all(in_place, _digits(sort.item_in(row), rows))


def _sorted(
    sort: CountSort,
    axes: Sequence[Expr],
    body: Expr,
    like: Stage,
    over: Sequence[Expr] = (),
    where: Expr = TRUE,
) -> Stage:
    """Make a stage whose first two axes are the tile, and the row in it."""
    names = dict(zip(like.variables, like.index_names, strict=False))
    names |= {axes[0]: "tile", axes[1]: "row"}
    stage = stage_over(axes, body, like.reducer, over, where, names, **_details(like))
    return replace(stage, domain=sort.is_used(stage.axes[0]))


def _unsorted(sort: CountSort, stage: Stage, rows: Sequence[Expr], columns: Sequence[Expr]) -> Expr:
    position = affine.unflatten(sort.row_of(_item(rows)), stage.shape[:2])
    return algebra.read(stage, [*position, *columns])


def _restated(stage: Stage, body: Expr, over: Sequence[Expr], where: Expr) -> Stage:
    names = dict(zip(stage.variables, stage.index_names, strict=False))
    return stage_over(
        stage.axes, body, stage.reducer, over, where, names, name=stage.name, **_details(stage)
    )


def _are_axes(indices: Sequence[Expr], shape: Shape) -> bool:
    """Whether the subscripts are variables that run over each element once."""
    used = [index for index in indices if index is not ZERO]
    are_distinct = all(index.op is Op.VAR for index in used) and len(set(used)) == len(used)
    return are_distinct and tuple(index.extent for index in indices) == shape
