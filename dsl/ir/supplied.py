"""A length as an index that a kernel works out, from the numbers that each call supplies."""

from __future__ import annotations

from . import affine, algebra
from .expr import Expr
from .lengths import evaluated
from .operations import Op
from .values import Sizes


def supplied(length: int, sizes: Sizes) -> Expr:
    """Its terms are those of every other length with the same monomials, so they can cancel."""

    def rule(node: Expr, _: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.SIZE:
            return None
        symbols = [
            _Index(_clamped(algebra.read(sizes, [affine.integer(k)]), symbol.lo, symbol.hi))
            for k, symbol in enumerate(sizes.symbols)
        ]
        return _clamped(evaluated(node.value, symbols).expr, node.lo, node.hi)

    return algebra.rewrite(affine.integer(length), rule)


def _clamped(e: Expr, lo: int, hi: int) -> Expr:
    """This only tells the algebra its range."""
    return affine.smaller(affine.larger(e, affine.integer(lo)), affine.integer(hi))


class _Index:
    """Gives an expression the arithmetic that a length is made of."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def _with(self, op: Op, other: _Index | int) -> _Index:
        return _Index(
            algebra.apply(op, self.expr, other.expr if isinstance(other, _Index) else other)
        )

    def __radd__(self, other: _Index | int) -> _Index:
        return self._with(Op.ADD, other)

    def __rmul__(self, other: _Index | int) -> _Index:
        return self._with(Op.MUL, other)

    def __floordiv__(self, other: _Index | int) -> _Index:
        return self._with(Op.FLOORDIV, other)

    def __rfloordiv__(self, other: int) -> _Index:
        return _Index(affine.integer(other)) // self

    __add__, __mul__ = __radd__, __rmul__
