"""Lowers legal expressions to TIR. A back end's subclass has only what its target does its own way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial, reduce
from typing import ClassVar

import numpy as np
from tvm import tirx

from ..dsl.ir import affine
from ..dsl.ir.dtypes import DType
from ..dsl.ir.expr import Expr, walk
from ..dsl.ir.operations import Op
from .tir import Tir, alike, converted, element_type, lanes_of

Operator = Callable[[Tir, Tir], Tir]

_OPERATORS = {
    Op.ADD: tirx.Add,
    Op.SUB: tirx.Sub,
    Op.MUL: tirx.Mul,
    Op.DIV: tirx.Div,
    Op.TRUNCDIV: tirx.Div,
    Op.TRUNCMOD: tirx.Mod,
    Op.MIN: tirx.Min,
    Op.MAX: tirx.Max,
    Op.LT: tirx.LT,
    Op.LE: tirx.LE,
    Op.EQ: tirx.EQ,
    Op.AND: tirx.And,
    Op.OR: tirx.Or,
    Op.BITAND: tirx.BitwiseAnd,
    Op.BITOR: tirx.BitwiseOr,
    Op.BITXOR: tirx.BitwiseXor,
    Op.SHL: tirx.LShift,
    Op.SHR: tirx.RShift,
}


def bits_of(number: float, dtype: DType) -> Tir:
    """The integer constant that has the same bits as a float."""
    name = f"int{8 * dtype.itemsize}"
    return tirx.IntImm(name, int(np.asarray(number, dtype.numpy).view(name)))


class Expressions:
    """Lowers the expressions of one statement, and each part that they share only once.

    `leaf` gives the TIR for a variable, a load or a read. `keep` stores a value, and gives what
    stands for it from then on.
    """

    # These lower their own operands, if they need them. Those of any other node come before it.
    lazy: ClassVar[Container[Op]] = ()

    def __init__(
        self,
        roots: Sequence[Expr],
        leaf: Callable[[Expr, Expressions], Tir],
        keep: Callable[[Tir], Tir],
    ) -> None:
        self._leaf, self._keep = leaf, keep
        self._done: dict[Expr, tuple[Tir, int]] = {}  # with the depth of each one's tree
        self._uses = Counter(arg for node in walk(*roots) for arg in node.args)
        self._uses.update(roots)

    def __call__(self, root: Expr) -> Tir:
        for node in walk(root, stop=lambda e: e in self._done or e.op in self.lazy):
            if node in self._done:
                continue
            value = converted(self.lower(node), self.type_of(node))
            depth = 1 + max((self._done[x][1] for x in node.args if x in self._done), default=0)
            if node.args and self.is_kept(self._uses[node], depth):
                value, depth = self._keep(value), 0
            self._done[node] = value, depth
        return self._done[root][0]

    # What a target decides

    def type_of(self, e: Expr) -> str:
        """The type in which it holds an element of `e`."""
        return str(e.dtype)

    @staticmethod
    def index_type(lo: int, hi: int) -> str:
        """The type for index arithmetic that stays in this range."""
        return "int64"

    def is_kept(self, uses: int, depth: int) -> bool:
        """Whether a value goes to `keep`, or is written out where it is used."""
        return False

    def may_overflow(self, node: Expr) -> bool:
        """Whether an operation on integers must go through `wrapping`."""
        return node.op in (Op.ADD, Op.SUB, Op.MUL, Op.SHL)

    def wrapping(self, operator: Operator, a: Tir, b: Tir) -> Tir:
        """Our integers wrap around, and only unsigned ones may do that in C."""
        name = element_type(a)
        unsigned = "uint64" if name == "int64" else "uint32"
        return converted(operator(converted(a, unsigned), converted(b, unsigned)), name)

    def operands(self, node: Expr) -> list[Tir]:
        """Its lowered arguments, made to fit each other."""
        return alike(*map(self, node.args))

    # What they have in common. A subclass takes the cases that it needs, and passes on the rest.

    def lower(self, node: Expr) -> Tir:
        """The TIR for one node, in any type that holds its value."""
        match node.op:
            case Op.CONST if node.dtype.is_floating_point:
                return tirx.FloatImm(self.type_of(node), node.value)
            case Op.CONST:
                return tirx.IntImm(self.type_of(node), int(node.value))
            case Op.VAR | Op.LOAD | Op.READ:
                return self._leaf(node, self)
            case Op.LINEAR:
                return self._linear(node)
            case Op.NONNEGATIVE | Op.ZERO:
                return compared_with_zero(node.op, self(node.args[0]))
            case Op.FLOORDIV | Op.MOD:
                return self._division(node)
            case Op.CAST:
                return self(node.args[0])
            case Op.SELECT:
                condition, *sides = map(self, node.args)
                sides = [converted(side, self.type_of(node)) for side in sides]
                return tirx.Select(*alike(condition, *sides))
        return self.operation(node, self.operands(node))

    def operation(self, node: Expr, args: list[Tir]) -> Tir:
        """The TIR for an operation on elements."""
        op, name = node.op, element_type(args[0])
        match op:
            case Op.NOT:
                return tirx.Not(args[0])
            case Op.NEG if node.dtype.is_floating_point:
                return tirx.Sub(*alike(tirx.FloatImm(name, -0.0), args[0]))
            case Op.NEG:
                return self.wrapping(tirx.Sub, *alike(tirx.IntImm(name, 0), args[0]))
            case Op.LSHR:
                return tirx.RShift(*(converted(x, f"uint{8 * node.dtype.itemsize}") for x in args))
            case _ if node.dtype.is_integer and self.may_overflow(node):
                return self.wrapping(_OPERATORS[op], *args)
        return reduce(_OPERATORS[op], args)

    def _linear(self, e: Expr) -> Tir:
        coefficients, offset = e.value
        pairs = list(zip(e.args, coefficients, strict=True))
        reach = abs(offset) + sum(abs(c) * max(-x.lo, x.hi, 1) for x, c in pairs)
        name = self.index_type(-reach, reach)
        number = partial(tirx.IntImm, name)

        def apply(operator: Operator, a: Tir, b: Tir) -> Tir:
            a, b = alike(a, b)
            return (
                operator(a, b) if reach < affine.SAFE_MAGNITUDE else self.wrapping(operator, a, b)
            )

        # Scalars first, so that they are summed before they are broadcast.
        terms = sorted(
            ((converted(self(x), name), c) for x, c in pairs), key=lambda t: lanes_of(t[0])
        )
        products = [term if c == 1 else apply(tirx.Mul, term, number(c)) for term, c in terms]
        return reduce(partial(apply, tirx.Add), [number(offset), *products] if offset else products)

    def _division(self, e: Expr) -> Tir:
        """An index over a positive constant: shifted to be positive, it divides as an unsigned."""
        x, divisor = e.args[0], e.args[1].value
        shift = max(-(x.lo // divisor), 0)
        signed = self.index_type(x.lo, max(x.hi, 0) + (shift + 1) * divisor)
        unsigned = "uint32" if max(x.hi + shift * divisor, divisor) < 1 << 32 else "uint64"
        dividend = converted(self(x), signed)
        if shift:
            dividend = tirx.Add(*alike(dividend, tirx.IntImm(signed, shift * divisor)))
        operands = alike(converted(dividend, unsigned), tirx.IntImm(unsigned, divisor))
        if e.op is Op.MOD:
            return tirx.Mod(*operands)
        quotient = converted(tirx.Div(*operands), signed)
        return tirx.Sub(*alike(quotient, tirx.IntImm(signed, shift))) if shift else quotient


def compared_with_zero(op: Op, value: Tir) -> Tir:
    zero = tirx.IntImm(element_type(value), 0)
    return (tirx.EQ if op is Op.ZERO else tirx.GE)(*alike(value, zero))
