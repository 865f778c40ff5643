"""Fills parameters in place."""

from __future__ import annotations

import math

from ..base.errors import ArgumentError, ShapeError
from ..ops import cholesky, eye, normal_, randn, solve_triangular, trunc_normal_, uniform_
from ..ops.sampling import filling
from ..tracing.random import Generator
from ..tracing.tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_UNIFORM_BOUND = math.sqrt(3)  # for a variance of one


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill a tensor with `val`."""
    return tensor.assign(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill a tensor with zeros."""
    return tensor.assign(0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill a tensor with ones."""
    return tensor.assign(1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on its diagonal, and zeros elsewhere."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ fills a matrix, not shape {tensor.shape}")
    return tensor.assign(eye(*tensor.shape, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill a convolution's weights so that it passes on as many of each group's channels as it can."""
    if tensor.ndim not in (3, 4, 5) or groups < 1 or tensor.shape[0] % groups:
        raise ShapeError(f"shape {tensor.shape} is not that of a convolution with {groups} groups")
    outputs, inputs, *window = tensor.shape
    centre = tensor.assign(0)[:, :, *(size // 2 for size in window)]
    centre.assign(eye(outputs // groups, inputs, device=tensor.device).repeat(groups, 1))
    return tensor


@filling
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fill with `gain` times a random matrix of orthonormal rows, or if those are too many, columns."""
    if tensor.ndim < 2:
        raise ShapeError(f"a tensor of shape {tensor.shape} has no rows and columns")
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    x = randn(min(rows, columns), max(rows, columns), generator=generator, dtype="float64")
    # Gram-Schmidt by a Cholesky factor loses digits to a poor condition, which a second pass restores.
    for _ in range(2):
        x = solve_triangular(cholesky(x @ x.t()), x, upper=False)
    return tensor.assign(gain * (x.t() if rows > columns else x).reshape(tensor.shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Give the factor on initial weights that makes up for a nonlinearity's loss of variance."""
    slope = 0.01 if param is None else param
    gains = {
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
        "selu": 3 / 4,
    }
    if nonlinearity not in (*gains, "linear", "sigmoid") and not nonlinearity.startswith("conv"):
        raise ArgumentError(f"there is no gain for {nonlinearity!r}")
    return gains.get(nonlinearity, 1.0)


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"a tensor of shape {tensor.shape} has no fan in and fan out")
    taps = math.prod(tensor.shape[2:])
    return {"fan_in": max(tensor.shape[1] * taps, 1), "fan_out": max(tensor.shape[0] * taps, 1)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ArgumentError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill with normal draws whose variance is `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill with uniform draws whose variance is `2 * gain**2 / (fan_in + fan_out)`."""
    bound = _UNIFORM_BOUND * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Fill with normal draws whose variance is the nonlinearity's squared gain over the fan."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Fill with uniform draws whose variance is the nonlinearity's squared gain over the fan."""
    bound = _UNIFORM_BOUND * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)
