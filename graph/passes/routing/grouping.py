"""Sorts the rows of a routed product by their choice, and pads each group to whole tiles.

All rows of a tile then share one operand, so `sum(x[t, d] * w[chosen[t], o, d])` is a batch of plain
contractions. The operand's gradient, a scatter, becomes a contraction over the rows of each group.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeVar

from ....dsl.ir import affine, algebra
from ....dsl.ir.algebra import all_of, conjuncts
from ....dsl.ir.conditions import pruned
from ....dsl.ir.contraction import find_contraction
from ....dsl.ir.dtypes import INT32
from ....dsl.ir.expr import TRUE, ZERO, Expr, point_count, reads, walk
from ....dsl.ir.lengths import capacity
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import (
    Computed,
    Scatter,
    Shape,
    Stage,
    Value,
    identity_of,
    is_filled,
    stage_over,
    topological,
)
from ...network import rebuilt
from ...planning.plan import Plan
from ..inlining import inline_views
from .count_sort import CountSort, spare
from .routes import Route, route_of, routed_reads, routes_in

# Below any of these, sorting and packing cost more than they save.
_LEAST_ROWS_PER_GROUP = 3
_LEAST_OPERAND_SIZE = 512
_LEAST_SIDE = 16
_LEAST_WORK = 1 << 20
_ENOUGH_SHARING_ROWS = 32  # a product in which so many rows share each choice is fast as it is
_LEAST_SUMMED_TERMS = 16  # for one place of a scatter, that are worth a stage of their own
_TILES_PER_GROUP = 4  # on average, which keeps the padding to about an eighth
_MOST_ROWS = 1 << 30  # the sort counts in int32

C = TypeVar("C", bound=Computed)


def group_routed_operands(plan: Plan) -> Plan:
    """Sort the rows of each routed product by their choice, where that pays."""
    roots = plan.computation.roots
    # For each elementwise stage, the lookups of the routed products that it feeds.
    feeds: dict[Value, set[int]] = defaultdict(set)
    uses = Counter(roots)
    for value in reversed(topological(roots)):
        uses.update(value.operands)
        lookups = feeds[value].union(*(route.lookups for route in routes_in(value)))
        for operand in value.operands if lookups else ():
            if isinstance(operand, Stage) and not operand.reducer:
                feeds[operand] |= lookups
    grouped = rebuilt(roots, _Grouping(plan.limits.group_heights, feeds, uses).visit)
    if grouped == roots:
        return plan
    return replace(plan, computation=plan.computation.with_roots(inline_views(grouped)))


class _Grouping:
    def __init__(
        self, heights: Sequence[int], feeds: Mapping[Value, set[int]], uses: Counter[Value]
    ) -> None:
        self._heights, self._feeds, self._uses = heights, feeds, uses
        self._sorts: dict[Hashable, CountSort] = {}
        self._lookups: dict[CountSort, set[int]] = {}
        self._products: dict[Hashable, Stage] = {}
        self._views: set[Value] = set()  # the stages that only put sorted rows back in order

    def visit(self, original: Value, value: Value) -> Value:
        if isinstance(value, Computed) and not self._views.isdisjoint(value.operands):
            value = value.rewritten(
                lambda e, args: (
                    e.value.at(args) if e.op is Op.READ and e.value in self._views else None
                )
            )
        if isinstance(value, Scatter):
            # An operand that has been rebuilt counts as what it was.
            read_once = {v.order for v in original.operands if self._uses[v] == 1}
            return self._scatter(value, read_once)
        if not isinstance(value, Stage) or value.sweep:  # whose kernel is settled
            return value
        stage = self._reduction(value)
        if not stage.reducer and stage.body.op is not Op.READ:
            stage = self._kept_sorted(stage, self._feeds[original])
        is_read = not stage.reducer and stage.body.op is Op.READ
        if is_read and any(sort.rows in stage.operands for sort in self._lookups):
            self._views.add(stage)
        return stage

    def _sort(self, route: Route, rows: Sequence[Expr], user: Value) -> CountSort:
        """Find the sort of these rows. All layers and gradients that choose alike share one."""
        item = spare(0, math.prod(var.extent for var in rows))
        key = algebra.cast(algebra.substitute(route.group, _digits(item, rows)), INT32)
        keys = stage_over([item], key, origin=user.origin, order=max(route.lookups), name="group")
        if keys.content not in self._sorts:
            most = item.capacity // (route.groups * _TILES_PER_GROUP)
            height = max((h for h in self._heights if h <= most), default=self._heights[0])
            sort = self._sorts[keys.content] = CountSort(keys, route.groups + 1, height)
            self._lookups[sort] = route.lookups
        return self._sorts[keys.content]

    def _reduction(self, stage: Stage) -> Stage:
        """Reduce over the routed operand's axes on sorted rows, and over the rest afterwards."""
        found: list[Stage] = []
        remark = ""
        for access, route in routed_reads(stage):
            roles = find_contraction(stage.axes, stage.reduce_axes, stage.reads)
            if roles and point_count(roles.rows) >= _ENOUGH_SHARING_ROWS:
                return stage
            factors, where = _terms(stage)
            for depth in _depths(stage, route, factors):
                inner, outer = _partition(factors, depth)
                within, after = map(all_of, _partition(conjuncts(where), depth))
                rows = route.rows(stage, within.free.union(*(factor.free for factor in inner)))
                columns = [var for var in stage.variables if var in route.own - depth]
                over, rest = _partition(stage.reduce_axes, depth)
                if not (inner and _shares(access, rows, columns, over, reads(*inner, within))):
                    remark = remark or _not_sorted(
                        "those of one group would not form a contraction"
                    )
                    continue
                if objection := _objection(route, rows) or _thinness(access, columns, over):
                    remark = objection
                    continue
                sort = self._sort(route, rows, stage)
                shared = algebra.read(access.value, route.subscripts_in(sort.group_of(sort.tile)))
                terms = [algebra.replace(e, {access: shared}) for e in (within, *inner)]
                within, *inner = _in_row(sort, rows, sort.row, terms)
                body = _product(*_partition(inner, {sort.offset}))
                product = _sorted(sort, columns, body, stage, over, within)
                product.remark = (
                    f"{sort.items} rows are sorted into {route.groups} groups by their routed "
                    f"operand, and multiplied in tiles of {sort.height}"
                )
                # Of two ways, one that another stage has taken already costs nothing.
                place = 0 if product.content in self._products else len(found)
                product = self._products.setdefault(product.content, product)
                body = _product([_unsorted(sort, product, rows, columns)], outer)
                found.insert(place, _like(stage, stage.axes, body, rest, after, name=stage.name))
        return found[0] if found else _remarked(stage, remark)

    def _scatter(self, scatter: Scatter, read_once: set[int]) -> Computed:
        """Reduce each group's terms in a contraction, and then put the results in their places."""
        if not (route := route_of(scatter.indices, scatter.shape)):
            return self._summed_first(scatter)
        unfolded = _with_sum_unfolded(scatter, read_once)
        factors, where = _terms(unfolded)
        rows = route.rows(unfolded, unfolded.variables)
        own = [var for var in walk(*scatter.indices) if var in route.own]
        if not (roles := find_contraction(own, rows, reads(*factors, where))):
            return self._summed_first(scatter)
        if objection := _objection(route, rows):
            return _remarked(self._summed_first(scatter), objection)
        sort = self._sort(route, rows, scatter)
        group, member = spare(0, route.groups), spare(1, sort.items)
        row = affine.plus(sort.start_of(group), member)
        where, *factors = _in_row(sort, rows, row, [pruned(where, route.is_inside), *factors])
        body = _product(*reversed(_partition(factors, roles.columns)))
        where = algebra.both(where, affine.less(member, sort.size_of(group)))
        indices = route.subscripts_in(group)
        is_whole = _are_axes(indices, scatter.shape)
        axes = indices if is_whole else (group, *own)
        totals = _like(scatter, axes, body, [member], where, {group: "group", member: "row"})
        totals.share = 1 / route.groups
        totals.remark = (
            f"a scatter becomes a contraction over the sorted rows of each of {route.groups} groups"
        )
        if is_whole and is_filled(scatter.base, identity_of(scatter.reducer, scatter.dtype)):
            return replace(totals, name=scatter.name)
        return _scattering(scatter, totals, axes, indices)

    def _summed_first(self, scatter: Scatter) -> Scatter:
        """Reduce the terms that are bound to share a place, as they may form a contraction."""
        placing = frozenset().union(*(index.free for index in scatter.indices))
        axes, over = _partition(scatter.variables, placing)
        if not reads(*scatter.indices) or point_count(over) < _LEAST_SUMMED_TERMS or not axes:
            return scatter
        totals = self._reduction(_like(scatter, axes, scatter.body, over, scatter.where))
        return _scattering(scatter, totals, axes, scatter.indices)

    def _kept_sorted(self, stage: Stage, feeds: set[int]) -> Stage:
        """Compute an elementwise stage between two products on their sorted rows, as part of the first."""
        for sort, lookups in self._lookups.items():
            items = {e.args[0] for e in stage.reads if e.value is sort.rows}
            if len(items) != 1 or lookups.isdisjoint(feeds):
                continue
            (item,) = items
            rows = sorted(
                item.free, key=lambda var: -affine.magnitude(affine.parts_of(item)[0].get(var, 0))
            )
            if math.prod(var.extent for var in rows) == sort.items and item is _item(rows):
                columns = [var for var in stage.axes if var not in (*rows, ZERO)]
                (body,) = _in_row(sort, rows, sort.row, [stage.body])
                twin = _sorted(sort, columns, body, stage)
                return replace(stage, body=_unsorted(sort, twin, rows, columns))
        return stage


def _objection(route: Route, rows: Sequence[Expr]) -> str:
    """Say why sorting would not pay, if it would not."""
    count, size = point_count(rows), point_count(route.own)
    if count < _LEAST_ROWS_PER_GROUP * route.groups:
        return _not_sorted(f"{count} rows are too few for {route.groups} groups")
    if size < _LEAST_OPERAND_SIZE or count * size < _LEAST_WORK:
        return _not_sorted("the product is too small")
    return _not_sorted("there are more than 2**30 of them") if count > _MOST_ROWS else ""


def _thinness(access: Expr, columns: Sequence[Expr], depth: Sequence[Expr]) -> str:
    """Object to a product so thin that moving its rows would take longer than multiplying them."""
    # With few columns, the plain form is fast only if its vectors run along the depth.
    is_narrow = point_count(columns) < _LEAST_SIDE and access.args[-1].free.isdisjoint(columns)
    return (
        _not_sorted("the operand is too thin")
        if is_narrow or point_count(depth) < _LEAST_SIDE
        else ""
    )


def _not_sorted(reason: str) -> str:
    return f"the rows keep their order and each reads its routed operand, as {reason}"


def _remarked(value: C, remark: str) -> C:
    return replace(value, remark=remark) if remark else value


def _terms(value: Computed) -> tuple[list[Expr], Expr]:
    """Split a reduction's term into factors, and find the condition under which it counts."""
    body, where = value.body, value.where
    if body.op is Op.SELECT and body.args[2] is identity_of(value.reducer, value.dtype):
        body, where = body.args[1], algebra.both(where, body.args[0])
    return _factors(body) if value.reducer is Reducer.SUM else [body], where


def _with_sum_unfolded(scatter: Scatter, read_once: set[int]) -> Scatter:
    """If all that is scattered is a sum that nothing else needs, scatter its terms in its place.

    The gradient of `bmm(x, w[chosen])` is such a sum, and has a whole matrix for each choice.
    """
    access = _unrounded(scatter.body)
    source = access.value if access.op is Op.READ else None
    if not (isinstance(source, Stage) and source.order in read_once) or source.sweep:
        return scatter
    is_alike = source.reducer is scatter.reducer is Reducer.SUM and source.dtype is scatter.dtype
    if not (is_alike and _are_axes(access.args, source.shape)):
        return scatter
    further = affine.variables(source.extents, len(scatter.extents))
    position = dict(zip(source.variables, (*access.args, *further), strict=True))
    body, where = algebra.substitute_all((source.body, source.where), position)
    extents = (*scatter.extents, *source.extents)
    return replace(scatter, extents=extents, body=body, where=algebra.both(scatter.where, where))


def _factors(e: Expr) -> list[Expr]:
    exact = _unrounded(e)
    if exact.op is Op.MUL and all(arg.free < exact.free for arg in exact.args):
        e = exact  # The gradient of a gathered half tensor rounds each outer product, and need not.
    return [factor for arg in e.args for factor in _factors(arg)] if e.op is Op.MUL else [e]


def _unrounded(e: Expr) -> Expr:
    """Take off a rounding to a half type and back."""
    if e.op is Op.CAST and e.args[0].op is Op.CAST:
        half, exact = e.args[0], e.args[0].args[0]
        return exact if exact.dtype is e.dtype is half.dtype.working else e
    return e


def _depths(stage: Stage, route: Route, factors: Sequence[Expr]) -> list[frozenset[Expr]]:
    """List the sets of the operand's variables that a contraction with it could reduce over."""
    depths = [route.own.intersection(stage.reduce_axes)]
    if depths[0] == route.own:
        # As in the gradient of a gate: the operand is multiplied by one factor, and then by the other.
        depths = [route.own & factor.free for factor in factors if not route.own <= factor.free]
    return [depth for depth in depths if depth]


def _shares(
    access: Expr,
    rows: Sequence[Expr],
    columns: Sequence[Expr],
    depth: Sequence[Expr],
    accesses: Sequence[Expr],
) -> bool:
    """Whether rows that made the same choice in `access` would form a contraction."""
    row = spare(0, _MOST_ROWS)
    others = (algebra.substitute(e, dict.fromkeys(rows, row)) for e in accesses if e is not access)
    return bool(find_contraction([row, *columns], depth, [access, *others]))


def _partition(terms: Iterable[Expr], variables: Iterable[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Separate the terms that use any of the variables from the others."""
    terms, variables = list(terms), set(variables)
    return [e for e in terms if e.free & variables], [e for e in terms if not e.free & variables]


def _product(*sides: Sequence[Expr]) -> Expr:
    """Multiply the factors of each side, and then the sides, so that each can be packed."""
    multiplied: Callable[[Iterable[Expr]], Expr] = partial(reduce, partial(algebra.apply, Op.MUL))
    return multiplied(multiplied(side) for side in sides if side)


def _item(rows: Sequence[Expr]) -> Expr:
    return affine.flat_index(rows, [var.extent for var in rows])


def _digits(item: Expr, rows: Sequence[Expr]) -> dict[Expr, Expr]:
    return dict(zip(rows, affine.unflatten(item, [var.extent for var in rows]), strict=True))


def _in_row(sort: CountSort, rows: Sequence[Expr], row: Expr, roots: Sequence[Expr]) -> list[Expr]:
    """Evaluate expressions for the item in a sorted row. What is sorted already is read in place."""
    in_place = [algebra.replace(e, {sort.row_of(_item(rows)): row}) for e in roots]
    return algebra.substitute_all(in_place, _digits(sort.item_in(row), rows))


def _like(
    value: Computed,
    axes: Sequence[Expr],
    body: Expr,
    over: Sequence[Expr],
    where: Expr,
    names: Mapping[Expr, str] | None = None,
    **details: Any,
) -> Stage:
    """Make a stage that does a part of the work of `value`."""
    names = {**dict(zip(value.variables, value.index_names, strict=False)), **(names or {})}
    details |= {key: getattr(value, key) for key in ("origin", "order", "scope", "may_recompute")}
    return stage_over(axes, body, value.reducer, over, where, names, **details)


def _sorted(
    sort: CountSort,
    columns: Sequence[Expr],
    body: Expr,
    like: Stage,
    over: Sequence[Expr] = (),
    where: Expr = TRUE,
) -> Stage:
    """Make a stage whose first two axes are the tile, and the row in it."""
    names = {sort.tile: "tile", sort.offset: "row"}
    stage = _like(like, [*names, *columns], body, over, where, names)
    share = capacity(sort.items) / capacity(sort.tiles * sort.height)
    return replace(stage, domain=sort.is_used(stage.axes[0]), share=share)


def _unsorted(sort: CountSort, stage: Stage, rows: Sequence[Expr], columns: Sequence[Expr]) -> Expr:
    position = affine.unflatten(sort.row_of(_item(rows)), stage.shape[:2])
    return algebra.read(stage, [*position, *columns])


def _scattering(
    scatter: Scatter, totals: Stage, axes: Sequence[Expr], indices: Sequence[Expr]
) -> Scatter:
    """Make the scatter whose terms are `totals`. `axes` are theirs, as `indices` know them."""
    return replace(
        scatter,
        extents=totals.shape,
        indices=tuple(algebra.substitute_all(indices, dict(zip(axes, totals.axes, strict=True)))),
        body=totals.element,
        where=TRUE,
        index_names=totals.index_names[: len(axes)],
    )


def _are_axes(indices: Sequence[Expr], shape: Shape) -> bool:
    """Whether the subscripts are variables that run over each element once."""
    used = [index for index in indices if index is not ZERO]
    are_distinct = all(index.op is Op.VAR for index in used) and len(set(used)) == len(used)
    return are_distinct and tuple(index.extent for index in indices) == shape
