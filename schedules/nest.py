"""A step, or one tile of it, with its reads turned into loads from flat memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..dsl.ir import affine, algebra
from ..dsl.ir.conditions import is_affine, is_mask
from ..dsl.ir.contraction import LEAST_REUSE, Contraction, find_contraction
from ..dsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from ..dsl.ir.expr import TRUE, ZERO, Expr, make, point_count, walk
from ..dsl.ir.kernel import Kernel, Step
from ..dsl.ir.operations import Op, Reducer
from ..dsl.ir.primitives import COMBINES
from ..dsl.ir.values import Scatter, Stage, Value
from .loops import Assign, Block, Builder, Store, load, stride
from .places import Boxes, Placement, Places, scaled, with_loads
from .ranges import is_limit, relaxed, span_of

# Longer float32 sums accumulate in float64, which makes them at least as exact as pairwise ones.
# Sums of products need only match a BLAS.
_LONGEST_NARROW_SUM = 16
_LONGEST_NARROW_DOT = 256
FEW_ROWS = 8  # with fewer, to pack windows takes longer than to multiply them
_LONG_ROW = 32  # at its capacity


@dataclass(frozen=True)
class Nest:
    """For each point of `axes`: reduce `body`, if there is a reducer, and then make the stores.

    In the values of the stores, `result` stands for what the reduction gave.
    """

    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
    # Outside it, the stores may be skipped. Those that are made must heed `where`.
    domain: Expr = TRUE
    reducer: Reducer = Reducer.NONE
    reduce_axes: tuple[Expr, ...] = ()
    body: Expr = ZERO
    where: Expr = TRUE
    result: Expr = ZERO
    zeroed: Expr = TRUE  # the conjuncts of `where` outside which a factor of `body` is zero already

    @property
    def expressions(self) -> tuple[Expr, ...]:
        stored = (e for store in self.stores for e in store.expressions)
        return self.domain, self.body, self.where, self.zeroed, *stored

    @property
    def variables(self) -> tuple[Expr, ...]:
        return self.axes + self.reduce_axes

    @property
    def is_dot(self) -> bool:
        body = self.body
        return self.reducer is Reducer.SUM and body.op is Op.MUL and body.dtype.is_floating_point

    @property
    def zeroed_terms(self) -> list[Expr]:
        """The conjuncts of `where` that change nothing, unless the result is NaN without them."""
        zeroed = algebra.conjuncts(self.zeroed) if self.is_dot else ()
        return [term for term in algebra.conjuncts(self.where) if term in zeroed]

    @property
    def is_unconditional(self) -> bool:
        return self.where is TRUE and self.domain is TRUE

    @property
    def is_bounded(self) -> bool:
        """Whether its domain is only a limit on each of some axes."""
        terms = algebra.conjuncts(self.domain)
        return all(len(t.free.intersection(self.axes)) < 2 and is_affine(t) for t in terms)

    @property
    def terms(self) -> int:
        return math.prod(var.extent for var in self.reduce_axes)

    @property
    def dtype(self) -> DType:
        """The widest float that it works on, which sets how many lanes a vector has."""
        floats = (e.dtype for e in walk(*self.expressions) if e.dtype.is_floating_point and e.free)
        return max(floats, key=lambda dtype: dtype.itemsize, default=FLOAT32)

    @property
    def contraction(self) -> Contraction | None:
        return self.roles()

    def roles(self, least_rows: int = LEAST_REUSE) -> Contraction | None:
        """Vectors must not cross the gap after a long row that ends at a length, so its like form a batch."""
        accesses = loads(self.body, self.where)
        if not (roles := find_contraction(self.axes, self.reduce_axes, accesses, least_rows)):
            return None
        if point_count(roles.rows) < FEW_ROWS and self._overlaps(accesses, roles.columns[-1]):
            return None
        limits = algebra.conjuncts(self.domain)
        own = roles
        for k, var in enumerate(roles.columns):
            is_long = point_count(roles.columns[k:]) >= _LONG_ROW
            if is_long and any(term.free == {var} and is_limit(term, var) for term in limits):
                own = replace(
                    roles, batch=roles.batch + roles.columns[:k], columns=roles.columns[k:]
                )
        return own

    def _overlaps(self, accesses: Sequence[Expr], column: Expr) -> bool:
        """Whether the operand that runs along the columns is windows, in which vectors are contiguous."""
        for address in (e.args[0] for e in accesses if stride(e.args[0], column) == 1):
            steps = [
                {abs(stride(address, v) or 0) for v in own} for own in (self.axes, self.reduce_axes)
            ]
            if set.intersection(*steps) - {0}:
                return True
        return False

    def substituted(self, values: Mapping[Expr, Expr]) -> Nest:
        return self._made_of(algebra.substitute_all(self.expressions, values))

    def replaced(self, parts: Mapping[Expr, Expr]) -> Nest:
        """With other expressions in place of some whole subexpressions."""
        return self._made_of([algebra.replace(e, parts) for e in self.expressions])

    def _made_of(self, expressions: Sequence[Expr]) -> Nest:
        (domain, body, where, zeroed), stored = expressions[:4], iter(expressions[4:])
        stores = tuple(store.made_of(stored) for store in self.stores)
        return replace(self, domain=domain, body=body, where=where, zeroed=zeroed, stores=stores)

    def accumulating(self, partial: Placement, indices: Sequence[Expr]) -> Nest:
        """The nest that reduces its terms into a partial result, and leaves its stores for later."""
        store = partial.store(indices, combined(self.reducer, partial.load(indices), self.result))
        touched = relaxed(self.where, self.reduce_axes)
        return replace(self, stores=(store,), domain=algebra.both(self.domain, touched))

    def stores_given(self, reduced: Expr) -> tuple[Store, ...]:
        known = {self.result: algebra.cast(reduced, self.result.dtype)}
        return tuple(replace(s, value=algebra.replace(s.value, known)) for s in self.stores)

    def finish(self, reduced: Expr | None = None) -> Block:
        """The stores, given what the reduction gave."""
        return [Assign(self.stores if reduced is None else self.stores_given(reduced))]


def loads(*roots: Expr) -> list[Expr]:
    return [node for node in walk(*roots) if node.op is Op.LOAD]


def looks_up(*roots: Expr) -> bool:
    """Whether they load anything that differs from point to point, as a length does not."""
    return any(access.free for access in loads(*roots))


def accumulator_type(nest: Nest, terms_in_a_row: int) -> DType:
    return accumulator_type_for(nest.reducer, nest.body, terms_in_a_row)


def accumulator_type_for(reducer: Reducer, term: Expr, terms_in_a_row: int) -> DType:
    is_long = terms_in_a_row > longest_narrow_sum(term)
    return FLOAT64 if is_long and reducer is Reducer.SUM and term.dtype is FLOAT32 else term.dtype


def longest_narrow_sum(term: Expr) -> int:
    return _LONGEST_NARROW_DOT if term.op is Op.MUL else _LONGEST_NARROW_SUM


def combined(reducer: Reducer, total: Expr, term: Expr, where: Expr = TRUE) -> Expr:
    """`total` with one more term reduced into it, if `where` holds."""
    if total.dtype is BOOL:
        result = algebra.apply(
            Op.OR if reducer in (Reducer.MAX, Reducer.SUM) else Op.AND, total, term
        )
    elif term.op is Op.PAIRED_FMA:
        result = make(term.op, (*term.args[:2], total), total.dtype)
    elif (
        reducer is Reducer.SUM
        and term.op is Op.MUL
        and term.dtype is total.dtype
        and term.dtype.is_floating_point
    ):
        result = algebra.apply(Op.FMA, *term.args, total)
    else:
        op = COMBINES[reducer]
        result = algebra.apply(op, total, algebra.cast(term, total.dtype))
    return algebra.select(where, result, total)


def _zeroed(stage: Stage, neighbours: Collection[Value]) -> Expr:
    """The conditions that have been applied already to a factor of the stage's terms."""
    found = set(algebra.conjuncts(stage.zeroed))
    for factor in stage.body.args if stage.body.op is Op.MUL else ():
        source = factor.value if factor.op is Op.READ else None
        if not isinstance(source, Stage) or source.reducer or source not in neighbours:
            continue
        body = source.body
        if body.op is Op.SELECT and algebra.is_const(body.args[2], 0):
            # Outside its domain it may hold anything.
            masks = set(algebra.conjuncts(body.args[0])) - set(algebra.conjuncts(source.domain))
            at = dict(zip(source.axes, factor.args, strict=True))
            found.update(algebra.substitute(mask, at) for mask in masks if is_mask(mask))
    return algebra.all_of(found.intersection(algebra.conjuncts(stage.where)))


def _changing(stores: Sequence[Store]) -> set[Expr]:
    """Conditions outside which all the stores would write what their memory holds already."""
    conditions = []
    for store in stores:
        value = store.value
        if value.op is not Op.SELECT or value.args[2] is not load(store.buffer, store.address):
            return set()
        terms = algebra.conjuncts(value.args[0])
        conditions.append({e for e in terms if all(x.op is not Op.RESULT for x in walk(e))})
    return set.intersection(*conditions) if conditions else set()


def nest_of(
    builder: Builder, step: Step, boxes: Boxes, places: Places, neighbours: Collection[Value] = ()
) -> tuple[Nest, list[Expr]]:
    """The part of a step in which each variable in `boxes` runs over `(start, length)`.

    Also returns the position in the step's output that the nest's axes stand for. `neighbours` are
    the kernel's other stages, whose definitions it may rely on.
    """
    leader = step.leader
    assert isinstance(leader, Stage)
    own, position = [], {}
    for var in leader.variables:
        start, length = boxes.get(var, (ZERO, var.extent))
        own.append(builder.var(length))
        position[var] = affine.plus(start, own[-1])
    indices = [position[axis] for axis in leader.axes]
    rank = len(indices)
    nest = Nest(tuple(var for var in own[:rank] if var is not ZERO), ())

    values: dict[Value, Expr] = {}
    domains = []
    for stage in step.stages:
        body, where, domain = with_loads(
            algebra.substitute_all(stage.expressions, position), places, values
        )
        domains.append(set(algebra.conjuncts(domain)))
        values[stage] = body
        if stage.reducer:
            assert isinstance(stage, Stage)
            values[stage] = result = make(Op.RESULT, (), stage.dtype)
            reduce_axes = tuple(var for var in own[rank:] if var is not ZERO)
            zeroed = algebra.substitute(_zeroed(stage, neighbours), position)
            nest = replace(
                nest,
                zeroed=with_loads([zeroed], places, {})[0],
                reducer=stage.reducer,
                reduce_axes=reduce_axes,
                body=body,
                where=where,
                result=result,
            )
    stores = tuple(
        places[stage].store(indices, values[stage]) for stage in step.stages if stage in places
    )
    domain = algebra.all_of(set.intersection(*domains) | _changing(stores))
    if leader.reducer:
        # Where only the other stages are needed, the reduction can stop before it starts.
        nest = replace(
            nest,
            where=algebra.all_of((nest.where, *domains[0].difference(*domains[1:] or domains))),
        )
    return replace(nest, stores=stores, domain=domain), indices


def finishing(
    builder: Builder, step: Step, boxes: Boxes, places: Places, partial: Placement, part: Expr
) -> Nest:
    """The nest that reduces a step's partial results over `part`, and runs the rest of the step."""
    # The terms' loads are dropped below, so it does not matter that their scratch is gone.
    gone = {v: Placement(builder.local(v.dtype, 0), v.shape) for v in step.leader.operands}
    nest, indices = nest_of(builder, step, boxes, gone | dict(places))
    parts = () if part is ZERO else (part,)
    return replace(nest, reduce_axes=parts, body=partial.load(indices), where=TRUE, zeroed=TRUE)


def filling(
    builder: Builder, place: Placement, value: Expr, boxes: Sequence[tuple[Expr, int]]
) -> Nest:
    """The nest that sets a box of the place, given by a start and a length for each axis."""
    axes = [builder.var(length) for _, length in boxes]
    indices = [affine.plus(start, axis) for (start, _), axis in zip(boxes, axes, strict=True)]
    return Nest(tuple(axis for axis in axes if axis is not ZERO), (place.store(indices, value),))


def part_of(builder: Builder, nest: Nest, axis: Expr, start: Expr, count: int) -> Nest:
    """The nest for so many values of one of its axes, from `start` on."""
    own = builder.var(count)
    axes = (own if var is axis else var for var in nest.axes)
    part = nest.substituted({axis: affine.plus(start, own)})
    return replace(part, axes=tuple(var for var in axes if var is not ZERO))


def coalesced(builder: Builder, nest: Nest) -> Nest:
    """Join neighbouring axes that are only ever used as the digits of one number."""
    for group in ("axes", "reduce_axes"):
        variables = list(getattr(nest, group))
        for k in reversed(range(len(variables) - 1)):
            outer, inner = variables[k : k + 2]
            if all(high == low * inner.extent for high, low in _coefficients(nest, outer, inner)):
                variables[k : k + 2] = [builder.var(outer.extent * inner.extent)]
                nest = nest.substituted({outer: ZERO, inner: variables[k]})
            elif joined := _joined_below_limits(builder, nest, outer, inner):
                variables[k : k + 2], nest = joined[:1], joined[1]
        nest = replace(nest, **{group: tuple(variables)})  # type: ignore[arg-type]
    return nest


def _joined_below_limits(
    builder: Builder, nest: Nest, outer: Expr, inner: Expr
) -> tuple[Expr, Nest] | None:
    """Likewise if they end at lengths, and the inner one's rows follow each other with no gap."""
    terms = algebra.conjuncts(nest.domain if outer in nest.axes else nest.where)
    limits = {
        var: term
        for var in (outer, inner)
        for term in terms
        if term.op is Op.NONNEGATIVE and loads(term) and not looks_up(term)
        if stride(term.args[0], var) == -1 and term.free.intersection(nest.variables) == {var}
    }
    if not limits:
        return None
    height, width = (span_of(var, limits.get(var, TRUE)).stop for var in (outer, inner))
    flat = builder.var(outer.extent * inner.extent)
    is_live = affine.less(flat, algebra.apply(Op.MUL, affine.larger(height, ZERO), width))
    within = affine.minus(flat, scaled(outer, [width]))
    # Wherever the result matters both limits hold, and so does this in place of either.
    own = nest.replaced(dict.fromkeys(limits.values(), is_live)).substituted({inner: within})
    return None if any(outer in e.free for e in own.expressions) else (flat, own)


def _coefficients(nest: Nest, outer: Expr, inner: Expr) -> Iterator[tuple[int, int]]:
    """The coefficients of two variables in every index that uses either."""
    users = [node for node in walk(*nest.expressions) if node.op is not Op.LINEAR]
    for index in (*nest.expressions, *(arg for node in users for arg in node.args)):
        if index.op in (Op.LINEAR, Op.VAR):
            yield affine.coefficient(index, outer), affine.coefficient(index, inner)


def scatter_terms(kernel: Kernel, places: Places) -> tuple[Scatter, Expr, list[Expr], Expr]:
    """A kernel's scatter, and for each of its terms the value, the subscripts and whether it counts."""
    scatter = kernel.steps[0].leader
    assert isinstance(scatter, Scatter)
    body, where, *indices = with_loads(scatter.expressions, places, {})
    return scatter, body, indices, algebra.both(where, algebra.inside(indices, scatter.shape))
