"""Spreads a nest that has no reuse to exploit over the threads of one block, or of many.

An output belongs to a group of threads, which share its terms. Neighbouring threads always read
neighbouring elements: they are members of one group if the terms lie side by side, and of
different groups if the outputs do.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import TRUE, ZERO, Expr, make
from ...dsl.ir.operations import Op
from ...dsl.ir.values import identity_of
from ..loops import Assign, Block, Pointer, flattened, lane, loop, unrolled, when
from ..nest import Nest, accumulator_type, coalesced, combined
from ..ranges import nested, relaxed, span_of, split_blockwise
from .builder import BARRIER, MOST_BLOCKS, WARP, GpuBuilder
from .vectors import accesses_of, contiguity, vector_width

_LEAST_TERMS_PER_THREAD, _MOST_TERMS_PER_THREAD = 4, 16
_LEAST_NEIGHBOURS = 8  # threads on neighbouring outputs; fewer would waste most of what they fetch


def power_of_two_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def exchanged(e: Expr, bit: int) -> Expr:
    """Its value in the lane whose number differs in that bit. The whole warp must ask."""
    return make(Op.CALL, (e, affine.integer(bit)), e.dtype, "eg_exchange")


class Spread:
    """`blocks` says how many blocks the nest should keep busy, if it has the work for them.

    The last axis can overhang its tensor; then vectors must divide `granule` to stay inside.
    """

    def __init__(self, builder: GpuBuilder, nest: Nest, blocks: int = 1, granule: int = 8) -> None:
        self._builder, self._granule = builder, granule
        nest = coalesced(builder, nest)
        terms = accesses_of(nest.body, nest.where)
        by_contiguity = {
            var: contiguity(builder, terms, var) for var in nest.axes + nest.reduce_axes
        }
        inward = tuple(sorted(nest.reduce_axes, key=by_contiguity.__getitem__))
        self._nest = nest = replace(nest, reduce_axes=inward)
        self._along_terms = bool(inward) and (
            not nest.axes or by_contiguity[inward[-1]] > by_contiguity[nest.axes[-1]]
        )
        self._width = self._vector_width(blocks * builder.threads)
        # A vector's lanes are either terms of one output, or several outputs.
        self._terms_at_once, self._outputs_at_once = (
            (self._width, 1) if self._along_terms else (1, self._width)
        )
        self._items = math.prod(var.extent for var in nest.axes) // self._outputs_at_once
        self.group = self._group_size(blocks * builder.threads)
        self._groups = builder.threads // self.group
        self.blocks = min(ceil_div(self._items, self._groups), MOST_BLOCKS)

    def _vector_width(self, busy_threads: int) -> int:
        builder, nest = self._builder, self._nest
        if self._along_terms:
            accesses, var = accesses_of(nest.body, nest.where), nest.reduce_axes[-1]
        elif nest.axes and (not nest.reducer or nest.axes[-1] not in nest.where.free):
            values = (store.value for store in nest.stores)
            accesses, var = accesses_of(nest.body, *values), nest.axes[-1]
            accesses += [(store.buffer, store.address) for store in nest.stores]
        else:
            return 1
        widest = vector_width(builder, accesses, var, self._granule)
        # Each access holds a vector's worth of registers.
        moving = sum(var in address.free for _, address in accesses)
        default = min(widest, 8 if moving <= 4 else 4 if moving <= 12 else 1)
        if nest.reducer and not self._along_terms:  # few outputs must still give each thread one
            points = math.prod(var.extent for var in nest.axes) * ceil_div(
                nest.terms, _MOST_TERMS_PER_THREAD
            )
            default = min(default, power_of_two_above(points // busy_threads + 1) // 2 or 1)
        return builder.pick("vector", default, (w for w in (1, 2, 4, 8) if w <= widest))

    def _group_size(self, busy_threads: int) -> int:
        threads, vectors = self._builder.threads, self._nest.terms // self._terms_at_once
        if self._along_terms:
            group, most = min(power_of_two_above(vectors), WARP), threads
        else:
            group, most = 1, threads // min(power_of_two_above(self._items), _LEAST_NEIGHBOURS)
        while (
            group < most
            and self._items * group < busy_threads
            and vectors >= 2 * group * _LEAST_TERMS_PER_THREAD
        ):
            group *= 2
        others = (size for size in (1, 4, 8, 32, 128, 256) if size <= min(most, vectors))
        return self._builder.pick("group", group, others)

    def loops(self, block: Expr = ZERO) -> Block:
        """The share of `block`. Every thread of the block must run this."""
        builder, nest, thread = self._builder, self._nest, self._builder.thread
        if self._along_terms:
            slot, member = affine.floordiv(thread, self.group), affine.mod(thread, self.group)
        else:
            slot, member = affine.mod(thread, self._groups), affine.floordiv(thread, self._groups)
        at_once = self._groups * block.extent
        turn = builder.var(ceil_div(self._items, at_once))
        item = affine.combine((at_once, turn), (self._groups, block), (1, slot))
        outputs = lane(self._outputs_at_once)
        position = affine.combine((outputs.extent, item), (1, outputs))
        digits = affine.unflatten(position, [var.extent for var in nest.axes])
        nest = nest.substituted(dict(zip(nest.axes, digits, strict=True)))
        exists = affine.less(item, affine.integer(self._items))
        needed = relaxed(nest.domain, ())

        def if_needed(body: Block) -> Block:
            return when(exists, when(needed, body))

        if not nest.reducer:
            return loop(turn, if_needed(nest.finish()))
        in_a_row = ceil_div(nest.terms, self.group * self._terms_at_once)
        total = builder.local(accumulator_type(nest, in_a_row), self._width)
        body: Block = [
            Assign([total.store(lane(self._width), identity_of(nest.reducer, total.buffer.dtype))])
        ]
        body += if_needed(self._add_terms(nest, total, member))
        body += self._gather(total, member)
        return loop(
            turn, body + when(affine.is_zero(member), if_needed(nest.finish(total.load(outputs))))
        )

    def _add_terms(self, nest: Nest, total: Pointer, member: Expr) -> Block:
        builder, lanes = self._builder, lane(self._width)

        flags, _ = split_blockwise(nest.where, nest.reduce_axes)

        def add(at: Mapping[Expr, Expr]) -> Block:
            body, where, is_live = algebra.substitute_all((nest.body, nest.where, flags), at)
            value = combined(nest.reducer, total.load(lanes), body, where)
            return when(relaxed(is_live, ()), [Assign([total.store(lanes, value)])])

        at_once = self.group * self._terms_at_once
        if at_once == 1:
            return nested(nest.reduce_axes, nest.where, add({}))
        term, digits = flattened(builder, nest.reduce_axes)
        nest, turn = nest.substituted(digits), builder.var(ceil_div(term.extent, at_once))
        flags = algebra.substitute(flags, digits)
        first = affine.combine((at_once, turn), (self._terms_at_once, member))
        span = span_of(term, nest.where)
        body = when(
            affine.less(first, affine.integer(term.extent)),
            add({term: affine.plus(first, lane(self._terms_at_once))}),
        )
        return loop(
            turn, body, affine.floordiv(span.start, at_once), affine.ceildiv(span.stop, at_once)
        )

    def _gather(self, total: Pointer, member: Expr) -> Block:
        """Reduce a group's totals into its first member's: by shuffles in a warp, and then across warps."""
        builder, output = self._builder, self._builder.var(self._outputs_at_once)
        own = total.load(output)

        def add(other: Expr) -> Block:
            return unrolled(
                output, [Assign([total.store(output, combined(self._nest.reducer, own, other))])]
            )

        body = [
            s for k in range(1, self._terms_at_once) for s in add(total.load(affine.integer(k)))
        ]
        distance = 1 if self._along_terms else self._groups
        reach = distance * self.group
        while distance < min(reach, WARP):
            body += add(exchanged(own, distance))
            distance *= 2
        if distance < reach:
            with builder.shared_scope():
                totals = builder.shared(own.dtype, builder.threads * output.extent)
            other = builder.var(reach // distance - 1)
            slot = affine.combine((builder.threads, output), (1, builder.thread))
            theirs = totals.load(affine.combine((1, slot), (distance, other), constant=distance))
            body += [*unrolled(output, [Assign([totals.store(slot, own)])]), BARRIER]
            body += [*when(affine.is_zero(member), unrolled(other, add(theirs))), BARRIER]
        return body


def split_terms(builder: GpuBuilder, nest: Nest, parts: int, granule: int) -> tuple[Nest, Nest]:
    """Two nests for one: the first reduces each part of the terms apart, and the second joins those."""
    term, digits = flattened(builder, nest.reduce_axes)
    length = ceil_div(term.extent, parts * granule) * granule
    part, offset = builder.var(ceil_div(term.extent, length)), builder.var(length)
    position = affine.combine((length, part), (1, offset))
    exists = affine.less(position, affine.integer(term.extent))
    own = nest.substituted(digits).substituted({term: position})
    body, where = guarded([own.body, own.where], exists)

    axes = (part, *nest.axes)
    dtype = accumulator_type(nest, 1)
    partial = Pointer(builder.workspace(dtype, math.prod(var.extent for var in axes)))
    address, result = (
        affine.flat_index(axes, [var.extent for var in axes]),
        make(Op.RESULT, (), dtype),
    )
    first = replace(
        own,
        axes=tuple(var for var in axes if var is not ZERO),
        stores=(partial.store(address, result),),
        reduce_axes=(offset,),
        body=body,
        where=algebra.both(where, exists),
        result=result,
    )
    parts_axes = () if part is ZERO else (part,)
    return first, replace(nest, reduce_axes=parts_axes, body=partial.load(address), where=TRUE)


def guarded(roots: list[Expr], condition: Expr) -> list[Expr]:
    """The expressions, made to load nothing where the condition fails."""

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.LOAD or args[0].free.isdisjoint(condition.free):
            return None
        return make(Op.LOAD, (args[0], algebra.both(args[1], condition)), node.dtype, node.value)

    return algebra.rewrite_all(roots, rule)
