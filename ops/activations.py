"""Activation functions, and dropout."""

from __future__ import annotations

import math

from ..base.errors import ArgumentError, ShapeError
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .creation import ones, rand
from .pointwise import elementwise, erf, exp, expm1, log1p, sigmoid, tanh, where
from .signatures import Operand

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@elementwise
def relu(input: Operand) -> Scalar:
    """Replace each negative element with zero."""
    # NaN fails the comparison, and so passes through.
    return where(input <= 0, 0, input)


@elementwise
def gelu(input: Operand, approximate: str = "none") -> Scalar:
    """Weight each element by the normal distribution function of it, or by its "tanh" approximation."""
    x = input
    if approximate == "none":
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        # The usual formula has (1 + tanh(z)) / 2, which is sigmoid(2 * z).
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


@elementwise
def silu(input: Operand) -> Scalar:
    """Compute `input * sigmoid(input)`."""
    return input * sigmoid(input)


@elementwise
def softplus(input: Operand, beta: float = 1.0, threshold: float = 20.0) -> Scalar:
    """Compute `log(1 + exp(beta * input)) / beta`, or keep `input` once that is past `threshold`."""
    return where(input * beta > threshold, input, log1p(exp(input * beta)) / beta)


def require_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ArgumentError(f"a dropout probability must be between 0 and 1, not {p}")


@op
def dropout(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale up the rest. The mask is never stored."""
    require_probability(p)
    if not training or p == 0:
        return input
    scale = 1 / (1 - p) if p < 1 else 0.0
    return compute(lambda *i: input[i] * where(rand() >= p, scale, 0.0), input.shape)


@op
def dropout2d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each whole channel of (batch, channels, ...) with probability `p`, and scale up the rest."""
    return input * dropout(
        ones(*input.shape[:2], *[1] * (input.ndim - 2), dtype=input.dtype), p, training
    )


@elementwise
def leaky_relu(input: Operand, negative_slope: float | Operand = 0.01) -> Scalar:
    """Multiply each negative element by `negative_slope`."""
    return where(input > 0, input, input * negative_slope)


@op
def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """Multiply each negative element by `weight`, which has one slope, or one for each channel."""
    if weight.shape not in ((), (1,), input.shape[1:2]):
        raise ShapeError(
            f"slopes of shape {weight.shape} do not fit the channels of shape {input.shape}"
        )
    return leaky_relu(
        input, weight.view(-1, *[1] * (input.ndim - 2)) if weight.numel() > 1 else weight.view(())
    )


@elementwise
def elu(input: Operand, alpha: float = 1.0) -> Scalar:
    """Replace each negative element with `alpha * (exp(input) - 1)`."""
    return where(input > 0, input, alpha * expm1(input))


@elementwise
def selu(input: Operand) -> Scalar:
    """Apply `elu` with the constants that keep the mean at 0 and the variance at 1."""
    return _SELU_SCALE * elu(input, _SELU_ALPHA)


@elementwise
def hardtanh(input: Operand, min_val: float = -1.0, max_val: float = 1.0) -> Scalar:
    """Clamp each element between `min_val` and `max_val`."""
    if isinstance(min_val, int | float) and isinstance(max_val, int | float) and min_val > max_val:
        raise ArgumentError(f"min_val {min_val} is above max_val {max_val}")
    if as_scalar(input).dtype.is_integer:
        min_val, max_val = int(min_val), int(max_val)
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


@elementwise
def relu6(input: Operand) -> Scalar:
    """Clamp each element between 0 and 6."""
    return hardtanh(input, 0, 6)


@elementwise
def hardsigmoid(input: Operand) -> Scalar:
    """Approximate `sigmoid` by a straight line from 0 at -3 to 1 at 3."""
    return where(input <= -3, 0, where(input >= 3, 1, (input + 3) / 6))


@elementwise
def hardswish(input: Operand) -> Scalar:
    """Compute `input * hardsigmoid(input)`."""
    return input * hardsigmoid(input)


@elementwise
def mish(input: Operand) -> Scalar:
    """Compute `input * tanh(softplus(input))`."""
    return input * tanh(softplus(input))


@elementwise
def softsign(input: Operand) -> Scalar:
    """Compute `input / (1 + abs(input))`."""
    return input / (1 + abs(input))


@elementwise
def logsigmoid(input: Operand) -> Scalar:
    """Compute `log(sigmoid(input))`, without overflow."""
    return where(input < 0, input - log1p(exp(input)), -log1p(exp(-input)))


@op
def glu(input: TensorLike, dim: int = -1) -> Tensor:
    """Split the tensor in half along `dim`, and multiply the first half by the second's sigmoid."""
    if input.size(dim) % 2:
        raise ShapeError(f"glu halves axis {dim}, but the shape is {input.shape}")
    value, gate = input.chunk(2, dim)
    return value * sigmoid(gate)


@elementwise
def celu(input: Operand, alpha: float = 1.0) -> Scalar:
    """Replace each negative element with `alpha * (exp(input / alpha) - 1)`."""
    return where(input > 0, input, alpha * expm1(input / alpha))


@elementwise
def threshold(input: Operand, threshold: Operand, value: Operand) -> Scalar:
    """Replace each element that is not above `threshold` with `value`."""
    x = as_scalar(input)
    return where(x <= as_scalar(threshold).to(x.dtype), as_scalar(value).to(x.dtype), x)


@elementwise
def hardshrink(input: Operand, lambd: float = 0.5) -> Scalar:
    """Zero each element that is within `lambd` of zero."""
    return where(abs(input) <= lambd, 0, input)


@elementwise
def softshrink(input: Operand, lambd: float = 0.5) -> Scalar:
    """Move each element towards zero by `lambd`, but not past it."""
    if isinstance(lambd, int | float) and lambd < 0:
        raise ArgumentError(f"lambd cannot be {lambd}")
    return where(abs(input) <= lambd, 0, where(input > 0, input - lambd, input + lambd))


@elementwise
def tanhshrink(input: Operand) -> Scalar:
    """Compute `input - tanh(input)`."""
    return input - tanh(input)


@op(autocast="float32")
def softmin(input: TensorLike, dim: int, dtype: object = None) -> Tensor:
    """Compute `softmax(-input)`."""
    return (-input).softmax(dim, dtype)


def _drop_channels(x: Tensor, p: float, training: bool, rank: int) -> Tensor:
    if x.ndim - rank not in (1, 2):
        raise ShapeError(f"shape {x.shape} is not that of channels with {rank} axes, or of a batch")
    return x * dropout(ones(*x.shape[:-rank], *[1] * rank, dtype=x.dtype), p, training)


@op
def dropout1d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each whole channel of a sequence with probability `p`, and scale up the rest."""
    return _drop_channels(input, p, training, 1)


@op
def dropout3d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each whole channel of a volume with probability `p`, and scale up the rest."""
    return _drop_channels(input, p, training, 3)


@op
def alpha_dropout(input: TensorLike, p: float = 0.5, training: bool = False) -> Tensor:
    """Set elements to `selu`'s least value with probability `p`, and keep a mean of 0 and a variance of 1."""
    require_probability(p)
    if not training or p == 0:
        return input
    least = -_SELU_SCALE * _SELU_ALPHA
    scale = ((1 - p) * (1 + p * least**2)) ** -0.5 if p < 1 else 0.0
    return compute(
        lambda *i: (where(rand() >= p, input[i], least) - p * least) * scale, input.shape
    )
