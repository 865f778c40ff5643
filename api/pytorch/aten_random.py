"""ATen's random operators. They draw from our generator, and pass no gradient through a draw."""

from __future__ import annotations

from functools import partial
from typing import Any

from .. import ops
from ..dsl.ir.dtypes import BOOL, INT64, DType
from ..ops import creation, sampling
from ..ops.activations import require_probability
from ..tracing.tensor import Tensor
from .table import Function, Table

_SAME = "bernoulli multinomial normal rand rand_like randint randint_like randn randn_like randperm"
OPERATORS = Table({name: getattr(ops, name) for name in _SAME.split()})
_implements = OPERATORS.implements
_SELU_FLOOR = -1.7580993408473766  # what alpha dropout puts in place of an element
_DIGITS = {DType.float16: 11, DType.bfloat16: 8, DType.float32: 24, DType.float64: 53}


def _filled(fill: Function, like: Tensor, *settings: Any) -> Any:
    return fill(ops.zeros_like(like), *settings)


OPERATORS |= {
    "uniform": partial(_filled, creation.uniform_),
    "normal_functional": partial(_filled, creation.normal_),
    "cauchy": partial(_filled, sampling.cauchy_),
    "exponential": partial(_filled, sampling.exponential_),
    "geometric": partial(_filled, sampling.geometric_),
    "log_normal": partial(_filled, sampling.log_normal_),
}


@_implements("random")
def _random(like: Tensor, *bounds: int | None) -> Tensor:
    """With no upper bound, it draws up to where the dtype stops holding every integer."""
    low, high = (0, *(bounds or [None]))[-2:]
    if high is None:
        dtype = like.dtype
        most = 2 ** _DIGITS[dtype] if dtype in _DIGITS else 1 if dtype is BOOL else dtype.limits[1]
        high = min(most + 1, INT64.limits[1])
    return ops.randint(low, high, like.shape, dtype=like.dtype)


def _dropping(drop: Function, x: Tensor, p: float, train: bool) -> Any:
    """When it is idle, ATen's gives the tensor itself."""
    require_probability(p)
    return drop(x, p, True) if train and p else x


def _alpha_dropout_of_channels(x: Tensor, p: float, _: bool) -> Any:
    if p == 1:
        return x * 0
    channels = ops.zeros(*x.shape[:2], *[1] * (x.ndim - 2), dtype=x.dtype.working)
    kept, scale = ops.bernoulli(channels, 1 - p), ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    return ((x * kept + _SELU_FLOOR * (1 - kept - p)) * scale).to(x.dtype)


OPERATORS |= {
    "dropout": partial(_dropping, ops.dropout),
    "feature_dropout": partial(_dropping, ops.dropout2d),
    "alpha_dropout": partial(_dropping, ops.alpha_dropout),
    "feature_alpha_dropout": partial(_dropping, _alpha_dropout_of_channels),
}


@_implements("native_dropout")
def _dropout_with_mask(x: Tensor, p: float, train: bool | None) -> Any:
    factors = ops.dropout(ops.ones_like(x, dtype=x.dtype.working), p, train is not False)
    return (x * factors).to(x.dtype), factors != 0


@_implements("rrelu_with_noise_functional")
def _rrelu_with_slopes(
    x: Tensor,
    slopes: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    _: None = None,
) -> Any:
    if not training:
        return ops.leaky_relu(x, (lower + upper) / 2), slopes
    slopes = ops.where(x <= 0, _filled(creation.uniform_, x, lower, upper), 1)
    return x * slopes, slopes


@_implements("rrelu")
def _rrelu(x: Tensor, *settings: Any) -> Any:
    return _rrelu_with_slopes(x, None, *settings)[0]
