"""Statistics of a tensor's elements, made of reductions and sorts."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, overload

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import INT64
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import TensorLike
from ..tracing.tensor import Tensor, tensor
from .axes import Dims, Sizes, axis_of, sizes_of
from .creation import full, zeros_like
from .pointwise import lerp, where
from .reductions import amax, amin, mean, require_floats, std, sum, var
from .selection import take_along
from .signatures import Extremes
from .sorting import argsort, sort
from .views import movedim, with_rank

_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


class Range(NamedTuple):
    """What `aminmax` finds."""

    min: Tensor
    max: Tensor


@op
def aminmax(input: TensorLike, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """Take both the smallest and the largest element along `dim`."""
    return Range(amin(input, dim, keepdim), amax(input, dim, keepdim))


@op
def var_mean(
    input: TensorLike,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute both `var` and `mean` along `dim`."""
    spread = var(input, dim, unbiased, keepdim, correction=correction)
    return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@op
def std_mean(
    input: TensorLike,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute both `std` and `mean` along `dim`."""
    spread = std(input, dim, unbiased, keepdim, correction=correction)
    return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@op
def nansum(
    input: TensorLike, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    """Add up the elements along `dim` that are not NaN."""
    return sum(where(input.isnan(), zeros_like(input), input), dim, keepdim, dtype=dtype)


@op
def nanmean(
    input: TensorLike, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    """Average the elements along `dim` that are not NaN."""
    x = input.to(dtype=dtype)
    require_floats(x, "nanmean")
    total = nansum(x, dim, keepdim, dtype=x.dtype.working)
    return (total / sum(~x.isnan(), dim, keepdim)).to(x.dtype)


@op
def sum_to_size(input: TensorLike, *size: Sizes) -> Tensor:
    """Add up the axes along which a tensor of this size would broadcast to the input's shape."""
    shape = sizes_of(size)
    padded = (1,) * (input.ndim - len(shape)) + shape
    pairs = list(zip(padded, input.shape, strict=False))
    if len(shape) > input.ndim or any(n not in (own, 1) for n, own in pairs):
        raise ShapeError(f"the shape {shape} does not broadcast to {input.shape}")
    axes = [k for k, (n, own) in enumerate(pairs) if n != own or k < input.ndim - len(shape)]
    return sum(input, axes).view(shape) if axes or not shape else input


def msort(input: TensorLike) -> Tensor:
    """Sort along the first axis."""
    return sort(input, 0).values


def _ranked(x: Tensor, dim: int, keepdim: bool, ranks: Tensor) -> Extremes:
    """The elements that a sort along `dim` would put at `ranks`."""
    axis = axis_of(dim, x.ndim)
    if x.ndim and not x.shape[axis]:
        raise ShapeError(f"axis {dim} of shape {x.shape} has no elements to choose from")
    positions = take_along(argsort(x, axis), ranks, axis)
    found = take_along(x, positions, axis), positions
    return Extremes(*(y if keepdim else y.squeeze(axis) for y in found))


@op
def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        if not x.numel():
            return full((), math.nan).to(x.dtype)
        middle = _median(x.detach().flatten(), 0, False, skips_nan).values
        if not x.dtype.is_floating_point:
            return middle
        # Elements that tie share the gradient, as they do that of a maximum.
        return amax(where((x == middle) | (x.isnan() & middle.isnan()), x, -math.inf))
    length, numbers = x.shape[axis_of(dim, x.ndim)] if x.ndim else 1, sum(~x.isnan(), dim, True)
    ranks = (numbers - 1).clamp(min=0) // 2
    # NaN sorts last, so the first of them follows the numbers.
    return _ranked(x, dim, keepdim, ranks if skips_nan else where(numbers < length, numbers, ranks))


@overload
def median(input: TensorLike) -> Tensor: ...
@overload
def median(input: TensorLike, dim: int, keepdim: bool = False) -> Extremes: ...
def median(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor | Extremes:
    """Take the middle element, or the lower of two. With a `dim`, it also returns their positions."""
    found: Tensor | Extremes = _median(input, dim, keepdim, False)
    return found


@overload
def nanmedian(input: TensorLike) -> Tensor: ...
@overload
def nanmedian(input: TensorLike, dim: int, keepdim: bool = False) -> Extremes: ...
def nanmedian(
    input: TensorLike, dim: int | None = None, keepdim: bool = False
) -> Tensor | Extremes:
    """Take the `median` of the elements that are not NaN."""
    found: Tensor | Extremes = _median(input, dim, keepdim, True)
    return found


def _quantile(
    x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool
) -> Tensor:
    require_floats(x, "a quantile")
    if interpolation not in _INTERPOLATIONS:
        raise ArgumentError(f"interpolation must be one of {', '.join(_INTERPOLATIONS)}")
    shares = q if isinstance(q, Tensor) else tensor(q, x.dtype.working)
    if shares.ndim > 1 or not x.numel():
        raise ShapeError(f"there are no quantiles of shape {shares.shape} of shape {x.shape}")
    require((shares >= 0) & (shares <= 1), "a quantile must be between 0 and 1")
    rows = sort(x.flatten() if dim is None else movedim(with_rank(x, 1), dim, -1)).values
    last, numbers = rows.shape[-1] - 1, sum(~rows.isnan(), -1, True)
    ranks = with_rank(shares, 1).to(x.dtype.working) * (numbers - 1).clamp(min=0)
    ranks = ranks if skips_nan else where(numbers <= last, last, ranks)

    def at(places: Tensor) -> Tensor:
        return take_along(rows, places.to(INT64).clamp(max=last), rows.ndim - 1)

    if interpolation in ("linear", "midpoint"):
        weight = ranks - ranks.floor() if interpolation == "linear" else 0.5
        found = lerp(at(ranks.floor()), at(ranks.ceil()), weight).to(x.dtype)
    else:
        found = at({"lower": ranks.floor, "higher": ranks.ceil}.get(interpolation, ranks.round)())
    shape = amax(x, dim, keepdim).shape
    return movedim(found, -1, 0).reshape((*shares.shape, *shape))


@op
def quantile(
    input: TensorLike,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Find the value that a share `q` of the elements along `dim` lie below. A vector `q` adds an axis."""
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


@op
def nanquantile(
    input: TensorLike,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Find the `quantile` of the elements that are not NaN."""
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=True)


@op
def cov(
    input: TensorLike,
    *,
    correction: int = 1,
    fweights: TensorLike | None = None,
    aweights: TensorLike | None = None,
) -> Tensor:
    """Estimate the covariance of variables, which are rows, from observations, which are columns.

    `fweights` says how often each was made, and `aweights` how much each counts.
    """
    if input.ndim > 2:
        raise ShapeError(f"cov takes at most a matrix, not shape {input.shape}")
    dtype = (input * 1.0).dtype
    x = with_rank(input, 2).to(dtype.working)
    weights = x.new_ones(x.shape[1])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given.to(x.dtype)
    total = sum(weights)
    centred = x - sum(x * weights, 1, True) / total
    lost = correction if aweights is None else correction * sum(weights * aweights) / total
    products: Tensor = centred @ (centred * weights).t()
    return (products / (total - lost).clamp(min=0)).squeeze().to(dtype)


@op
def corrcoef(input: TensorLike) -> Tensor:
    """Compute the correlation of each pair of rows."""
    dtype = (input * 1.0).dtype
    c = cov(input.to(dtype.working))
    if not c.ndim:
        return (c / c).to(dtype)
    deviations = c.diagonal().sqrt()
    return (c / deviations[:, None] / deviations).clamp(-1, 1).to(dtype)
