"""Elementwise functions. Each serves both elements, inside a lambda, and whole tensors."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..dsl import capture
from ..dsl.ir.dtypes import BOOL, DType, as_dtype, promote
from ..dsl.ir.operations import Op
from ..dsl.scalar import Scalar, as_scalar, call
from ..runtime.foreign import is_array
from ..runtime.registry import as_device, names_device
from ..tracing.function import op
from ..tracing.notation import compute, detached
from ..tracing.tensor import Tensor, as_tensor, tensor
from ..tracing.trace import current_trace, use_device
from .axes import at, broadcast_shapes


def elementwise(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of elements work on whole tensors too, with broadcasting, `out=` and `inplace=`."""

    @functools.wraps(f)
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        return compute(
            lambda *i: f(
                *(at(x, i) for x in args), **{name: at(x, i) for name, x in kwargs.items()}
            ),
            broadcast_shapes(*(x.shape for x in tensors)),
        )

    compiled = op(on_tensors)

    @functools.wraps(f)
    def function(
        *args: Any, out: Tensor | None = None, inplace: bool = False, **kwargs: Any
    ) -> Any:
        out = args[0] if inplace else out
        operands = (*args, *kwargs.values())
        if capture.current() or any(isinstance(x, Scalar) for x in operands):
            if not any(getattr(x, "shape", ()) for x in operands):
                return f(
                    *(at(x, ()) for x in args), **{name: at(x, ()) for name, x in kwargs.items()}
                )
            if any(isinstance(x, Scalar) for x in operands):
                raise ShapeError(
                    f"{f.__name__} got both an element and a whole tensor; subscript the tensor, as in x[i]"
                )
        result = compiled(*args, **kwargs)
        return result if out is None else store(out, result)

    return function


def store(target: Tensor, result: Tensor) -> Tensor:
    """Write a result in place. Unlike `assign`, it will not broadcast it or cut off a fraction."""
    if result.shape != target.shape:
        raise ShapeError(
            f"a result of shape {result.shape} does not fit a tensor of shape {target.shape}"
        )
    if not target.dtype.is_floating_point and promote(result.dtype, target.dtype).is_floating_point:
        raise DTypeError(
            f"a result of dtype {result.dtype} cannot be stored in a tensor of {target.dtype}"
        )
    return target.assign(result)


def _primitive(name: str, primitive: str = "") -> Callable[..., Any]:
    def unary(input: Any) -> Scalar:
        return call(Op(primitive or name), input)

    unary.__name__ = unary.__qualname__ = name
    unary.__doc__ = f"Elementwise {name}."
    return elementwise(unary)


def _binary(name: str, primitive: str = "", swapped: bool = False) -> Callable[..., Any]:
    def binary(input: Any, other: Any) -> Scalar:
        return call(Op(primitive or name), *((other, input) if swapped else (input, other)))

    binary.__name__ = binary.__qualname__ = name
    binary.__doc__ = f"Elementwise {name}."
    return elementwise(binary)


neg, abs = _primitive("neg"), _primitive("abs")
exp, expm1, log, log1p = (
    _primitive("exp"),
    _primitive("expm1"),
    _primitive("log"),
    _primitive("log1p"),
)
sqrt, rsqrt, erf = _primitive("sqrt"), _primitive("rsqrt"), _primitive("erf")
tanh, sigmoid, sin, cos = (
    _primitive("tanh"),
    _primitive("sigmoid"),
    _primitive("sin"),
    _primitive("cos"),
)
floor, ceil, trunc = _primitive("floor"), _primitive("ceil"), _primitive("trunc")
mul, pow, atan2 = _binary("mul"), _binary("pow"), _binary("atan2")
floor_divide, remainder = _binary("floor_divide", "floordiv"), _binary("remainder", "mod")
maximum, minimum = _binary("maximum", "max"), _binary("minimum", "min")
lt, le, eq = _binary("lt"), _binary("le"), _binary("eq")
gt, ge = _binary("gt", "lt", swapped=True), _binary("ge", "le", swapped=True)
bitwise_and, bitwise_or = _binary("bitwise_and", "bitand"), _binary("bitwise_or", "bitor")
bitwise_xor = _binary("bitwise_xor", "bitxor")
bitwise_left_shift, bitwise_right_shift = (
    _binary("bitwise_left_shift", "shl"),
    _binary("bitwise_right_shift", "shr"),
)


@elementwise
def bitwise_not(input: Any) -> Scalar:
    return ~as_scalar(input)


@elementwise
def ne(input: Any, other: Any) -> Scalar:
    return ~call(Op.EQ, input, other)


@elementwise
def round(input: Any, *, decimals: int = 0) -> Any:
    """Halves go to the even neighbour."""
    x, power = as_scalar(input), 10.0 ** builtins.abs(decimals)
    if decimals and not x.dtype.is_floating_point:
        raise DTypeError(f"rounding to decimals needs floats, not {x.dtype}; convert with .float()")
    if decimals < 0:
        return call(Op.ROUND, x / power) * power
    return call(Op.ROUND, x * power) / power if decimals else call(Op.ROUND, x)


@elementwise
def add(input: Any, other: Any, *, alpha: Any = None) -> Scalar:
    """`input + alpha * other`."""
    return call(Op.ADD, input, other if alpha is None else call(Op.MUL, other, alpha))


@elementwise
def sub(input: Any, other: Any, *, alpha: Any = None) -> Scalar:
    """`input - alpha * other`."""
    return call(Op.SUB, input, other if alpha is None else call(Op.MUL, other, alpha))


@elementwise
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    """True division, or one that rounds with "floor" or "trunc"."""
    a, b = as_scalar(input), as_scalar(other)
    if rounding_mode not in (None, "floor", "trunc"):
        raise ArgumentError(
            f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}"
        )
    if rounding_mode != "trunc":
        return a / b if rounding_mode is None else a // b
    if (a * b).dtype.is_floating_point:
        return trunc(a / b)
    return where((a % b != 0) & ((a < 0) != (b < 0)), a // b + 1, a // b)


@elementwise
def where(condition: Any, input: Any, other: Any) -> Scalar:
    """In a lambda, the branch that is not taken cannot fault, and adds exactly zero to the gradient."""
    return call(Op.SELECT, condition, input, other)


@elementwise
def logical_not(input: Any) -> Any:
    return as_scalar(input) == 0


@elementwise
def logical_and(input: Any, other: Any) -> Any:
    return (as_scalar(input) != 0) & (as_scalar(other) != 0)


@elementwise
def logical_or(input: Any, other: Any) -> Any:
    return (as_scalar(input) != 0) | (as_scalar(other) != 0)


@elementwise
def logical_xor(input: Any, other: Any) -> Any:
    return (as_scalar(input) != 0) ^ (as_scalar(other) != 0)


@elementwise
def rsub(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return sub(other, input, alpha=alpha)


@elementwise
def lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both are exact."""
    gap = end - input
    return where(abs(as_scalar(weight)) < 0.5, input + weight * gap, end - gap * (1 - weight))


@elementwise
def square(input: Any) -> Any:
    return as_scalar(input) ** 2


@elementwise
def reciprocal(input: Any) -> Any:
    return 1 / as_scalar(input)


@elementwise
def sign(input: Any) -> Any:
    x = as_scalar(input)
    return x if x.dtype is BOOL else where(x > 0, 1, where(x < 0, -1, 0)).to(x.dtype)


@elementwise
def isnan(input: Any) -> Any:
    x = as_scalar(input)
    return ~(x == x)


@elementwise
def isinf(input: Any) -> Any:
    return abs(as_scalar(input)) == math.inf


@elementwise
def isfinite(input: Any) -> Any:
    return abs(as_scalar(input)) < math.inf


@elementwise
def logaddexp(input: Any, other: Any) -> Any:
    """`log(exp(input) + exp(other))`, without overflow."""
    a, b = as_scalar(input), as_scalar(other)
    high, low = where(a < b, b, a), where(a < b, a, b)
    return where(isinf(a) & (a == b), a, high + log1p(exp(low - high)))


@elementwise
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """The gradient passes where the input lies within the limits, or on one."""
    if min is None and max is None:
        raise ArgumentError("clamp needs at least one of min and max")
    x = as_scalar(input)
    if isinstance(min, Scalar) and max is not None:  # PyTorch gives none to limits that meet
        min = where(min == max, detach(min), min)
    x = x if min is None else where((x < min) | isnan(min), min, x)
    return x if max is None else where((x > max) | isnan(max), max, x)


@elementwise
def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return where(mask, as_scalar(value).to(input.dtype), input)


@elementwise
def clone(input: Any) -> Any:
    return input


@elementwise
def _convert(input: Any, dtype: DType) -> Any:
    return as_scalar(input).to(dtype)


def detach(input: Any) -> Any:
    """The same value, with no gradient. A detached tensor is a view, as in PyTorch."""
    return detached(as_tensor(input)) if is_array(input) else call(Op.DETACH, input)


def to(input: Any, *args: Any, dtype: object = None, device: object = None) -> Any:
    """The tensor in another dtype, on another device, or both; itself if nothing changes."""
    for arg in args:
        if isinstance(arg, Tensor):
            dtype, device = arg.dtype, None if current_trace() else arg.device
        elif names_device(arg):
            device = arg
        else:
            dtype = arg
    use_device(device)
    x = input if isinstance(input, Scalar) else as_tensor(input)
    if (
        device is not None
        and isinstance(x, Tensor)
        and not current_trace()
        and x.device != as_device(device).name
    ):
        return tensor(x, dtype, device)
    return (
        x
        if dtype is None or (as_dtype(dtype) is x.dtype and isinstance(x, Tensor))
        else _convert(x, as_dtype(dtype))
    )


def type_as(input: Tensor, other: Tensor) -> Any:
    return to(input, other.dtype)


def contiguous(input: Tensor) -> Any:
    return input if input.is_contiguous() else clone(input)
