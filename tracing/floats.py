"""Python floats whose values are supplied at each call, such as a learning rate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..base.origin import here
from ..dsl.ir.dtypes import FLOAT64, Strength
from ..dsl.ir.expr import walk
from ..dsl.ir.lengths import SizeNeeded
from ..dsl.ir.operations import Op
from ..dsl.ir.values import Input
from ..dsl.scalar import Scalar, as_scalar
from .trace import Evaluate, Trace, current_trace


class RuntimeFloat:
    """Stands for a float in a trace. Arithmetic stays symbolic; looking at it selects the trace."""

    __slots__ = ("_scalar", "_trace", "evaluate")
    __array_priority__ = 1000

    def __init__(self, trace: Trace, scalar: Scalar, evaluate: Evaluate) -> None:
        self._trace, self._scalar, self.evaluate = trace, scalar, evaluate

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(x, float)` holds. A true subclass would let `math` read it unseen."""
        return float

    def as_element(self) -> Scalar:
        self._trace.require_active("float")
        return self._scalar

    def _observed(self, look: Callable[[float], Any]) -> Any:
        for node in walk(self._scalar.expr) if look is not bool else ():
            if node.op is Op.SIZE:  # a trace that serves one value of it may as well know that
                raise SizeNeeded(node.value)
        evaluate = self.evaluate
        return self._trace.assume(lambda floats: look(evaluate(floats)))

    def __float__(self) -> float:
        return float(self._observed(float))

    def __int__(self) -> int:
        return int(self._observed(int))

    def __bool__(self) -> bool:
        return bool(self._observed(bool))

    def __round__(self, digits: int | None = None) -> Any:
        return self._observed(lambda value: round(value, digits))

    def __trunc__(self) -> int:
        return int(self._observed(math.trunc))

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return repr(float(self))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __array__(self, *_: object, **__: object) -> Any:
        return np.asarray(float(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(float(self), name)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pos__(self) -> RuntimeFloat:
        return self

    def __neg__(self) -> RuntimeFloat:
        evaluate = self.evaluate
        return RuntimeFloat(self._trace, -self._scalar, lambda floats: -evaluate(floats))

    def __abs__(self) -> RuntimeFloat:
        evaluate = self.evaluate
        return RuntimeFloat(self._trace, abs(self._scalar), lambda floats: abs(evaluate(floats)))

    @staticmethod
    def _operator(
        op: Callable[[Any, Any], Any], swapped: bool = False, compares: bool = False
    ) -> Any:
        def method(self: RuntimeFloat, other: Any) -> Any:
            if not isinstance(other, Real):
                return NotImplemented
            a, b = (other, self) if swapped else (self, other)
            first, second = _evaluator(a), _evaluator(b)

            def evaluate(floats: Sequence[float]) -> Any:
                return op(first(floats), second(floats))

            if compares:
                return self._trace.assume(evaluate)
            return RuntimeFloat(self._trace, op(as_scalar(a), as_scalar(b)), evaluate)

        return method

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __lt__, __le__ = _operator(operator.lt, compares=True), _operator(operator.le, compares=True)
    __gt__, __ge__ = _operator(operator.gt, compares=True), _operator(operator.ge, compares=True)
    __eq__, __ne__ = _operator(operator.eq, compares=True), _operator(operator.ne, compares=True)


def _evaluator(number: Any) -> Evaluate:
    return getattr(number, "evaluate", lambda _: number)


def float_input(trace: Trace, key: Hashable, evaluate: Evaluate) -> RuntimeFloat:
    """Return a float that each call supplies to the program. Equal keys share one input."""
    if key not in trace.float_inputs:
        trace.float_inputs[key] = Input(shape=(), dtype=FLOAT64, origin=here()), evaluate
    source, evaluate = trace.float_inputs[key]
    return RuntimeFloat(trace, Scalar(source.element, FLOAT64, Strength.NUMBER), evaluate)


def runtime_float(read: Callable[[], float], key: Hashable | None = None) -> float:
    """Return `read()`. Inside `jit`, have it read again as each call starts, with no recompile.

    Uses with equal keys share one value; the key is `read` itself by default.

    >>> settings = {"scale": 2.0}
    >>> scaled = eg.jit(lambda x: x * eg.runtime_float(lambda: settings["scale"]))
    >>> scaled(eg.ones(1))
    tensor([2.])
    >>> settings["scale"] = 3.0
    >>> scaled(eg.ones(1))
    tensor([3.])
    """
    if (trace := current_trace()) is None:
        return read()
    if trace.listener:
        trace.listener.reads_later(read)
    return float_input(trace, key or read, lambda _: read())  # type: ignore[return-value]
