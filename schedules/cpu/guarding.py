"""Keeps a kernel within the arrays that end at their lengths.

Schedules let tiles and vectors run on past a length. Here each access that may do so gets a mask,
and the loop around it first runs without masks for as long as all its accesses fit.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.conditions import implies, is_affine
from ...dsl.ir.expr import TRUE, ZERO, Expr
from ...dsl.ir.operations import Op
from ..loops import (
    Assign,
    Block,
    Buffer,
    For,
    If,
    Let,
    Prefetch,
    Statement,
    Store,
    lane_of,
    load,
    loop,
)
from ..nest import loads
from ..ranges import span_of

_MOST_SLACK = 1 << 12  # elements by which a test may be too careful


def guarded(body: Sequence[Statement]) -> Block:
    """The same statements, but for what they would read or write past the end of an array."""
    return _Scope(frozenset(store.buffer for store in _stores(body))).guarded(body)


def _nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, For | If | Let):
            yield from _nested([*statement.body, *getattr(statement, "otherwise", ())])


def _stores(statements: Sequence[Statement]) -> list[Store]:
    return [store for s in _nested(statements) if isinstance(s, Assign) for store in s.stores]


@dataclass(frozen=True)
class _Scope:
    """Some statements of a kernel, throughout which `known` holds."""

    written: frozenset[Buffer]  # anywhere in the kernel
    known: Expr = TRUE
    may_test: bool = True  # or else it only adds masks

    def guarded(self, statements: Sequence[Statement]) -> Block:
        return [new for statement in statements for new in self._statement(statement)]

    def _given(self, *facts: Expr) -> _Scope:
        return replace(self, known=algebra.both(self.known, *facts))

    def _statement(self, statement: Statement) -> Block:
        match statement:
            case For():
                return self._loop(statement)
            case If(condition, body, otherwise, is_rare):
                sides = self._given(*self._facts(condition)).guarded(body), self.guarded(otherwise)
                return [If(self._masked(condition), *sides, is_rare)]
            case Let(values, body):
                own = {var: self._masked(value) for var, value in values.items()}
                return [Let(own, self.guarded(body))]
            case Assign(stores):
                # A mask that is the same in all lanes costs no more than a test.
                needs = filter(lane_of, self._needs(stores) if self.may_test else ())
                masked = self._assignment(stores)
                if not (tests := self._tests(list(needs))):
                    return [masked]
                plain = self._given(*tests)._assignment(stores)
                return [If(self._masked(algebra.all_of(tests.values())), [plain], [masked])]
        assert isinstance(statement, Prefetch)
        return [replace(statement, address=self._masked(statement.address))]

    def _loop(self, own: For) -> Block:
        var, inner = own.var, list(_nested(own.body))
        start, stop = self._masked(own.start), self._masked(own.stop)
        inside, tests = self._given(*self._facts_below(var, own.stop)), {}
        if self.may_test and not own.parallel and not any(isinstance(s, For) for s in inner):
            hidden = {variable for s in inner if isinstance(s, Let) for variable in s.values}
            tests = self._tests(inside._needs(_stores(own.body)), hidden, var)
        if not tests:
            return [replace(own, start=start, stop=stop, body=inside.guarded(own.body))]
        fitting = span_of(var, self._masked(algebra.all_of(tests.values())))
        middle = affine.larger(affine.smaller(fitting.stop, stop), start)
        middle = algebra.select(affine.less(start, fitting.start), start, middle)
        plain, masked = inside._given(*tests), replace(inside, may_test=False)
        head = loop(var, plain.guarded(own.body), start, middle)
        return head + loop(var, masked.guarded(own.body), middle, stop)

    def _is_fixed(self, e: Expr) -> bool:
        return self.written.isdisjoint(access.value for access in loads(e))

    def _facts(self, condition: Expr) -> list[Expr]:
        return [t for t in algebra.conjuncts(condition) if is_affine(t) and self._is_fixed(t)]

    def _facts_below(self, var: Expr, stop: Expr) -> list[Expr]:
        """What holds inside a loop that ends there."""
        if stop.op is Op.SELECT and stop.args[2] is ZERO:
            return self._facts(stop.args[0]) + self._facts_below(var, stop.args[1])
        if stop.op is Op.MIN:
            return [fact for bound in stop.args for fact in self._facts_below(var, bound)]
        return self._facts(affine.less(var, stop))

    def _need(self, buffer: Buffer, address: Expr, valid: Expr = TRUE) -> Expr:
        """The condition for an access to be made, as far as that is in doubt."""
        if buffer.end and valid is TRUE:
            valid = affine.less(affine.without_mod(address), buffer.end)
        return algebra.all_of(t for t in algebra.conjuncts(valid) if not implies(self.known, t))

    def _load_need(self, access: Expr) -> Expr:
        address, valid = access.args
        return self._given(*self._facts(valid))._need(access.value, address)

    def _needs(self, stores: Sequence[Store]) -> Sequence[Expr]:
        accesses = loads(*(e for store in stores for e in store.expressions))
        needs = [self._need(store.buffer, store.address, store.valid) for store in stores]
        needs += [self._load_need(access) for access in accesses if access.value.end]
        return algebra.conjuncts(algebra.all_of(needs))

    def _tests(
        self, needs: Sequence[Expr], hidden: Collection[Expr] = (), var: Expr = ZERO
    ) -> dict[Expr, Expr]:
        """For each need that has one, a bound on `var` under which it holds in all lanes."""
        tests = {}
        for need in (need for need in needs if need.op is Op.NONNEGATIVE):
            terms, constant = affine.split(need.args[0])
            moving = {
                term: terms.pop(term)
                for term in list(terms)
                if term is not var
                if lane_of(term) or term.free & {var, *hidden} or not self._is_fixed(term)
            }
            if sum(term.hi - term.lo for term in moving) <= _MOST_SLACK:
                constant += sum(min(c * term.lo, c * term.hi) for term, c in moving.items())
                tests[need] = affine.nonnegative(affine.linear(terms, constant))
        return tests

    def _with_masks(self, node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.LOAD or not node.value.end:
            return None
        need = self._masked(self._load_need(node))  # its address may have loads too
        return load(node.value, args[0], algebra.both(args[1], need))

    def _masked(self, e: Expr) -> Expr:
        return algebra.rewrite(e, self._with_masks)

    def _assignment(self, stores: Sequence[Store]) -> Assign:
        stores = [replace(s, valid=self._need(s.buffer, s.address, s.valid)) for s in stores]
        roots = [e for store in stores for e in store.expressions]
        masked = iter(algebra.rewrite_all(roots, self._with_masks))
        return Assign([store.made_of(masked) for store in stores])
