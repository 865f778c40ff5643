"""Elementwise functions. Each serves both elements, inside a lambda, and whole tensors."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Concatenate, cast, overload

from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..dsl import capture
from ..dsl.ir.dtypes import BOOL, DType, as_dtype, promote
from ..dsl.ir.operations import Op
from ..dsl.scalar import Scalar, as_scalar, call
from ..runtime.foreign import is_array
from ..runtime.registry import as_device, names_device
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, detached
from ..tracing.tensor import Tensor, as_tensor, tensor
from ..tracing.trace import current_trace, use_device
from .axes import at, broadcast_shapes
from .signatures import Elementwise, Operand, Params

_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
_INPLACE = inspect.Parameter("inplace", inspect.Parameter.KEYWORD_ONLY, default=False)


def elementwise(f: Callable[Concatenate[Any, Params], object]) -> Elementwise[Params]:
    """Make a function of elements work on whole tensors too.

    Given elements, inside a lambda, the result is `f` itself. Given tensors, it broadcasts them and
    applies `f` at each position. It then also takes `out=`, a tensor to store the result in, and
    `inplace=True`, which stores it in the first argument.

    >>> @eg.elementwise
    ... def hypot(a, b):
    ...     return eg.sqrt(a * a + b * b)
    >>> x = eg.tensor([3.0, 0.0])
    >>> hypot(x, 4).tolist()
    [5.0, 4.0]
    >>> eg.sum(lambda i: hypot(x[i], 4)).item()
    9.0
    """

    @functools.wraps(f)
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        return compute(
            lambda *i: f(
                *(at(x, i) for x in args), **{name: at(x, i) for name, x in kwargs.items()}
            ),
            broadcast_shapes(*(x.shape for x in tensors)),
        )

    compiled: Callable[..., Tensor] = op(on_tensors)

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

    function.__signature__ = _signature_for_callers(f)  # type: ignore[attr-defined]
    return cast("Elementwise[Params]", function)


def _signature_for_callers(f: Callable[..., Any]) -> inspect.Signature:
    """Add to `f`'s signature what `elementwise` adds to `f`, for `help` and `inspect`."""
    own = inspect.signature(f).parameters
    added = [parameter for parameter in (_OUT, _INPLACE) if parameter.name not in own]
    parameters = sorted([*own.values(), *added], key=lambda parameter: parameter.kind)
    return inspect.Signature(parameters, return_annotation="Tensor | Scalar")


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


@elementwise
def neg(input: Operand) -> Scalar:
    """Negate each element."""
    return call(Op.NEG, input)


@elementwise
def abs(input: Operand) -> Scalar:
    """Take the absolute value of each element."""
    return call(Op.ABS, input)


@elementwise
def exp(input: Operand) -> Scalar:
    """Raise e to the power of each element."""
    return call(Op.EXP, input)


@elementwise
def expm1(input: Operand) -> Scalar:
    """Compute `exp(input) - 1`, accurately near zero."""
    return call(Op.EXPM1, input)


@elementwise
def log(input: Operand) -> Scalar:
    """Take the natural logarithm of each element."""
    return call(Op.LOG, input)


@elementwise
def log1p(input: Operand) -> Scalar:
    """Compute `log(1 + input)`, accurately near zero."""
    return call(Op.LOG1P, input)


@elementwise
def sqrt(input: Operand) -> Scalar:
    """Take the square root of each element."""
    return call(Op.SQRT, input)


@elementwise
def rsqrt(input: Operand) -> Scalar:
    """Compute `1 / sqrt(input)`."""
    return call(Op.RSQRT, input)


@elementwise
def erf(input: Operand) -> Scalar:
    """Apply the error function to each element."""
    return call(Op.ERF, input)


@elementwise
def tanh(input: Operand) -> Scalar:
    """Take the hyperbolic tangent of each element."""
    return call(Op.TANH, input)


@elementwise
def sigmoid(input: Operand) -> Scalar:
    """Compute `1 / (1 + exp(-input))`."""
    return call(Op.SIGMOID, input)


@elementwise
def sin(input: Operand) -> Scalar:
    """Take the sine of each element, in radians."""
    return call(Op.SIN, input)


@elementwise
def cos(input: Operand) -> Scalar:
    """Take the cosine of each element, in radians."""
    return call(Op.COS, input)


@elementwise
def floor(input: Operand) -> Scalar:
    """Round each element down to a whole number."""
    return call(Op.FLOOR, input)


@elementwise
def ceil(input: Operand) -> Scalar:
    """Round each element up to a whole number."""
    return call(Op.CEIL, input)


@elementwise
def trunc(input: Operand) -> Scalar:
    """Round each element towards zero."""
    return call(Op.TRUNC, input)


@elementwise
def mul(input: Operand, other: Operand) -> Scalar:
    """Multiply `input` by `other`."""
    return call(Op.MUL, input, other)


@elementwise
def pow(input: Operand, other: Operand) -> Scalar:
    """Raise `input` to the power `other`."""
    return call(Op.POW, input, other)


@elementwise
def atan2(input: Operand, other: Operand) -> Scalar:
    """Find the angle of the point whose y is `input` and whose x is `other`."""
    return call(Op.ATAN2, input, other)


@elementwise
def floor_divide(input: Operand, other: Operand) -> Scalar:
    """Divide `input` by `other`, and round down."""
    return call(Op.FLOORDIV, input, other)


@elementwise
def remainder(input: Operand, other: Operand) -> Scalar:
    """Compute `input % other`, which has the sign of `other`."""
    return call(Op.MOD, input, other)


@elementwise
def maximum(input: Operand, other: Operand) -> Scalar:
    """Take the larger of each pair of elements, or NaN if either is."""
    return call(Op.MAX, input, other)


@elementwise
def minimum(input: Operand, other: Operand) -> Scalar:
    """Take the smaller of each pair of elements, or NaN if either is."""
    return call(Op.MIN, input, other)


@elementwise
def lt(input: Operand, other: Operand) -> Scalar:
    """Test whether `input < other`."""
    return call(Op.LT, input, other)


@elementwise
def le(input: Operand, other: Operand) -> Scalar:
    """Test whether `input <= other`."""
    return call(Op.LE, input, other)


@elementwise
def gt(input: Operand, other: Operand) -> Scalar:
    """Test whether `input > other`."""
    return call(Op.LT, other, input)


@elementwise
def ge(input: Operand, other: Operand) -> Scalar:
    """Test whether `input >= other`."""
    return call(Op.LE, other, input)


@elementwise
def eq(input: Operand, other: Operand) -> Scalar:
    """Test whether `input == other`."""
    return call(Op.EQ, input, other)


@elementwise
def bitwise_and(input: Operand, other: Operand) -> Scalar:
    """Compute `input & other`, for integers and bools."""
    return call(Op.BITAND, input, other)


@elementwise
def bitwise_or(input: Operand, other: Operand) -> Scalar:
    """Compute `input | other`, for integers and bools."""
    return call(Op.BITOR, input, other)


@elementwise
def bitwise_xor(input: Operand, other: Operand) -> Scalar:
    """Compute `input ^ other`, for integers and bools."""
    return call(Op.BITXOR, input, other)


@elementwise
def bitwise_left_shift(input: Operand, other: Operand) -> Scalar:
    """Compute `input << other`, for integers."""
    return call(Op.SHL, input, other)


@elementwise
def bitwise_right_shift(input: Operand, other: Operand) -> Scalar:
    """Compute `input >> other`, which keeps the sign."""
    return call(Op.SHR, input, other)


@elementwise
def bitwise_not(input: Operand) -> Scalar:
    """Compute `~input`, for integers and bools."""
    return ~as_scalar(input)


@elementwise
def ne(input: Operand, other: Operand) -> Scalar:
    """Test whether `input != other`."""
    return ~call(Op.EQ, input, other)


@elementwise
def round(input: Operand, *, decimals: int = 0) -> Scalar:
    """Round each element to `decimals` places. Halves go to the even neighbour."""
    x, power = as_scalar(input), 10.0 ** builtins.abs(decimals)
    if decimals and not x.dtype.is_floating_point:
        raise DTypeError(f"rounding to decimals needs floats, not {x.dtype}; convert with .float()")
    if decimals < 0:
        return call(Op.ROUND, x / power) * power
    return call(Op.ROUND, x * power) / power if decimals else call(Op.ROUND, x)


@elementwise
def add(input: Operand, other: Operand, *, alpha: Operand = None) -> Scalar:
    """Compute `input + alpha * other`."""
    return call(Op.ADD, input, other if alpha is None else call(Op.MUL, other, alpha))


@elementwise
def sub(input: Operand, other: Operand, *, alpha: Operand = None) -> Scalar:
    """Compute `input - alpha * other`."""
    return call(Op.SUB, input, other if alpha is None else call(Op.MUL, other, alpha))


@elementwise
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Scalar:
    """Divide `input` by `other`, and round if `rounding_mode` is "floor" or "trunc"."""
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
def where(condition: Operand, input: Operand, other: Operand) -> Scalar:
    """Choose `input` where `condition` holds, and `other` elsewhere.

    Inside a lambda, the branch that is not taken cannot fault, and adds exactly zero to the
    gradient. So it can guard a read:

    >>> x = eg.tensor([1.0, 2.0, 3.0])
    >>> eg.compute(lambda i: eg.where(i > 0, x[i - 1], 0), 3).tolist()
    [0.0, 1.0, 2.0]
    """
    return call(Op.SELECT, condition, input, other)


@elementwise
def logical_not(input: Operand) -> Scalar:
    """Test whether each element is zero."""
    return as_scalar(input) == 0


@elementwise
def logical_and(input: Operand, other: Operand) -> Scalar:
    """Test whether both elements are nonzero."""
    return (as_scalar(input) != 0) & (as_scalar(other) != 0)


@elementwise
def logical_or(input: Operand, other: Operand) -> Scalar:
    """Test whether at least one of the elements is nonzero."""
    return (as_scalar(input) != 0) | (as_scalar(other) != 0)


@elementwise
def logical_xor(input: Operand, other: Operand) -> Scalar:
    """Test whether exactly one of the elements is nonzero."""
    return (as_scalar(input) != 0) ^ (as_scalar(other) != 0)


@elementwise
def rsub(input: Operand, other: Operand, *, alpha: Operand = None) -> Scalar:
    """Compute `other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@elementwise
def lerp(input: Operand, end: Operand, weight: Operand) -> Scalar:
    """Compute `input + weight * (end - input)`, from the nearer end, so that both ends are exact."""
    gap = end - input
    return where(abs(as_scalar(weight)) < 0.5, input + weight * gap, end - gap * (1 - weight))


@elementwise
def square(input: Operand) -> Scalar:
    """Multiply each element by itself."""
    return as_scalar(input) ** 2


@elementwise
def reciprocal(input: Operand) -> Scalar:
    """Compute `1 / input`."""
    return 1 / as_scalar(input)


@elementwise
def sign(input: Operand) -> Scalar:
    """Give 1 for a positive element, -1 for a negative one, and otherwise 0."""
    x = as_scalar(input)
    return x if x.dtype is BOOL else where(x > 0, 1, where(x < 0, -1, 0)).to(x.dtype)


@elementwise
def isnan(input: Operand) -> Scalar:
    """Test whether each element is NaN."""
    x = as_scalar(input)
    return ~(x == x)


@elementwise
def isinf(input: Operand) -> Scalar:
    """Test whether each element is infinite, of either sign."""
    return abs(as_scalar(input)) == math.inf


@elementwise
def isfinite(input: Operand) -> Scalar:
    """Test whether each element is neither infinite nor NaN."""
    return abs(as_scalar(input)) < math.inf


@elementwise
def logaddexp(input: Operand, other: Operand) -> Scalar:
    """Compute `log(exp(input) + exp(other))`, without overflow."""
    a, b = as_scalar(input), as_scalar(other)
    high, low = where(a < b, b, a), where(a < b, a, b)
    return where(isinf(a) & (a == b), a, high + log1p(exp(low - high)))


@elementwise
def clamp(input: Operand, min: Operand = None, max: Operand = None) -> Scalar:
    """Keep each element between `min` and `max`. The gradient passes within the limits and on them."""
    if min is None and max is None:
        raise ArgumentError("clamp needs at least one of min and max")
    x = as_scalar(input)
    # Where the two limits are equal, PyTorch passes no gradient to the lower one.
    if isinstance(min, Scalar) and max is not None:
        min = where(min == max, detach(min), min)
    x = x if min is None else where((x < min) | isnan(min), min, x)
    return x if max is None else where((x > max) | isnan(max), max, x)


@elementwise
def masked_fill(input: Operand, mask: Operand, value: Operand) -> Scalar:
    """Put `value` in place of the elements where `mask` is true."""
    return where(mask, as_scalar(value).to(input.dtype), input)


@elementwise
def clone(input: Operand) -> Scalar:
    """Copy the tensor. Gradients pass through the copy."""
    return input


@elementwise
def _convert(input: Operand, dtype: DType) -> Scalar:
    return as_scalar(input).to(dtype)


@overload
def detach(input: Scalar) -> Scalar: ...  # type: ignore[overload-overlap]
@overload
def detach(input: object) -> Tensor: ...
def detach(input: object) -> Tensor | Scalar:
    """Give the same value, through which no gradient passes. For a tensor, that is a view."""
    return detached(as_tensor(input)) if is_array(input) else call(Op.DETACH, input)


def to(input: TensorLike, *args: Any, dtype: object = None, device: object = None) -> Tensor:
    """Convert the tensor to a dtype, a device, or both. If nothing changes, return it itself."""
    for arg in args:
        if isinstance(arg, Tensor):
            dtype, device = arg.dtype, None if current_trace() else arg.device
        elif names_device(arg):
            device = arg
        else:
            dtype = arg
    use_device(device)
    x = as_tensor(input)
    if device is not None and not current_trace() and x.device != as_device(device).name:
        return tensor(x, dtype, device)
    return x if dtype is None or as_dtype(dtype) is x.dtype else _convert(x, as_dtype(dtype))


def type_as(input: TensorLike, other: TensorLike) -> Tensor:
    """Convert the tensor to the dtype of `other`."""
    return to(input, other.dtype)


def contiguous(input: TensorLike) -> Tensor:
    """Return the tensor if its elements lie in row-major order, and otherwise a copy."""
    return input if input.is_contiguous() else clone(input)
