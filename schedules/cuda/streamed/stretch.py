"""A streamed kernel's steps in turn, on one stretch of a warp's strip."""

from __future__ import annotations

from collections.abc import Mapping

from ....base.integers import ceil_div
from ....dsl.ir import affine, algebra
from ....dsl.ir.algebra import apply
from ....dsl.ir.dtypes import FLOAT32, INT32, DType
from ....dsl.ir.expr import FALSE, TRUE, ZERO, Expr, make
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Value, identity_of
from ...loops import Assign, Block, Pointer, let, unrolled
from ...nest import combined
from ...places import with_loads
from ..multipliers import FRAGMENT, fragment_at, load_fragments, multiply_fragments
from ..staging import Staged
from .roles import Part, Role
from .strip import Strip

Operands = Mapping[Part, Staged]


class Stretch:
    """The columns from `start` on. Unless `known` is None, they all exist, and it holds for each.

    The products find their operands in `lefts`, and in copy `turn` of `rights`.
    """

    def __init__(
        self,
        strip: Strip,
        start: Expr,
        known: Expr | None,
        lefts: Operands,
        rights: Operands,
        turn: Expr,
    ) -> None:
        self._strip, self._builder, self._frame = strip, strip.builder, strip.frame
        self._lefts, self._rights, self._turn = lefts, rights, turn
        self._eighth, self._odd = self._builder.var(strip.stretch // 8), self._builder.var(2)
        self._slot = affine.combine((4, self._eighth), (2, strip.lower), (1, self._odd))
        column = affine.combine((1, start), (8, self._eighth), (2, strip.member), (1, self._odd))
        last = affine.integer(self._frame.column.extent - 1)
        self._column = column if known else affine.smaller(column, last)
        self._exists = TRUE if known else affine.nonnegative(affine.minus(last, column))
        terms = algebra.conjuncts(known or TRUE)
        self._known = dict.fromkeys(terms, TRUE) | dict.fromkeys(
            map(algebra.negation, terms), FALSE
        )
        self._held: dict[Value, Expr] = {}  # the stages so far, at one of the thread's elements
        self._scales: dict[Value, Expr] = {}  # for each shift, by how much it has just moved

    def statements(self) -> Block:
        write = {
            Role.SCORES: self._scores,
            Role.ELEMENTS: self._elements,
            Role.ROW_TOTAL: self._row_total,
            Role.CARRIED: self._carried,
        }
        return [statement for part in self._frame.parts for statement in write[part.role](part)]

    def _value(self, e: Expr) -> Expr:
        e = algebra.rewrite(algebra.replace(e, self._known), self._roughly)
        return with_loads([e], self._strip.places, self._held)[0]

    def _roughly(self, node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        """Arithmetic limits this loop, and its products keep only 16 bits. So its last few need not be right.

        A weight, `exp(score - shift)`, also counts for nothing if it is tiny.
        """
        if node.dtype is not FLOAT32:
            return None
        if node.op is Op.DIV and args[1].op is Op.CONST and 2**-64 < abs(args[1].value) < 2**64:
            return apply(Op.MUL, args[0], 1 / args[1].value)
        if node.op is not Op.EXP or args[0].op is not Op.SUB:
            return None
        sides = {self._frame.row, self._frame.column}
        score, shift = args[0].args
        is_weight = sides <= score.free and len(sides & shift.free) == 1
        return make(Op.CALL, args, FLOAT32, "eg_rough_exp") if is_weight else None

    def _each(self, statements: Block) -> Block:
        own = unrolled(self._odd, let({self._frame.column: self._column}, statements))
        return self._strip.each_row(unrolled(self._eighth, own)) if statements else []

    def _new_tile(self, dtype: DType) -> Pointer:
        return self._builder.local(dtype, self._strip.stretch // 2)

    def _scores(self, part: Part) -> Block:
        scores, left = self._new_tile(FLOAT32), self._lefts[part]
        step = self._builder.var(ceil_div(part.feature.extent, FRAGMENT))
        held, depth = (
            [self._builder.local(INT32, 4) for _ in left.parts],
            affine.times(step, FRAGMENT),
        )
        body = load_fragments(self._builder, held, left, False, ZERO, self._strip.offset, depth)
        body += self._times_right(part, scores, held, depth)
        self._held[part.leader] = scores.load(self._slot)
        zeros = self._strip.filled(scores, algebra.const(0, FLOAT32))
        return zeros + unrolled(step, body) + self._elements(part)

    def _times_right(self, part: Part, totals: Pointer, lefts: list[Pointer], depth: Expr) -> Block:
        right, across = self._rights[part], self._builder.var(totals.buffer.size // 8)
        held = [self._builder.local(INT32, 4) for _ in right.parts]
        at = self._turn, affine.times(across, FRAGMENT), depth
        own = Pointer(totals.buffer, affine.times(across, 8))
        body = load_fragments(self._builder, held, right, True, *at)
        return unrolled(across, body + multiply_fragments(own, lefts, held, right.parts[0].dtype))

    def _elements(self, part: Part) -> Block:
        body: Block = []
        for stage in (stage for stage in part.step.stages if not stage.reducer):
            tile = self._new_tile(stage.dtype)
            body += [Assign([tile.store(self._slot, self._value(part.framed(stage.body)))])]
            self._held[stage] = tile.load(self._slot)
        return self._each(body)

    def _row_total(self, part: Part) -> Block:
        strip, leader, lower = self._strip, part.leader, self._strip.lower
        found, totals = self._builder.local(leader.dtype, 2), strip.totals[part]
        where = algebra.both(self._value(part.where), self._exists)
        term, so_far = self._value(part.framed(leader.body)), found.load(lower)
        more = combined(leader.reducer, so_far, term, where)
        if (
            leader.reducer is Reducer.MAX and leader.dtype is FLOAT32
        ):  # in one instruction, not three
            more = algebra.select(where, make(Op.CALL, (so_far, term), FLOAT32, "eg_max"), so_far)
        body = strip.filled(found, identity_of(leader.reducer, leader.dtype))
        body += self._each([Assign([found.store(lower, more)])])
        old = totals.load(lower)
        new = combined(leader.reducer, self._rescaled(part, old), found.load(lower))
        stores = [totals.store(lower, new)]
        if shift := next((s for s in part.step.stages if s in self._frame.kernel.passed), None):
            body += strip.joined(part, found)
            before, after = (strip.following(part, peak)[shift] for peak in (old, new))
            moved, scale = (self._builder.local(shift.dtype, 2) for _ in range(2))
            stores += [moved.store(lower, after)]
            stores += [scale.store(lower, apply(Op.EXP, apply(Op.SUB, before, after)))]
            self._held[shift], self._scales[shift] = moved.load(lower), scale.load(lower)
        return body + strip.each_row([Assign(stores)])

    def _rescaled(self, part: Part, total: Expr) -> Expr:
        scale = self._scales.get(self._frame.kernel.shifts.get(part.leader, part.leader))
        return apply(Op.MUL, total, algebra.cast(scale, total.dtype)) if scale else total

    def _carried(self, part: Part) -> Block:
        builder, strip, totals = self._builder, self._strip, self._strip.totals[part]
        eighth = builder.var(totals.buffer.size // 4)
        slot = affine.combine((4, eighth), (2, strip.lower), (1, self._odd))
        body: Block = []
        if (scaled := self._rescaled(part, totals.load(slot))) is not totals.load(slot):
            rescale = unrolled(self._odd, [Assign([totals.store(slot, scaled)])])
            body += unrolled(eighth, unrolled(strip.lower, rescale))
        where = algebra.both(self._value(part.where), self._exists)
        step, lefts = builder.var(strip.stretch // FRAGMENT), []
        for half in part.left:
            # The instruction that makes a pair rounds too.
            is_rounded = half.op is Op.CAST and half.args[0].dtype is FLOAT32
            factor = self._value(half.args[0] if is_rounded else algebra.cast(half, FLOAT32))
            tile, pairs = self._new_tile(FLOAT32), builder.local(INT32, strip.stretch // 4)
            body += self._each([Assign([tile.store(self._slot, algebra.masked(where, factor))])])
            pair = builder.var(pairs.buffer.size)
            both = tuple(tile.load(affine.combine((2, pair), constant=k)) for k in (0, 1))
            packed = make(Op.CALL, both, INT32, f"eg_pair_{half.dtype}")
            body += unrolled(pair, [Assign([pairs.store(pair, packed)])])
            lefts.append(fragment_at(pairs, step))
        depth = affine.times(step, FRAGMENT)
        return body + unrolled(step, self._times_right(part, totals, lefts, depth))
