"""Moves parts of an expression into stages of their own, over only the indices that they use.

Nested reductions must move, since a stage holds at most one. Arithmetic that ignores some index
moves too: it is then done once, and a contraction, and its backward, stay plain contractions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...base.origin import Origin
from . import algebra, segments
from .conditions import eliminate, guards_of, implies, pruned, simplified
from .dtypes import BOOL
from .expr import TRUE, Expr, in_order, point_count, reads, walk
from .operations import Op, Reducer
from .values import Computed, stage_over

_LEAST_SHARERS = 4  # terms of a scatter that use a part, for that to be worth storing


def _is_reduction(node: Expr) -> bool:
    return node.op is Op.REDUCE


@dataclass
class Hoister:
    """Builds stages from expressions whose extents are known."""

    origin: Origin
    names: Mapping[Expr, str] = field(default_factory=dict)
    _moved: dict[tuple[Expr, Expr], Expr] = field(default_factory=dict)

    def stage(
        self,
        axes: Sequence[Expr],
        body: Expr,
        reducer: Reducer = Reducer.NONE,
        reduce_axes: Sequence[Expr] = (),
        where: Expr = TRUE,
        fixed: segments.Keys | None = None,
    ) -> Computed:
        """Build a stage, or a scatter for a reduction over segments.

        `fixed` has further indices that the expressions use, and the values that `where` gives them.
        """
        if not reducer and _is_reduction(body):
            (reducer, reduce_axes), (body, where) = body.value, body.args
        loops = [var for var in (*axes, *reduce_axes, *(fixed or ())) if var.op is Op.VAR]
        body, where = segments.with_segment_condition(reducer, axes, reduce_axes, body, where)
        fixing = (term for term in algebra.conjuncts(where) if segments.fixed_indices(term, loops))
        known = _known_part(algebra.all_of(fixing), {})
        where = pruned(self.without_reductions(where, known, loops))
        body = simplified(self.without_reductions(body, where, loops), where)
        return self._reduced(
            axes, reducer, reduce_axes, *segments.with_keys(body, where, fixed or {})
        )

    def _reduced(
        self,
        axes: Sequence[Expr],
        reducer: Reducer,
        reduce_axes: Sequence[Expr],
        body: Expr,
        where: Expr,
    ) -> Computed:
        """Build one reduction that has no other inside it. No index that data fixes gets a loop."""
        remark = ""
        if reducer and point_count((*axes, *reduce_axes)):
            if reducer is Reducer.SUM or body.dtype is BOOL:
                keys = segments.fixed_indices(where, reduce_axes)
                body, where = segments.with_keys(body, where, keys)
                reduce_axes = [var for var in reduce_axes if var not in keys]
            keys = segments.segment_keys(where, axes, reduce_axes)
            if keys and not (remark := segments.objection(reducer, keys)):
                return self._scattered(axes, reducer, reduce_axes, body, where, keys)
        loops = [var for var in (*axes, *reduce_axes) if var.op is Op.VAR]
        body = self._without_invariants(body, where, loops, point_count(axes))
        return stage_over(
            axes, body, reducer, reduce_axes, where, self.names, origin=self.origin, remark=remark
        )

    def _scattered(
        self,
        axes: Sequence[Expr],
        reducer: Reducer,
        reduce_axes: Sequence[Expr],
        body: Expr,
        where: Expr,
        keys: segments.Keys,
    ) -> Computed:
        """Build a reduction over segments. The loops that look up are outermost, and features innermost."""
        body, where = segments.with_keys(body, where, keys)
        looking_up = frozenset().union(*(key.free for key in keys.values()))
        loops = [var for var in (*axes, *reduce_axes) if var.op is Op.VAR and var not in keys]
        loops.sort(key=lambda var: (var not in looking_up, var in axes and var not in looking_up))
        inner = [var for var in loops if var in reduce_axes and var not in looking_up]
        if inner and reducer is Reducer.SUM:
            # Each edge's own sum comes first, as it may be a contraction.
            loops = [var for var in loops if var not in inner]
            body = algebra.read(self._reduced(loops, reducer, inner, body, where), loops)
            where = algebra.all_of(t for t in algebra.conjuncts(where) if t.free.isdisjoint(inner))
        body = self._without_invariants(body, where, loops, point_count(loops) // _LEAST_SHARERS)
        shape, indices = tuple(var.extent for var in axes), [keys.get(var, var) for var in axes]
        return segments.scatter_over(
            loops, shape, indices, body, reducer, where, self.names, origin=self.origin
        )

    def without_reductions(self, e: Expr, where: Expr, loops: Sequence[Expr]) -> Expr:
        """`e` with a read of a new stage in place of each reduction."""
        if not any(map(_is_reduction, walk(e, stop=_is_reduction))):
            return e
        done: dict[Expr, Expr] = {}
        for node, guard in guards_of(e, where, stop=_is_reduction).items():
            if _is_reduction(node):
                done[node] = self._move(node, _known_part(guard, done), loops)
        return algebra.replace(e, done)

    def _without_invariants(self, e: Expr, where: Expr, loops: list[Expr], outputs: int) -> Expr:
        # Never make a stage larger than any tensor that is there already.
        largest = max([outputs, *(node.value.size for node in reads(e))])
        points = point_count(loops)

        def is_invariant(node: Expr) -> bool:
            if node.op is Op.READ or not (node.dtype.is_floating_point and node.free):
                return False
            size = point_count(node.free)
            return size < points and size <= largest and not algebra.is_movement(node)

        def stop(node: Expr) -> bool:
            return not node.dtype.is_floating_point or node.op is Op.READ or is_invariant(node)

        movable = dict.fromkeys(
            node
            for node in walk(e, stop=stop)
            if is_invariant(node) and (reads(node) or algebra.cost(node) > 8)
        )
        if not movable:
            return e
        # Conditions and subscripts will read the new stage too, so their uses count in its guard.
        guards = guards_of(e, where, stop=movable.__contains__)
        moved = {node: self._move(node, guards[node], loops) for node in movable}
        return algebra.replace(e, moved)

    def _move(self, node: Expr, guard: Expr, loops: Sequence[Expr]) -> Expr:
        """A read of a stage that holds `node` wherever the guard can hold."""
        axes = [var for var in loops if var in node.free]
        guard, stuck = eliminate(guard, guard.free - node.free)
        if stuck is not TRUE and not _requires(node, stuck):
            kept = [var for var in axes if var in stuck.free]
            gone = in_order(stuck.free - node.free)
            terms = segments.with_segment_condition(Reducer.MAX, kept, gone, stuck, TRUE)
            possible = Hoister(self.origin)._reduced(kept, Reducer.MAX, gone, *terms)
            assert possible.dtype is BOOL
            guard = algebra.both(guard, algebra.read(possible, kept))
        if (node, guard) not in self._moved:
            if _is_reduction(node):
                (reducer, reduce_axes), (body, where) = node.value, node.args
                # Under `dst[e] == n`, what depends on both is needed once for each `e`.
                fixed = segments.fixed_indices(guard, axes)
                axes = [var for var in axes if var not in fixed]
                where = algebra.both(where, guard)
                stage = self.stage(axes, body, reducer, reduce_axes, where, fixed)
            else:
                stage = self.stage(axes, algebra.masked(guard, node))
            self._moved[node, guard] = algebra.read(stage, axes)
        return self._moved[node, guard]


def _requires(node: Expr, condition: Expr) -> bool:
    """Whether `node` is a reduction that has terms only if the condition can be met.

    A softmax's total is one, when it is under the same mask as the sum that uses it.
    """
    if not _is_reduction(node):
        return False
    gone, own = in_order(condition.free - node.free), node.value[1]
    if [var.extent for var in gone] != [var.extent for var in own]:
        return False
    return implies(node.args[1], algebra.substitute(condition, dict(zip(gone, own, strict=True))))


def _known_part(guard: Expr, done: Mapping[Expr, Expr]) -> Expr:
    """The conjuncts that need no reduction besides those already moved."""
    terms = (algebra.replace(term, done) for term in algebra.conjuncts(guard))
    return algebra.all_of(t for t in terms if not any(map(_is_reduction, walk(t))))
