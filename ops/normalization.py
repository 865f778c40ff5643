"""Normalisation layers. Variances take two passes, so a large mean costs no accuracy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, ShapeError
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .axes import Dims, Sizes, at, sizes_of
from .pointwise import rsqrt, where
from .reductions import Reducer, norm, reducer_at, require_floats, squared_deviations, sum


def _trailing_axes(x: Tensor, normalized_shape: Sizes, *parameters: Tensor | None) -> range:
    """Check `normalized_shape` against the input and the parameters, and find its axes."""
    shape = sizes_of([normalized_shape])
    require_floats(x, "normalisation")
    for actual in (x.shape[-len(shape) :], *(p.shape for p in parameters if p is not None)):
        if actual != shape:
            raise ShapeError(
                f"normalized_shape is {shape}, but the input ends in, or a parameter has, shape {actual}"
            )
    return range(x.ndim - len(shape), x.ndim)


def standardized(value: Scalar, reducer: Reducer, count: int, eps: float) -> Scalar:
    """Shift and scale an element by the mean and variance of the `count` that `reducer` runs over."""
    return (value - reducer("mean")) * rsqrt(squared_deviations(reducer, count) / count + eps)


def scaled(
    value: Scalar, weight: Tensor | None, bias: Tensor | None, indices: Sequence[Any]
) -> Scalar:
    """Apply the weight and the bias, where they are given, to the element at `indices`."""
    result = value if weight is None else value * at(weight, indices)
    return (result if bias is None else result + at(bias, indices)).to(value.dtype)


@op(autocast="float32")
def layer_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Bring the last axes to mean 0 and variance 1, and then apply `weight` and `bias`."""
    axes = _trailing_axes(input, normalized_shape, weight, bias)
    count = math.prod(input.shape[axis] for axis in axes)

    def element(*i: Scalar) -> Scalar:
        return scaled(
            standardized(input[i], reducer_at(input, axes, i), count, eps), weight, bias, i
        )

    return compute(element, input.shape)


@op(autocast="float32")
def rms_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last axes, and then apply `weight`."""
    axes = _trailing_axes(input, normalized_shape, weight)
    epsilon = float(np.finfo(input.dtype.working.numpy).eps) if eps is None else eps

    def element(*i: Scalar) -> Scalar:
        mean_square = reducer_at(input, axes, i)("mean", lambda value: value**2)
        return scaled(input[i] * rsqrt(mean_square + epsilon), weight, None, i)

    return compute(element, input.shape)


def _moments(x: Tensor, axes: Sequence[int], correction: int = 0) -> tuple[Tensor, Tensor]:
    """Compute the mean and variance, with the axes kept, in the type that arithmetic runs in."""
    require_floats(x, "normalisation")
    wide = x.to(x.dtype.working)
    return wide.mean(axes, True), wide.var(axes, keepdim=True, correction=correction)


def _per_channel(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """Shape each parameter to broadcast along axis 1."""
    if x.ndim < 2 or any(p is not None and p.shape != x.shape[1:2] for p in parameters):
        shapes = [p.shape for p in parameters if p is not None]
        raise ShapeError(
            f"parameters of shapes {shapes} do not fit the channels of shape {x.shape}"
        )
    return [None if p is None else p.view(-1, *[1] * (x.ndim - 2)) for p in parameters]


def _normalized(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """All but one product and one sum is done for each channel, so the gradient needs only two sums."""
    centre, scale = mean.detach(), rsqrt(variance.to(x.dtype.working) + eps)
    scale = scale if weight is None else scale * weight
    shift = (centre - mean) * scale  # It carries the mean's gradient, and is zero or NaN.
    shift = where(shift == 0, shift, 0)
    shift = shift if bias is None else shift + bias
    return compute(
        lambda *i: ((x[i] - at(centre, i)) * at(scale, i) + at(shift, i)).to(x.dtype), x.shape
    )


def _normalize_channels(
    x: Tensor,
    axes: Sequence[int],
    running: Sequence[Tensor | None],
    affine: Sequence[Tensor | None],
    from_input: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    """Normalise by the input's own statistics and update the running ones, or by the running ones."""
    mean, variance, weight, bias = _per_channel(x, *running, *affine)
    if not from_input:
        if mean is None or variance is None:
            raise ArgumentError("outside training, running_mean and running_var are needed")
        return _normalized(x, mean.detach(), variance.detach(), eps, weight, bias)
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ShapeError(f"a tensor of shape {x.shape} has only one value per channel to normalise")
    own = _moments(x, axes)
    for average, value, correction in zip(
        (mean, variance), own, (1, count / (count - 1)), strict=True
    ):
        if average is not None and x.numel():
            average.assign(
                average * (1 - momentum) + value.detach().mean(0) * (correction * momentum)
            )
    return _normalized(x, *own, eps, weight, bias)


@op
def batch_norm(
    input: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel over the whole batch.

    In training it uses the batch's statistics, and updates the running ones in place.
    """
    axes = (0, *range(2, input.ndim))
    return _normalize_channels(
        input, axes, (running_mean, running_var), (weight, bias), training, momentum, eps
    )


@op
def instance_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each batch entry by itself."""
    axes = tuple(range(2, input.ndim))
    return _normalize_channels(
        input, axes, (running_mean, running_var), (weight, bias), use_input_stats, momentum, eps
    )


@op(autocast="float32")
def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each batch entry over each of `num_groups` groups of its channels."""
    affine = _per_channel(input, weight, bias)
    if num_groups < 1 or input.shape[1] % num_groups:
        raise ShapeError(f"the channels of shape {input.shape} cannot form {num_groups} groups")
    sizes = (num_groups, input.shape[1] // num_groups)
    x = input.unflatten(1, sizes)
    grouped = (None if p is None else p.unflatten(0, sizes) for p in affine)
    return _normalized(x, *_moments(x, tuple(range(2, x.ndim))), eps, *grouped).flatten(1, 2)


@op
def local_response_norm(
    input: TensorLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide each element by a power of the sum of squares over `size` neighbouring channels."""
    require_floats(input, "normalisation")
    if input.ndim < 3:
        raise ShapeError(
            f"local_response_norm takes (batch, channels, ...), not shape {input.shape}"
        )

    def element(n: Scalar, c: Scalar, *p: Scalar) -> Scalar:
        first = c - size // 2
        energy = sum(
            lambda j: input[n, first + j, *p] ** 2,
            size,
            lambda j: (first + j >= 0) & (first + j < input.shape[1]),
        )
        return input[n, c, *p] * (k + alpha / size * energy) ** -beta

    return compute(element, input.shape)


@op
def instance_layer_norm(
    input: TensorLike, rho: TensorLike, gamma: TensorLike, beta: TensorLike, eps: float = 1e-5
) -> Tensor:
    """Mix instance norm and layer norm, as ILN and AdaILN do (Kim et al., 2019).

    Both use unbiased variances. Each parameter has a value for each channel, or for each batch
    entry and channel.

    Args:
        input: A tensor of shape (batch, channels, ...).
        rho: The share of instance norm. Layer norm has the rest.
        gamma: The scale of the mixture.
        beta: Its shift.

    >>> x = eg.tensor([[[1.0, 2.0, 3.0]]])
    >>> F.instance_layer_norm(x, rho=eg.ones(1), gamma=eg.ones(1), beta=eg.zeros(1))
    tensor([[[-1.,  0.,  1.]]])
    """
    if input.ndim < 3 or any(
        p.shape not in (input.shape[1:2], input.shape[:2]) for p in (rho, gamma, beta)
    ):
        raise ShapeError(
            f"rho, gamma and beta must have the channels, or the batch and channels, of {input.shape}"
        )
    rho, gamma, beta = (p.view(*p.shape, *[1] * (input.ndim - 2)) for p in (rho, gamma, beta))
    instance, layer = (
        _normalized(input, *_moments(input, tuple(range(first, input.ndim)), 1), eps)
        for first in (2, 1)
    )
    return gamma * (rho * instance + (1 - rho) * layer) + beta


@op(autocast="float32")
def normalize(input: TensorLike, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` if that is larger."""
    return input / norm(input, p, dim, True).clamp(min=eps)
