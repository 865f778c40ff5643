"""Tensors from nothing: constants, ranges, triangles and random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from ..base.errors import ArgumentError, ShapeError
from ..base.integers import ceil_div
from ..dsl import capture
from ..dsl.ir.dtypes import FLOAT32, INT32, INT64, DType, as_dtype
from ..dsl.ir.values import Shape
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.random import Generator, default_generator
from ..tracing.tensor import Tensor, as_tensor, tensor
from ..tracing.trace import current_trace, use_device
from .axes import Sizes, sizes_of
from .pointwise import cos, log, minimum, sqrt, trunc, where

Made = TypeVar("Made")


def _result_dtype(dtype: object, default: DType, device: object) -> DType:
    """Choose the result's dtype, and tell the trace, if there is one, which device was asked for."""
    use_device(device)
    return default if dtype is None else as_dtype(dtype)


def gpu_of(x: Any) -> object:
    return x.device if getattr(x, "is_cuda", False) else None


def leaf_if(requires_grad: bool, x: Made) -> Made:
    if requires_grad:
        as_tensor(x).requires_grad_()
    return x


def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor of shape `size` whose elements are all `fill_value`."""
    shape, value = sizes_of([size]), fill_value
    if current_trace() and not isinstance(value, Tensor):
        kind = _result_dtype(dtype, as_scalar(value).stored().dtype, device)
        return leaf_if(requires_grad, compute(lambda *_: as_scalar(value).to(kind), shape))
    if any(n < 0 for n in shape):
        raise ShapeError(f"a tensor cannot have the shape {shape}")
    return leaf_if(requires_grad, tensor(tensor(value, dtype, device).expand(shape)))


def zeros(
    *size: Sizes, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor of zeros."""
    return leaf_if(requires_grad, full(sizes_of(size), 0, dtype=dtype or FLOAT32, device=device))


def ones(
    *size: Sizes, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor of ones."""
    return leaf_if(requires_grad, full(sizes_of(size), 1, dtype=dtype or FLOAT32, device=device))


def full_like(
    input: TensorLike,
    fill_value: Any,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor of `fill_value` with the shape, dtype and device of `input`."""
    return leaf_if(
        requires_grad,
        full(input.shape, fill_value, dtype=dtype or input.dtype, device=device or gpu_of(input)),
    )


def zeros_like(
    input: TensorLike, *, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor of zeros with the shape, dtype and device of `input`."""
    return leaf_if(requires_grad, full_like(input, 0, dtype=dtype, device=device))


def ones_like(
    input: TensorLike, *, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor of ones with the shape, dtype and device of `input`."""
    return leaf_if(requires_grad, full_like(input, 1, dtype=dtype, device=device))


def copy_(input: Tensor, src: Any) -> Tensor:
    """Overwrite the tensor with `src`, which is broadcast and converted."""
    return input.assign(src)


def fill_(input: Tensor, value: Any) -> Tensor:
    """Set every element to `value`."""
    return input.assign(value)


def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    return input.assign(0)


@op
def arange(
    start: Any,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Count from `start`, or from 0, up to but not including `end`."""
    start, end = (0, start) if end is None else (start, end)
    if step == 0 or not 0 <= (end - start) * (1 if step > 0 else -1) < math.inf or step != step:
        raise ArgumentError(f"a range cannot go from {start} to {end} in steps of {step}")
    is_float = isinstance(start + end + step, float)
    count = math.ceil((end - start) / step) if is_float else ceil_div(end - start, step)
    kind = _result_dtype(dtype, FLOAT32 if is_float else INT64, device)
    if kind.is_integer and (start % 1 or end % 1 or step % 1):
        raise ArgumentError(
            f"a range of {kind} needs whole numbers, not {start}, {end} and {step}; round them first"
        )
    return leaf_if(requires_grad, compute(lambda i: (i * step + start).to(kind), count))


@op
def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make an `n` by `m` matrix with ones on the diagonal and zeros elsewhere."""
    return leaf_if(
        requires_grad,
        compute(
            lambda i, j: (i == j).to(_result_dtype(dtype, FLOAT32, device)),
            (n, n if m is None else m),
        ),
    )


def _zero_unless(x: Tensor, keep: Scalar, indices: tuple[Scalar, ...]) -> Scalar:
    return where(keep, x[indices], as_scalar(0).to(x.dtype))


@op
def tril(input: TensorLike, diagonal: int = 0) -> Tensor:
    """Zero what lies above the given diagonal of the last two axes."""
    return compute(lambda *b, i, j: _zero_unless(input, j <= i + diagonal, (*b, i, j)), input.shape)


@op
def triu(input: TensorLike, diagonal: int = 0) -> Tensor:
    """Zero what lies below the given diagonal of the last two axes."""
    return compute(lambda *b, i, j: _zero_unless(input, j >= i + diagonal, (*b, i, j)), input.shape)


def _draw_number(kind: str, generator: Generator) -> Scalar:
    if kind == "uniform":
        return generator.uniform()
    # The Box-Muller transform turns two uniform draws into a normal one.
    radius = sqrt(-2 * log(1 - generator.uniform()))
    return radius * cos(2 * math.pi * generator.uniform())


def _random_element(kind: str, dtype: DType, generator: Generator | None) -> Scalar:
    if not dtype.is_floating_point:
        raise ArgumentError(f"{kind} random numbers need a float dtype, not {dtype}")
    draw = _draw_number(kind, generator or default_generator)
    if kind == "uniform" and dtype.itemsize == 2:
        # Rounding to a half type could reach 1, so stop at the last number below it.
        draw = minimum(draw, 1 - 2.0 ** (-8 if dtype is DType.bfloat16 else -11))
    return draw.to(dtype)


@op
def random(
    kind: str, shape: Shape, dtype: DType, generator: Generator | None, device: object
) -> Tensor:
    use_device(device)
    return compute(lambda *_: _random_element(kind, dtype, generator), shape)


def _random_element_or_tensor(
    kind: str, size: Sequence[Any], dtype: DType, generator: Generator | None, device: object
) -> Tensor | Scalar:
    """Draw one element inside a lambda, if no size is given, and otherwise a tensor."""
    if capture.current() and not size:
        return _random_element(kind, dtype, generator)
    return random(kind, sizes_of(size), dtype, generator, device)


@overload
def rand(*, generator: Generator | None = None, dtype: object = None) -> Scalar: ...
@overload
def rand(
    *size: Sizes,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor: ...
def rand(
    *size: Sizes,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor | Scalar:
    """Draw numbers uniformly from 0 up to, but not including, 1.

    Inside a lambda and with no size, it gives an element: a fresh draw for each point of the
    indices in scope.

    >>> eg.compute(lambda i: i + eg.rand(), 3).floor().tolist()
    [0.0, 1.0, 2.0]
    """
    return leaf_if(
        requires_grad,
        _random_element_or_tensor(
            "uniform", size, _result_dtype(dtype, FLOAT32, device), generator, device
        ),
    )


@overload
def randn(*, generator: Generator | None = None, dtype: object = None) -> Scalar: ...
@overload
def randn(
    *size: Sizes,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor: ...
def randn(
    *size: Sizes,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor | Scalar:
    """Draw numbers from the standard normal distribution.

    Inside a lambda and with no size, it gives an element, as `rand` does.
    """
    return leaf_if(
        requires_grad,
        _random_element_or_tensor(
            "normal", size, _result_dtype(dtype, FLOAT32, device), generator, device
        ),
    )


def rand_like(
    input: TensorLike, *, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Draw uniform numbers, in a tensor with the shape, dtype and device of `input`."""
    return leaf_if(
        requires_grad, rand(input.shape, dtype=dtype or input.dtype, device=device or gpu_of(input))
    )


def randn_like(
    input: TensorLike, *, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Draw standard normal numbers, in a tensor with the shape, dtype and device of `input`."""
    return leaf_if(
        requires_grad,
        randn(input.shape, dtype=dtype or input.dtype, device=device or gpu_of(input)),
    )


@op
def randint(
    low: Any,
    high: Any,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
) -> Tensor:
    """Draw integers from `low` up to but not including `high`; `randint(high, size)` starts at 0."""
    low, high, size = (0, low, high) if size is None else (low, high, size)
    if low >= high:
        raise ArgumentError(f"randint needs low < high, not {low} and {high}")
    source = generator or default_generator

    def draw(*_: Scalar) -> Scalar:
        upper, lower = (source.bits().to(INT64) & mask for mask in (INT32.limits[1], 2**32 - 1))
        number: Scalar = (upper << 32 | lower) % (high - low) + low
        return number.to(_result_dtype(dtype, INT64, device))

    return compute(draw, sizes_of([size]))


@op
def _redraw(x: Tensor, kind: str, scale: float, shift: float, generator: Generator | None) -> None:
    x.assign(
        compute(
            lambda *_: _random_element(kind, x.dtype.working, generator) * scale + shift, x.shape
        )
    )


def uniform_(
    input: TensorLike, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with numbers drawn uniformly between `a` and `b`."""
    _redraw(as_tensor(input), "uniform", (b - a) * 1.0, a * 1.0, generator)
    return input


def normal_(
    input: TensorLike, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with numbers drawn from a normal distribution."""
    _redraw(as_tensor(input), "normal", std * 1.0, mean * 1.0, generator)
    return input


@op
def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make `steps` evenly spaced numbers from `start` to `end`, both included."""
    kind = _result_dtype(dtype, FLOAT32, device)
    # For an integer result, PyTorch truncates the two ends before it spaces the steps.
    if kind.is_integer:
        start, end = (trunc(x).double() if isinstance(x, Tensor) else int(x) for x in (start, end))
    gap = (end - start) / max(steps - 1, 1)
    # Counting from the nearer end makes both ends exact.
    return leaf_if(
        requires_grad,
        compute(
            lambda i: where(2 * i < steps, start + i * gap, end - (steps - 1 - i) * gap).to(kind),
            steps,
        ),
    )
