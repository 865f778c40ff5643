"""Rewrites the readers of a region as reductions in sweeps, each of which computes the product once."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ....dsl.ir import affine, algebra
from ....dsl.ir.algebra import apply, multiplied
from ....dsl.ir.conditions import eliminate, implies, is_affine, pruned
from ....dsl.ir.expr import TRUE, Expr, Role, in_order, point_count, reads, walk
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Stage, Sweep, Value, stage_over, topological
from ...network import Graph
from .region import NotStreamed, Reduction, Region
from .terms import Term, split_exponent, terms_of

_LEAST_KEPT_COST = 6  # instructions that are worth keeping in a tile, should two stages need them
_MOST_PICKS = 4  # from a row, since each is a pass along it


class Sweeps:
    """`replacements` has a value that equals each reader, and reads nothing as large as the product.

    Sweeps are numbered from 0. A value is *late* if it needs the result of one.
    """

    def __init__(self, region: Region, graph: Graph) -> None:
        if region.is_needed_whole:
            raise NotStreamed("something needs a value for each of its elements")
        self._region, self._frame = region, region.frame
        self._rows = region.frame.variables[:-1]
        self._waits: Counter[Value] = Counter()  # for how many sweeps
        self._reductions: dict[Reduction, Expr] = {}
        self._in_tile: dict[int, dict[Expr, Expr]] = defaultdict(dict)
        self._peaks: dict[Value, Reduction] = {}
        self.replacements: dict[Value, Value] = {}
        self.reductions: list[Stage] = []
        self.copied: set[Stage] = set()  # the products that sweeps compute for themselves
        self.work = 0  # of the sweeps' contractions
        readers = set(region.readers)
        for value in graph:
            source = value
            if isinstance(value, Stage) and value in readers:
                self._reader = value
                source = self.replacements[value] = self._rewritten(value)
            self._waits[value] = max((self._waits[v] for v in source.operands), default=0)
        count = len(self._in_tile)
        self.reductions[0].remark = (
            f"a product of shape {region.product.shape} is streamed in {count} "
            f"sweep{'s' * (count > 1)}, and never stored"
        )

    def _rewritten(self, reader: Stage) -> Stage:
        region = self._region
        body, where = region.expanded(reader)
        if region.only_picks(reader):
            picks = {access: self._picked(access) for access in region.accesses((body, where))}
            body, where = (algebra.replace(e, picks) for e in (body, where))
            return replace(reader, body=body, where=where)
        if not region.accesses((body, where)):
            return replace(reader, body=body, where=where)
        inner, subscripts, left = region.framed(
            reader.reducer, body, where, reader.axes, reader.reduce_axes
        )
        self._require_no_comparison(inner)
        if reader.reducer is Reducer.MAX:
            self._peaks[reader] = inner
        result = self._factored(inner) or self._reduced(inner)
        result = algebra.substitute(result, dict(zip(self._axes(inner), subscripts, strict=True)))
        outer = self._stage(reader.axes, result, reader.reducer, left)
        return replace(outer, name=reader.name, index_names=reader.index_names[: len(reader.shape)])

    def _picked(self, access: Expr) -> Expr:
        """One element of each row, such as the target's logit, as a sum of one term.

        So it has the same bits as the term that the row's maximum saw.
        """
        frame = self._frame
        position = frame.position(access)
        side = -2 if reads(position[-2]) else -1  # a loss may also run down the columns
        along, group = (
            affine.variable(0, frame.variables[side].extent, Role.UNKNOWN),
            frame.groups[side],
        )
        digits = dict(zip(group, affine.unflatten(along, [a.extent for a in group]), strict=True))
        pairs = zip(self._region.product.axes, access.args, strict=True)
        body = algebra.read(access.value, [digits.get(axis, index) for axis, index in pairs])
        where = apply(Op.EQ, along, position[side])
        axes = in_order(access.free)
        inner, subscripts, _ = self._region.framed(Reducer.SUM, body, where, axes, [along])
        if point_count(inner.extras) > _MOST_PICKS:
            raise NotStreamed("many elements are looked up in each of its rows")
        axes = self._axes(inner)
        return algebra.substitute(self._reduced(inner), dict(zip(axes, subscripts, strict=True)))

    def _require_no_comparison(self, reduction: Reduction) -> None:
        """Finding the term that won a max needs the very same bits, and another sweep may round otherwise."""
        for node in walk(reduction.body, reduction.where):
            if node.op in (Op.LT, Op.LE, Op.EQ) and any(map(self._is_product, reads(node))):
                bounds = (e for e in reads(node) if not self._frame.is_matrix(e))
                if any(isinstance(e.value, Stage) and e.dtype.is_floating_point for e in bounds):
                    raise NotStreamed(
                        "its elements are compared with a reduction, as in an argmax or the gradient"
                        " of a maximum; detach a maximum that only keeps `exp` in range"
                    )

    def _is_late(self, e: Expr) -> bool:
        return any(self._waits[access.value] for access in reads(e))

    def _is_product(self, access: Expr) -> bool:
        """Whether it reads the region's product, or another like it, such as the weights' gradient."""
        value, product = access.value, self._region.product
        return value is product or (
            isinstance(value, Stage)
            and value.contraction is not None
            and self._frame.is_matrix(access)
            and value.size >= product.size
            and all(operand.size < value.size for operand in value.operands)
        )

    def _factored(self, whole: Reduction) -> Expr | None:
        """A sum along rows that waits for others, in terms of sums that can run in the first sweep."""
        column = self._frame.column
        if whole.reducer is not Reducer.SUM or whole.summed != (column,):
            return None
        # The gradients of the operands stay in the backward pass, which needs a sweep in any case.
        if not self._is_late(whole.body) or (whole.extras and self._reader.may_recompute):
            return None
        terms = [
            (exchanged * Term(condition=whole.where), summed)
            for term in terms_of(whole.body, column, self._is_late, self._region.product)
            for exchanged, summed in [(term, ()) if whole.extras else self._exchanged(term)]
        ]
        for term, _ in terms:
            late = list(filter(self._is_late, term.varying))
            if self._is_late(term.condition) or len(late) > 1 or not all(map(self._exponent, late)):
                return None
        sums = (self._term_sum(term, whole, summed) for term, summed in terms)
        return reduce(lambda a, b: apply(Op.ADD, a, b), sums)

    def _exponent(self, factor: Expr) -> tuple[Expr, list[Expr]] | None:
        if factor.op is not Op.EXP:
            return None
        parts = split_exponent(factor.args[0], self._frame.column, self._is_late)
        return parts if factor.free <= set(self._frame.variables) else None

    def _exchanged(self, term: Term) -> tuple[Term, tuple[Expr, ...]]:
        """The term with a factor that is itself a sum taken apart, and the variables of that sum.

        So `sum_j p[j] * sum_d dy[d] * v[j, d]` becomes `sum_d dy[d] * sum_j p[j] * v[j, d]`, whose
        inner sum the forward pass has.
        """
        for position, factor in enumerate(term.varying):
            if factor.op is not Op.READ or not self._is_product(factor):
                continue
            inner = self._at(factor)
            if factor.value is self._region.product or inner.reducer is not Reducer.SUM:
                continue
            first, *others = terms_of(inner.body, self._frame.column, lambda _: False)
            if first.constant and not others and inner.where.free.isdisjoint(inner.summed):
                rest = replace(term, varying=term.varying[:position] + term.varying[position + 1 :])
                self.copied.add(factor.value)
                return rest * first * Term(condition=inner.where), inner.summed
        return term, ()

    def _at(self, access: Expr) -> Reduction:
        """The terms of one element of a product."""
        stage: Stage = access.value
        summed = self._frame.extras(stage.reduce_axes)
        position = dict(zip(stage.axes, access.args, strict=True)) | summed
        body, where = algebra.substitute_all((stage.body, stage.where), position)
        return Reduction(stage.reducer, body, where, tuple(summed.values()))

    def _term_sum(self, term: Term, whole: Reduction, summed: tuple[Expr, ...]) -> Expr:
        """One term's sum along the row, and then over `summed`."""
        condition, column = pruned(term.condition), self._frame.column
        constant, varying = list(term.constant), list(term.varying)
        peak = None
        for position, factor in enumerate(varying):
            if self._is_late(factor) and (parts := self._exponent(factor)):
                score, offsets = parts
                peak, shift = self._running_peak(score, offsets, condition)
                varying[position] = apply(Op.EXP, apply(Op.SUB, score, shift))
                constant.append(apply(Op.EXP, reduce(partial(apply, Op.ADD), offsets, shift)))

        # A choice by value, such as dropout's, stays a zero in the weights, as it was written.
        given = algebra.conjuncts(whole.where)
        where = algebra.all_of(
            t for t in algebra.conjuncts(condition) if is_affine(t) or t in given
        )
        mask = algebra.all_of(set(algebra.conjuncts(condition)) - set(algebra.conjuncts(where)))
        extras = whole.extras + summed
        weights = [e for e in varying if e.free.isdisjoint(extras)]
        weight = algebra.masked(mask, multiplied([algebra.const(1, whole.body.dtype), *weights]))
        body = multiplied([weight, *(e for e in varying if e not in weights)])
        total = self._reduced(Reduction(Reducer.SUM, body, where, (column,), extras), sweep=0)

        total = multiplied([total, *(e for e in constant if not e.free.isdisjoint(extras))])
        if summed:
            total = self._kept(self._rows, total, Reducer.SUM, summed)
        signs = [peak] if peak else []
        if scales := [e for e in constant if e.free.isdisjoint(extras)]:
            scale = self._kept(self._rows, multiplied(scales))
            total, signs = apply(Op.MUL, total, scale), signs and [*signs, scale]
        # A sum of no terms is zero, whatever it would have been multiplied by.
        return algebra.masked(self._has_terms(condition, signs, extras), total)

    def _running_peak(self, score: Expr, offsets: list[Expr], condition: Expr) -> tuple[Expr, Expr]:
        """The greatest score of each row, and the same made finite, which `exp` is taken against.

        In the kernel both move as the sweep goes on, and the sums that use them are scaled to match.
        """
        own = Reduction(Reducer.MAX, score, condition, (self._frame.column,))
        # The maximum that was subtracted may range over more terms than this sum does.
        sources = topological(
            (access.value for access in reads(*offsets)),
            stop=lambda v: v in self.replacements or not self._waits[v],
        )
        written = [self._peaks[v] for v in sources if v in self._peaks]
        if len(written) == 1 and replace(written[0], where=condition) == own:
            own = written[0] if implies(condition, written[0].where) else own
        peak = self._reduced(own)
        if peak not in self._in_tile[0]:
            greatest = float(np.finfo(peak.dtype.numpy).max)
            finite = apply(Op.MIN, apply(Op.MAX, peak, -greatest), greatest)
            shift = replace(self._stage(self._rows, finite), sweep=peak.value.sweep, name="shift")
            self._waits[shift] = 1
            self._in_tile[0][peak] = algebra.read(shift, self._rows)
        return peak, self._in_tile[0][peak]

    def _has_terms(self, condition: Expr, signs: list[Expr], extras: Sequence[Expr]) -> Expr:
        """True at least for each row that has a term, and false for the others unless `signs` are finite."""
        column = self._frame.column
        projected, stuck = eliminate(condition, [column])
        if stuck is TRUE:
            return projected
        if any(map(self._is_product, reads(stuck))) or not condition.free.isdisjoint(extras):
            raise NotStreamed("the terms of a sum are chosen by their own values")
        # With a finite maximum and scale, a row of no terms is zero anyway, and need not be searched.
        are_finite = algebra.all_of(apply(Op.LT, apply(Op.ABS, sign), math.inf) for sign in signs)
        doubtful = algebra.negation(are_finite) if signs else TRUE
        found = self._stage(
            self._rows, TRUE, Reducer.MAX, [column], algebra.both(doubtful, condition)
        )
        return algebra.either(algebra.negation(doubtful), algebra.read(found, self._rows))

    def _axes(self, reduction: Reduction) -> list[Expr]:
        return [v for v in self._frame.variables if v not in reduction.summed] + [*reduction.extras]

    def _reduced(self, reduction: Reduction, sweep: int | None = None) -> Expr:
        """A read of the stage that runs the reduction, by default in the first sweep that can."""
        body, where = reduction.body, reduction.where
        is_masked = body.op is Op.SELECT and algebra.is_const(body.args[2], -math.inf)
        if is_masked and reduction.reducer is Reducer.MAX:
            body, where = body.args[1], pruned(algebra.both(where, body.args[0]))
            reduction = replace(reduction, body=body, where=where)
        if reduction not in self._reductions:
            if sweep is None:
                sweep = max((self._waits[e.value] for e in reads(body, where)), default=0)
            axes = self._axes(reduction)
            body, where = self._from_tiles((body, where), sweep)
            stage = self._stage(axes, body, reduction.reducer, reduction.summed, where)
            stage = self._in_sweep(stage, (*axes, *reduction.summed), sweep)
            self._waits[stage] = sweep + 1
            self.reductions.append(stage)
            self._reductions[reduction] = algebra.read(stage, axes)
        return self._reductions[reduction]

    def _from_tiles(self, expressions: Sequence[Expr], sweep: int) -> list[Expr]:
        """The expressions, with products and costly parts read from stages of the sweep's own."""
        frame, known = self._frame, self._in_tile[sweep]

        def tile(key: Expr, inner: Reduction) -> Expr:
            if key not in known:
                axes = frame.variables
                stage = self._stage(axes, inner.body, inner.reducer, inner.summed, inner.where)
                known[key] = algebra.read(self._in_sweep(stage, axes, sweep), axes)
            return known[key]

        def kept(e: Expr) -> Expr:
            if e.op is Op.READ or not (frame.is_matrix(e) and e.dtype.is_floating_point):
                return e
            if e.op is Op.CAST and e.args[0].dtype.itemsize < e.dtype.itemsize:
                return algebra.cast(kept(e.args[0]), e.dtype)  # tensor cores take the half type
            return tile(e, Reduction(Reducer.NONE, e, TRUE, ()))

        def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            if node.op is Op.READ and self._is_product(node):
                self.copied.add(node.value)
                return tile(node, self._at(node))
            if not node.free <= set(frame.variables):
                return algebra.rebuild(node, tuple(map(kept, args)))
            node = algebra.rebuild(node, args)
            return kept(node) if algebra.cost(node) >= _LEAST_KEPT_COST else node

        return algebra.rewrite_all(expressions, rule)

    def _in_sweep(self, stage: Stage, variables: Sequence[Expr], sweep: int) -> Stage:
        self.work += stage.work * bool(stage.contraction)
        slots = tuple(map(list(variables).index, self._frame.variables))
        label = Sweep((id(self._region.product), sweep), slots)
        return replace(stage, sweep=label, may_recompute=False)

    def _kept(
        self,
        axes: Sequence[Expr],
        body: Expr,
        reducer: Reducer = Reducer.NONE,
        summed: Sequence[Expr] = (),
    ) -> Expr:
        return algebra.read(self._stage(axes, body, reducer, summed), axes) if body.free else body

    def _stage(
        self,
        axes: Sequence[Expr],
        body: Expr,
        reducer: Reducer = Reducer.NONE,
        summed: Sequence[Expr] = (),
        where: Expr = TRUE,
    ) -> Stage:
        """A stage that stands where the current reader does."""
        reader, names = self._reader, {self._frame.row: "i", self._frame.column: "j"}
        stage = stage_over(axes, body, reducer, summed, where, names, origin=reader.origin)
        stage = replace(
            stage, order=reader.order, scope=reader.scope, may_recompute=reader.may_recompute
        )
        self._waits[stage] = max((self._waits[v] for v in stage.operands), default=0)
        return stage
