"""Derives what a chunk of a linear recurrence does, as contractions over its steps.

If a step makes `a[t] * carry + b[t]` of a carry, then the carry that enters step `t` is

    (a[0] ... a[t - 1]) * start  +  the sum over s < t of (a[s + 1] ... a[t - 1]) * b[s].

Where `b` is an outer product, and the carry is only read by sums, those sums go inside, and no step's
carry is ever made. Decays are only multiplied, never divided and never taken as logarithms, so they may
be zero, negative, or small enough for their products to vanish.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import FALSE, TRUE, Expr, Role, in_order, reads
from ...dsl.ir.kernel import Step
from ...dsl.ir.lengths import capacity
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import (
    Computed,
    Input,
    Scan,
    Stage,
    Value,
    filled,
    mapped,
    new_scope,
    stage_over,
    topological,
)
from ..choices import Pick
from .building import RunChunk, make_scan, over_steps, placeholder, some_steps, view
from .intervals import largest_magnitude
from .products import Product, added, expanded, spread_stages, summed

CHUNK_SIZES = (16, 32)
_LEAST_CARRIED = 256  # elements. Nothing is gained on fewer, and no remark is made.
_MOST_VALUES = 200  # of a step
_CONTRACTION_COST = 0.3  # of one term, where one of any other loop costs 1
_MOST_GROWTH = 2.0**32  # of a product of decays in one chunk
_MOST_COST = 0.9  # of the plain form's
# Of the cheapest form's, for a size that the tuner tries with its half and double.
_MOST_TRIED_COST = 1.5


class NotLinearError(Exception):
    """The scan stays as it was written. The text says why, if a user might wonder."""


def chunk_size(scan: Scan, pick: Pick) -> int:
    """Choose how many steps a chunk should have, by deriving each size and counting its work."""
    carries = scan.params[: scan.carries]
    longest = capacity(scan.length) // 2
    sizes = [size for size in CHUNK_SIZES if size <= longest]
    if not sizes or sum(carry.size for carry in carries) < _LEAST_CARRIED:
        raise NotLinearError("")

    def cost(size: int) -> float:
        inputs: list[Value] = list(scan.params)
        for k in range(scan.carries, scan.carries + scan.sequences):
            inputs[k] = Input(shape=(size, *inputs[k].shape), dtype=inputs[k].dtype)
        return _cost(_Chunk(scan, inputs, size).parts(), scan.carries) / size

    costs = {size: cost(size) for size in sizes}
    best = min(costs, key=costs.__getitem__)
    plain = _cost(scan.results, scan.carries)
    pays = costs[best] <= _MOST_COST * plain
    close = (size for size in sizes if costs[size] <= _MOST_TRIED_COST * min(costs[best], plain))
    others = [n for size in close for n in (size // 2, size, 2 * size) if n <= longest]
    size = pick("chunk", [scan], best if pays else 1, [1, *others])
    if size == 1:
        reason = "tuning found it slower" if pays else "it would do no less work"
        raise NotLinearError(f"a linear recurrence, but in chunks {reason}")
    return size


def _cost(results: Sequence[Value], carries: int) -> float:
    """Count the terms of reductions, and the carries' elements. The other stages are fused into those."""
    total = float(sum(result.size for result in results[:carries]))
    for value in topological(results):
        if isinstance(value, Scan):
            total += value.work
        elif isinstance(value, Computed) and value.reducer:
            total += value.work * (_CONTRACTION_COST if Step((value,)).contraction else 1)
    return total


def linear_chunks(scan: Scan, size: int) -> RunChunk:
    """Make the function that gives a scan's parts for one chunk, with no loop over its carries.

    A product of decays far above 1 could overflow where the carry, being zero, does not. So a call that has
    such a decay takes its results from the plain steps, which any other call skips.
    """
    may_overflow = _Chunk(scan, scan.inputs, scan.length).has_decay_above(
        _MOST_GROWTH ** (1 / size)
    )

    def run(inputs: Sequence[Value]) -> list[Value]:
        if may_overflow is None:
            return _Chunk(scan, inputs, size).parts()
        derived = _Chunk(scan, inputs, size).parts(may_overflow.element)
        plain = some_steps(scan, inputs, size, only_if=may_overflow)
        pairs = zip(plain, derived, strict=True)
        return [
            mapped(b, algebra.select(may_overflow.element, a.element, b.element)) for a, b in pairs
        ]

    return run


@dataclass(frozen=True)
class _Decays:
    """Products of a carry's decays, which vary along `axes` of it."""

    axes: list[Expr]
    since_start: Value  # [t]: of the steps before t
    between: Value  # [t, s]: of the steps after s and before t
    of_chunk: Value  # the same two, for the end of the chunk
    until_end: Value


class _Chunk:
    def __init__(self, scan: Scan, inputs: Sequence[Value], length: int) -> None:
        self._scan, self._length, self._origin = scan, length, scan.origin
        self._t, self._s = (affine.variable(k, length, Role.UNKNOWN) for k in range(2))
        pairs: list[tuple[Value, Value]] = list(zip(scan.params, inputs, strict=True))
        self._starts, self._shared = (
            dict(pairs[: scan.carries]),
            dict(pairs[scan.carries + scan.sequences :]),
        )
        self._stacks = {
            p: self._in_running_order(x) for p, x in pairs[scan.carries :][: scan.sequences]
        }
        self._follow_carries()
        results = zip(self._starts, scan.results, strict=False)
        updates = {carry: self._update(carry, result) for carry, result in results}
        self._decay = {carry: decay for carry, (decay, _) in updates.items()}
        self._added = {carry: terms for carry, (_, terms) in updates.items()}
        self._decays: dict[Value, _Decays | None] = {}
        self._stack(value for value in self._values if value not in self._dependent)

    def has_decay_above(self, limit: float) -> Value | None:
        """A bool that says so of any step, unless their formulas rule it out."""
        flags = []
        for decay in self._decay.values():
            (each,) = self._at(self._t, [decay])
            is_above = algebra.apply(Op.LT, limit, algebra.apply(Op.ABS, each))
            if not largest_magnitude(each) <= limit:
                flags.append(
                    stage_over(
                        (), is_above, Reducer.MAX, in_order(is_above.free), origin=self._origin
                    )
                )
        either = reduce(algebra.either, (flag.element for flag in flags), FALSE)
        return stage_over((), either, origin=self._origin) if flags else None

    def parts(self, is_unused: Expr = FALSE) -> list[Value]:
        """Where they are unused the decays count as zero, so that no infinity reaches a gradient."""
        self._decays = {
            c: self._decay_products(decay, is_unused) for c, decay in self._decay.items()
        }
        self._stack(value for value in self._values if value in self._dependent)
        outputs = (
            self._stacks.get(r) or self._repeated(r)
            for r in self._scan.results[self._scan.carries :]
        )
        return [*map(self._last, self._starts), *map(self._in_running_order, outputs)]

    def _repeated(self, shared: Value) -> Value:
        return view(self._shared[shared], (self._length, *shared.shape), lambda _, *axes: axes)

    def _in_running_order(self, sequence: Value) -> Value:
        if not self._scan.reverse:
            return sequence
        last = self._length - 1
        return view(
            sequence, sequence.shape, lambda t, *i: (affine.combine((-1, t), constant=last), *i)
        )

    # Finding the form

    def _follow_carries(self) -> None:
        """Note which values depend on a carry, and which plain stages are worth multiplying out."""
        self._values = values = topological(self._scan.results)
        if len(values) > _MOST_VALUES or not all(isinstance(v, Stage | Input) for v in values):
            raise NotLinearError(
                "not chunked: its step is long, or has a scan, scatter or custom gradient"
            )
        self._dependent, self._open = set(self._starts), spread_stages(values)
        for value in values:
            if not self._dependent.isdisjoint(value.operands):
                self._dependent.add(value)
            if (
                isinstance(value, Stage)
                and not value.reducer
                and any(map(self._holds_state, value.operands))
            ):
                self._open.add(value)
        self._states = set(filter(self._holds_state, values))

    def _holds_state(self, value: Value) -> bool:
        return value in self._starts or (value in self._open and value in self._dependent)

    def _update(self, carry: Value, result: Value) -> tuple[Expr, list[Product]]:
        """Take a carry's new value apart, into its decay and the products that are added."""
        if not carry.dtype.is_floating_point or carry.dtype.working is not carry.dtype:
            raise NotLinearError(f"not chunked: it rounds a carry to {carry.dtype} at each step")
        decays: list[Product] = []
        terms: list[Product] = []
        for term in expanded(result.element, self._open, self._states):
            others = [factor for factor in term if factor is not carry.element]
            is_free = self._dependent.isdisjoint(access.value for access in reads(*others))
            if not is_free or len(term) - len(others) > 1:
                raise NotLinearError("not chunked: its carry is not `decay * carry + input`")
            (terms if others == term else decays).append(others or [algebra.const(1, carry.dtype)])
        if not decays:  # Multiplying by zero would not drop an infinity.
            raise NotLinearError("not chunked: a step replaces one of its carries outright")
        return added(decays), terms

    # Writing it for a chunk

    def _at(self, step: Expr, factors: Sequence[Expr]) -> Product:
        """What these expressions of the body are in that step."""

        def redirect(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            return self._element(node.value, step, args) if node.op is Op.READ else None

        return algebra.rewrite_all(factors, redirect)

    def _element(self, value: Value, step: Expr, subscripts: Sequence[Expr]) -> Expr:
        if value in self._shared:
            return algebra.read(self._shared[value], subscripts)
        return algebra.read(self._stacks[value], (step, *subscripts))

    def _stack(self, values: Iterable[Value]) -> None:
        """Write values of the body, operands first, for all the chunk's steps. Most will go unused."""
        for value in values:
            if value in self._starts:
                self._stacks[value] = self._sum_over_state(value, [[value.element]], ())
            elif isinstance(value, Stage):
                is_sum = value.reducer is Reducer.SUM and value.where is TRUE
                if is_sum and not self._states.isdisjoint(value.operands):
                    terms = expanded(value.body, self._open, self._states)
                    self._stacks[value] = self._sum_over_state(value, terms, value.reduce_axes)
                else:
                    self._stacks[value] = over_steps(value, self._length, self._element)

    def _sum_over_state(
        self, value: Value, terms: Sequence[Product], over: Sequence[Expr]
    ) -> Value:
        """Sum products in which a carry may be a factor, with the closed form in its place."""
        t, s, origin = self._t, self._s, value.origin
        axes, results = (t, *value.axes), []
        for term in terms:
            state = next((f for f in term if f.op is Op.READ and f.value in self._starts), None)
            if state is None:
                results.append(summed(self._at(t, term), over, axes, origin))
                continue
            others, carry = list(term), state.value
            others.remove(state)
            now, decays = self._at(t, others), self._decays[carry]
            subscripts = self._at(t, state.args)
            position = dict(zip(carry.axes, subscripts, strict=True))
            at = [position[axis] for axis in decays.axes] if decays else []
            start = [algebra.read(self._starts[carry], subscripts)]
            start += [algebra.read(decays.since_start, (t, *at))] if decays else []
            results.append(summed(now + start, over, axes, origin))
            for product in self._added[carry]:
                earlier = algebra.substitute_all(self._at(s, product), position)
                earlier += [algebra.read(decays.between, (t, s, *at))] if decays else []
                weights = summed(now + earlier, over, (*axes, s), origin)
                results.append(summed(weights, [s], axes, origin, affine.less(s, t)))
        return stage_over(axes, added(results), names={t: "t"}, origin=origin, name=value.name)

    def _last(self, carry: Value) -> Value:
        """The carry that leaves the chunk."""
        decays, s = self._decays[carry], self._s
        terms = [[self._starts[carry].element]]
        terms[0] += [algebra.read(decays.of_chunk, decays.axes)] if decays else []
        for product in self._added[carry]:
            factors = self._at(s, product)
            factors += [algebra.read(decays.until_end, (s, *decays.axes))] if decays else []
            terms.append(summed(factors, [s], carry.axes, self._origin))
        return stage_over(carry.axes, added(terms), origin=self._origin)

    def _decay_products(self, decay: Expr, is_unused: Expr) -> _Decays | None:
        """A small scan multiplies them up, with one product for each step at which to start."""
        if algebra.is_const(decay, 1):
            return None
        t, s, axes, origin = self._t, self._s, in_order(decay.free), self._origin
        tamed = algebra.masked(algebra.negation(is_unused), self._at(t, [decay])[0])
        each = stage_over((t, *axes), tamed, origin=origin, name="decay")
        numbers = stage_over([t], t, origin=origin)
        ones = [filled(each.shape[k:], 1, decay.dtype, origin=origin) for k in (1, 0)]
        with new_scope():
            factor, number = (placeholder(value, sliced=True) for value in (each, numbers))
            so_far, since = map(placeholder, ones)
            step = algebra.read(factor, axes)
            longer = algebra.apply(Op.MUL, algebra.read(since, (s, *axes)), step)
            has_begun = algebra.apply(Op.LT, s, number.element)
            results = [
                stage_over(
                    axes, algebra.apply(Op.MUL, algebra.read(so_far, axes), step), origin=origin
                ),
                stage_over(
                    (s, *axes), algebra.select(has_begun, longer, ones[0].body), origin=origin
                ),
            ]
        of_chunk, until_end, since_start, between = make_scan(
            {so_far: ones[0], since: ones[1]},
            {factor: each, number: numbers},
            [*results, so_far, since],
            self._length,
            False,
            origin,
        )
        return _Decays(axes, since_start, between, of_chunk, until_end)
