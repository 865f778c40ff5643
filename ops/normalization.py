"""Normalisation layers. Variances take two passes, so a large mean costs no accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dsl.errors import ShapeError
from ..runtime.function import op
from ..runtime.notation import compute
from ..runtime.tensor import Tensor
from .axes import at, sizes_of
from .pointwise import rsqrt
from .reductions import Reducer, reducer_at, require_floats


def _trailing_axes(x: Tensor, normalized_shape: Any, *parameters: Tensor | None) -> range:
    shape = sizes_of([normalized_shape])
    require_floats(x, "normalisation")
    for actual in (x.shape[-len(shape) :], *(p.shape for p in parameters if p is not None)):
        if actual != shape:
            raise ShapeError(
                f"normalized_shape is {shape}, but the input ends in, or a parameter has, shape {actual}"
            )
    return range(x.ndim - len(shape), x.ndim)


def standardized(value: Any, reducer: Reducer, eps: float) -> Any:
    mean = reducer("mean")
    return (value - mean) * rsqrt(reducer("mean", lambda other: (other - mean) ** 2) + eps)


def scaled(value: Any, weight: Tensor | None, bias: Tensor | None, indices: Sequence[Any]) -> Any:
    result = value if weight is None else value * at(weight, indices)
    return (result if bias is None else result + at(bias, indices)).to(value.dtype)


@op
def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    axes = _trailing_axes(input, normalized_shape, weight, bias)
    return compute(
        lambda *i: scaled(standardized(input[i], reducer_at(input, axes, i), eps), weight, bias, i),
        input.shape,
    )


@op
def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    axes = _trailing_axes(input, normalized_shape, weight)
    epsilon = float(np.finfo(input.dtype.working.numpy).eps) if eps is None else eps

    def element(*i: Any) -> Any:
        mean_square = reducer_at(input, axes, i)("mean", lambda value: value**2)
        return scaled(input[i] * rsqrt(mean_square + epsilon), weight, None, i)

    return compute(element, input.shape)
