"""Python ints whose values each call supplies: the sizes of axes that have been seen to change."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..dsl.capture import as_extent
from ..dsl.ir import affine, lengths
from ..dsl.ir.dtypes import FLOAT64, INT64, Strength
from ..dsl.ir.lengths import SizeNeeded, are_equal, evaluated, is_ragged
from ..dsl.ir.values import Shape
from ..dsl.scalar import Scalar, as_scalar
from .floats import RuntimeFloat
from .trace import Trace, current_trace

# The int with which a comparison comes out as it does with a float.
_ROUNDINGS = {
    operator.lt: math.ceil,
    operator.ge: math.ceil,
    operator.le: math.floor,
    operator.gt: math.floor,
}


class Size:
    """Stands for an int in a trace. Arithmetic stays symbolic, and a comparison selects the trace.

    Any other use pins it: the function is traced again, with a plain int in its place.
    """

    __slots__ = ("_length", "_trace")
    __array_priority__ = 1000

    def __init__(self, trace: Trace, length: int) -> None:
        self._trace, self._length = trace, length

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(n, int)` holds. A true subclass would let `range` read it unseen."""
        return int

    def evaluate(self, numbers: Sequence[float]) -> int:
        first = self._trace.first_size
        sizes = {symbol.number: numbers[first + symbol.number] for symbol in self._symbols}
        return int(evaluated(self._length, sizes))

    @property
    def _symbols(self) -> set[lengths.Symbol]:
        return lengths.symbols_in(self._length)

    def as_extent(self) -> int:
        """Once its trace is over, it is the number that it was then."""
        trace = self._trace
        return self._length if trace.is_open else self.evaluate(trace.numbers)

    def as_element(self) -> Scalar:
        if not lengths.fits_an_index(extent := self.as_extent()):  # Python's ints have no limit
            return as_scalar(int(self))
        return Scalar(affine.integer(extent), INT64, Strength.NUMBER)

    def __index__(self) -> int:
        if self._trace.is_open:
            raise SizeNeeded(self._length)
        return self.as_extent()

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(self.as_extent())

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __array__(self, *_: object, **__: object) -> Any:
        return np.asarray(int(self))

    def __reduce_ex__(self, _: object) -> Any:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __pos__(self, *_: object) -> Size:
        return self

    __copy__ = __deepcopy__ = __trunc__ = __floor__ = __ceil__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __neg__(self) -> Any:
        return as_size(-self.as_extent())

    def __abs__(self) -> Any:
        return as_size(abs(self.as_extent()))

    def __invert__(self) -> Any:
        return as_size(-1 - self.as_extent())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def _as_float(self) -> Any:
        if not self._trace.is_open:
            return int(self)
        scalar = Scalar(self.as_element().to(FLOAT64).expr, FLOAT64, Strength.NUMBER)
        return RuntimeFloat(self._trace, scalar, self.evaluate)

    @staticmethod
    def _operator(
        op: Callable[[Any, Any], Any],
        on_extents: Callable[[Any, Any], Any] | None,
        swapped: bool = False,
    ) -> Any:
        """With no `on_extents`, the result is a float."""

        def method(self: Size, given: Any) -> Any:
            other = given
            operands: tuple[Any, Any]
            if op in _ROUNDINGS and type(other) is float and not math.isnan(other):
                other = _ROUNDINGS[op](min(max(other, -(2.0**62)), 2.0**62))
            is_whole = type(other) in (int, bool, Size) or isinstance(other, np.integer)
            if is_whole and on_extents:
                operands = (
                    self.as_extent(),
                    other.as_extent() if type(other) is Size else int(other),
                )
                return as_size(on_extents(*operands[:: -1 if swapped else 1]))
            if isinstance(other, np.ndarray | complex):
                operands = int(self), other
            elif isinstance(other, Real):
                operands = self._as_float(), given._as_float() if is_open(given) else given
            else:
                return NotImplemented
            return op(*operands[:: -1 if swapped else 1])

        return method


def _power(base: int, exponent: int) -> Any:
    if is_ragged(exponent) or not 0 <= exponent <= 4:
        return operator.index(base) ** operator.index(exponent)
    return 1 if exponent == 0 else base * _power(base, exponent - 1)


def _pinning(op: Callable[[int, int], int]) -> Callable[[int, int], int]:
    return lambda a, b: op(operator.index(a), operator.index(b))


def _add_operators() -> None:
    bitwise = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
    plain = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
    arithmetic: dict[Any, Any] = {op: op for op in plain} | {op: _pinning(op) for op in bitwise}
    arithmetic |= {operator.pow: _power, operator.truediv: None}
    comparisons: dict[Any, Any] = {
        op: op for op in (operator.lt, operator.le, operator.gt, operator.ge)
    }
    comparisons |= {operator.eq: are_equal, operator.ne: lambda a, b: not are_equal(a, b)}
    for op, on_extents in (arithmetic | comparisons).items():
        name = op.__name__.rstrip("_")
        setattr(Size, f"__{name}__", Size._operator(op, on_extents))
        if op in arithmetic:
            setattr(Size, f"__r{name}__", Size._operator(op, on_extents, swapped=True))


_add_operators()


def is_open(size: object) -> bool:
    """Whether it is a `Size`, which `isinstance` cannot tell from an int."""
    return type(size) is Size


def as_size(extent: Any) -> Any:
    """What Python code gets for an extent."""
    if not is_ragged(extent):
        return extent
    if (trace := current_trace()) is None:  # inside `untraced`
        raise SizeNeeded(extent)
    return Size(trace, extent)


def capacity(size: int) -> int:
    """Return the most that a size can be in the program that is being traced, as a plain int.

    An operator can choose its method by this, where the size itself would tie it to one shape.

    >>> eg.capacity(eg.ones(5).shape[0])
    5
    """
    return lengths.capacity(as_extent(size)) if is_open(size) else size


def as_sizes(shape: Shape) -> Shape:
    return tuple(map(as_size, shape))
