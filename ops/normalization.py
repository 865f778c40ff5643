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
from .pointwise import rsqrt
from .reductions import Reducer, norm, reducer_at, require_floats, sum


def _trailing_axes(x: Tensor, normalized_shape: Sizes, *parameters: Tensor | None) -> range:
    shape = sizes_of([normalized_shape])
    require_floats(x, "normalisation")
    for actual in (x.shape[-len(shape) :], *(p.shape for p in parameters if p is not None)):
        if actual != shape:
            raise ShapeError(
                f"normalized_shape is {shape}, but the input ends in, or a parameter has, shape {actual}"
            )
    return range(x.ndim - len(shape), x.ndim)


def standardized(value: Scalar, reducer: Reducer, eps: float) -> Scalar:
    mean = reducer("mean")
    return (value - mean) * rsqrt(reducer("mean", lambda other: (other - mean) ** 2) + eps)


def scaled(
    value: Scalar, weight: Tensor | None, bias: Tensor | None, indices: Sequence[Any]
) -> Scalar:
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
    axes = _trailing_axes(input, normalized_shape, weight, bias)
    return compute(
        lambda *i: scaled(standardized(input[i], reducer_at(input, axes, i), eps), weight, bias, i),
        input.shape,
    )


@op(autocast="float32")
def rms_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    axes = _trailing_axes(input, normalized_shape, weight)
    epsilon = float(np.finfo(input.dtype.working.numpy).eps) if eps is None else eps

    def element(*i: Scalar) -> Scalar:
        mean_square = reducer_at(input, axes, i)("mean", lambda value: value**2)
        return scaled(input[i] * rsqrt(mean_square + epsilon), weight, None, i)

    return compute(element, input.shape)


def _moments(x: Tensor, axes: Sequence[int], correction: int = 0) -> tuple[Tensor, Tensor]:
    """The mean and variance, with the axes kept, in the type that arithmetic runs in."""
    require_floats(x, "normalisation")
    wide = x.to(x.dtype.working)
    return wide.mean(axes, True), wide.var(axes, keepdim=True, correction=correction)


def _per_channel(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """Each parameter, shaped to broadcast along axis 1."""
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
    return compute(
        lambda *i: scaled((x[i] - at(mean, i)) * rsqrt(at(variance, i) + eps), weight, bias, i).to(
            x.dtype
        ),
        x.shape,
    )


def _with_statistics(
    x: Tensor,
    axes: Sequence[int],
    running: Sequence[Tensor | None],
    affine: Sequence[Tensor | None],
    from_input: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    """Normalise by the input's own statistics, and update the running ones; or else by those."""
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
    axes = (0, *range(2, input.ndim))
    return _with_statistics(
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
    axes = tuple(range(2, input.ndim))
    return _with_statistics(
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
    """ILN and AdaILN (Kim et al., 2019): instance and layer norm, with unbiased variances, mixed by `rho`.

    Each parameter has a value per channel, or per batch entry and channel.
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
    return input / norm(input, p, dim, True).clamp(min=eps)
