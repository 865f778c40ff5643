"""`Scalar`: what an index, an element, or any arithmetic on them is inside a lambda.

Expressions are recorded exactly as written. They are simplified once their extents are known.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from ..base.errors import ArgumentError, DTypeError, TraceError
from .ir.algebra import cast, const
from .ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Strength, as_dtype, result_type
from .ir.expr import Expr, make
from .ir.operations import Op
from .ir.printing import format_expr

_FLOAT_ONLY = frozenset(
    {Op.DIV, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.RSQRT, Op.TANH, Op.SIGMOID, Op.ERF}
    | {Op.SIN, Op.COS, Op.ATAN2}
)
_ROUNDING = frozenset({Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC})
_BITWISE = frozenset({Op.BITAND, Op.BITOR, Op.BITXOR, Op.SHL, Op.SHR, Op.LSHR})
_ON_BOOLS = {
    Op.ADD: Op.OR,
    Op.MAX: Op.OR,
    Op.MUL: Op.AND,
    Op.MIN: Op.AND,
    Op.BITAND: Op.AND,
    Op.BITOR: Op.OR,
}
_METHODS = {str(op): op for op in (*_FLOAT_ONLY, *_ROUNDING, Op.ABS, Op.DETACH)}
_LARGEST_UNROLLED_POWER = 4


class Scalar:
    """One number in index notation. `dtype` is its type as the user sees it."""

    __slots__ = ("dtype", "expr", "strength")
    __array_priority__ = 1000  # so that `numpy_scalar * scalar` comes to us

    def __init__(self, expr: Expr, dtype: DType, strength: Strength) -> None:
        self.expr, self.dtype, self.strength = expr, dtype, strength

    def __repr__(self) -> str:
        return f"<element {format_expr(self.expr)}>"

    def to(self, dtype: object) -> Scalar:
        """This number, rounded to another type."""
        dtype = as_dtype(dtype)
        return Scalar(cast(cast(self.expr, dtype), dtype.working), dtype, Strength.TENSOR)

    def view(self, dtype: object) -> Scalar:
        """The number of another type, of the same size, that has this one's bits. It has no gradient."""
        dtype, bits = as_dtype(dtype), self.stored()
        if dtype.itemsize != bits.dtype.itemsize or BOOL in (dtype, bits.dtype):
            raise DTypeError(
                f"an element of type {bits.dtype} cannot be viewed as {dtype}; both must be "
                "numbers of one size, and .to(dtype) converts a value"
            )
        viewed = make(Op.BITCAST, (bits,), dtype)
        return Scalar(cast(viewed, dtype.working), dtype, Strength.TENSOR)

    def stored(self) -> Expr:
        """The expression that a tensor of this holds."""
        weak_float = self.strength is Strength.NUMBER and self.dtype.is_floating_point
        return cast(self.expr, FLOAT32 if weak_float else self.dtype)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a Python `if`, `and`, `or`, `not`, `min`, `max` or chained comparison needs a value "
            "that is only known when the kernel runs; use eg.where(condition, a, b), the operators "
            "&, | and ~, or eg.minimum and eg.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a function from math needs a value that is only known when the kernel runs; "
            "use eg.exp, eg.sqrt and the like, or .to(eg.float32) to convert"
        )

    def __index__(self) -> NoReturn:
        raise TraceError(
            "an index has no single value, so it cannot subscript a list or a NumPy array, nor "
            "bound a range; pass the data as an argument, or wrap it in eg.tensor"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            "NumPy needs a value that is only known when the kernel runs; use eg.exp, eg.sqrt and "
            "the like, and to subscript an array, pass it as an argument or wrap it in eg.tensor"
        )

    def __getattr__(self, name: str) -> Callable[[], Scalar]:
        """`x[i].exp()`, as on a tensor."""
        if name not in _METHODS:
            raise AttributeError(
                f"an element has no attribute {name!r}; try the function eg.{name}"
            )
        return lambda *others: call(_METHODS[name], self, *others)

    def __hash__(self) -> int:
        return id(self)

    def __pos__(self) -> Scalar:
        return self

    def __neg__(self) -> Scalar:
        return call(Op.NEG, self)

    def __abs__(self) -> Scalar:
        return call(Op.ABS, self)

    def __invert__(self) -> Scalar:
        if self.dtype is BOOL:
            return Scalar(make(Op.NOT, (self.expr,), BOOL), BOOL, self.strength)
        return self ^ Scalar(const(-1, self.dtype), self.dtype, self.strength)

    @staticmethod
    def _operator(op: Op, swapped: bool = False) -> Callable[[Scalar, Any], Scalar]:
        return lambda self, other: call(op, other, self) if swapped else call(op, self, other)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOORDIV), _operator(Op.FLOORDIV, True)
    __mod__, __rmod__ = _operator(Op.MOD), _operator(Op.MOD, True)
    __pow__, __rpow__ = _operator(Op.POW), _operator(Op.POW, True)
    __and__, __rand__ = _operator(Op.BITAND), _operator(Op.BITAND, True)
    __or__, __ror__ = _operator(Op.BITOR), _operator(Op.BITOR, True)
    __xor__, __rxor__ = _operator(Op.BITXOR), _operator(Op.BITXOR, True)
    __lshift__, __rlshift__ = _operator(Op.SHL), _operator(Op.SHL, True)
    __rshift__, __rrshift__ = _operator(Op.SHR), _operator(Op.SHR, True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, True)
    __eq__ = _operator(Op.EQ)  # type: ignore[assignment]

    def __ne__(self, other: object) -> Scalar:  # type: ignore[override]
        return ~call(Op.EQ, self, other)


def as_scalar(x: Any) -> Scalar:
    """A number, or anything else that stands for one element, as a `Scalar`."""
    if isinstance(x, Scalar):
        return x
    if hasattr(x, "as_element"):
        element: Scalar = x.as_element()
        return element
    if isinstance(x, bool | np.bool_):
        return Scalar(const(bool(x), BOOL), BOOL, Strength.NUMBER)
    if isinstance(x, Integral):
        if not INT64.limits[0] <= int(x) <= INT64.limits[1]:
            raise ArgumentError(f"the integer {x} does not fit in int64; write it as a float")
        return Scalar(const(int(x), INT64), INT64, Strength.NUMBER)
    if isinstance(x, Real):
        return Scalar(const(float(x), FLOAT64), FLOAT64, Strength.NUMBER)
    raise DTypeError(f"expected a number, an index or an element, but got {type(x).__name__}")


def _unified(operands: list[Scalar], floating: bool = False) -> tuple[list[Expr], DType, Strength]:
    dtype, strength = result_type((x.dtype, x.strength) for x in operands)
    if dtype.is_integer and any(x.strength is Strength.NUMBER and x.expr.free for x in operands):
        dtype = INT64  # an index must not wrap around in the type of a narrow offset
    if floating and not dtype.is_floating_point:
        dtype = FLOAT64 if strength is Strength.NUMBER else FLOAT32
    return [cast(x.expr, dtype.working) for x in operands], dtype, strength


def call(op: Op, *operands: Any) -> Scalar:
    """Apply an elementwise operation, with PyTorch's type promotion."""
    scalars = [as_scalar(x) for x in operands]
    match op:
        case Op.SELECT:
            return _select(*scalars)
        case Op.POW:
            return _power(*scalars)
        case Op.LT | Op.LE | Op.EQ:
            return _compare(op, scalars)
    args, dtype, strength = _unified(scalars, floating=op in _FLOAT_ONLY)
    if dtype.is_floating_point and op in _BITWISE:
        raise DTypeError(
            f"&, |, ^, ~ and shifts need bools or integers, not {dtype}; "
            "comparisons need brackets around them, as in (a < b) & (c < d)"
        )
    if op in _ROUNDING and not dtype.is_floating_point:
        return scalars[0]
    if dtype is BOOL:
        return Scalar(_on_bools(op, args), BOOL, strength)
    return Scalar(make(op, tuple(args), dtype.working), dtype, strength)


def _on_bools(op: Op, args: list[Expr]) -> Expr:
    if op in (Op.ABS, Op.DETACH):
        return args[0]
    if op is Op.BITXOR:
        return make(Op.NOT, (make(Op.EQ, tuple(args), BOOL),), BOOL)
    if op not in _ON_BOOLS:
        raise DTypeError(
            f"{op} is not defined for bools; convert with .to(eg.int64), or use ~ or ^"
        )
    return make(_ON_BOOLS[op], tuple(args), BOOL)


def _compare(op: Op, operands: list[Scalar]) -> Scalar:
    args, dtype, strength = _unified(operands)
    if dtype.is_floating_point:
        args = [cast(cast(arg, dtype), dtype.working) for arg in args]
    elif op is not Op.EQ or dtype is not BOOL:
        # An index or a Python integer must not wrap around to fit a narrow type.
        narrow = all(x.strength > Strength.NUMBER or _fits(x.expr, dtype) for x in operands)
        if dtype is BOOL or not narrow:
            args = [cast(x.expr, INT64) for x in operands]
    return Scalar(make(op, tuple(args), BOOL), BOOL, strength)


def _fits(e: Expr, dtype: DType) -> bool:
    return e.op is Op.CONST and bool(dtype.limits[0] <= e.value <= dtype.limits[1])


def as_condition(x: Any) -> Expr:
    condition = as_scalar(x)
    if condition.dtype is not BOOL:
        raise DTypeError(
            f"a condition must be a bool, not {condition.dtype}; compare it, as in x != 0"
        )
    return condition.expr


def _select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    args, dtype, strength = _unified([a, b])
    return Scalar(make(Op.SELECT, (as_condition(condition), *args), dtype.working), dtype, strength)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    args, dtype, strength = _unified([base, exponent])
    x = Scalar(args[0], dtype, strength)
    power = exponent.expr.value if exponent.expr.op is Op.CONST else None
    if not dtype.is_floating_point:
        if power is not None and power < 0:
            raise ArgumentError("an integer cannot be raised to a negative power; convert it first")
        return _integer_power(x, exponent)
    if power in (0.5, -0.5):
        return call(Op.SQRT if power > 0 else Op.RSQRT, x)
    if power in range(-_LARGEST_UNROLLED_POWER, _LARGEST_UNROLLED_POWER + 1) and power:
        product = _integer_power(x, as_scalar(abs(int(power))))
        return product if power > 0 else 1 / product
    return Scalar(make(Op.POW, tuple(args), dtype.working), dtype, strength)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """By squaring. An exponent from data is unrolled over all its bits."""
    if exponent.expr.op is Op.CONST:
        power = int(exponent.expr.value)
        if power <= 1:
            return base if power else base * 0 + 1
        half = _integer_power(base, as_scalar(power // 2))
        return half * half * base if power % 2 else half * half
    result, square = as_scalar(1), base
    for bit in range(exponent.dtype.limits[1].bit_length()):
        result, square = (
            call(Op.SELECT, (exponent >> bit) & 1 == 1, result * square, result),
            square * square,
        )
    return call(Op.SELECT, (exponent < 0) & (abs(base) != 1), 0, result)
