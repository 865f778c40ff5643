"""Resizing, sampling at coordinates, and pixel shuffle."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import FLOAT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .activations import hardtanh
from .axes import per_axis, with_index
from .padding import is_inside
from .pointwise import abs, floor, maximum, minimum, round, where
from .pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from .reductions import require_floats

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_CUBIC = -0.75


def _add_up(terms: Iterable[Scalar]) -> Scalar:
    return sum(terms, as_scalar(0))


def _clamp_index(index: Scalar, low: int, high: int) -> Scalar:
    return minimum(maximum(index.to(INT64), low), high)


def _cubic_weight(distance: Scalar, is_near: bool) -> Scalar:
    """Evaluate Keys's cubic kernel at a distance of up to 1 if `is_near`, and else of 1 to 2."""
    if is_near:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC


def _resize_axis(
    x: Tensor, axis: int, count: int, scale: float, mode: str, align_corners: bool
) -> Tensor:
    """Resample one axis to `count` elements. `scale` is the distance between the new samples."""
    size = x.shape[axis]

    def element(*i: Scalar) -> Scalar:
        def sample(index: Scalar) -> Scalar:
            return x[with_index(i, axis, _clamp_index(index, 0, size - 1))]

        t = i[axis]
        if mode.startswith("nearest"):
            if count % size == 0 and scale == size / count:
                return sample(t // (count // size))
            return sample((t.to(FLOAT32) + (0.5 if mode == "nearest-exact" else 0)) * scale)
        t = t.to(x.dtype)
        source = t * ((size - 1) / max(count - 1, 1)) if align_corners else (t + 0.5) * scale - 0.5
        source = source if mode == "bicubic" else maximum(source, 0)
        low = floor(source)
        if mode == "bicubic":
            return _add_up(
                sample(low + k) * _cubic_weight(abs(source - low - k), k in (0, 1))
                for k in range(-1, 3)
            )
        return sample(low) * (1 - (source - low)) + sample(low + 1) * (source - low)

    return compute(element, with_index(x.shape, axis, count))


def _scaled(size: int, factor: float) -> int:
    """In whole numbers where a float's product is exact, so that a size that changes stays open."""
    numerator, denominator = factor.as_integer_ratio() if math.isfinite(factor) else (0, 1)
    return size * numerator // denominator if denominator <= 256 else math.floor(size * factor)


def _sizes_that_set_the_scale(mode: str, old: int, new: Sequence[int]) -> tuple[int, ...]:
    """List the new sizes for which PyTorch takes the scale from the size, not from `scale_factor`."""
    if mode == "nearest" and len(new) == 2 and sum(new) <= 128:
        return old, 2 * old
    return (old,) if mode.endswith("linear") else ()


@op
def interpolate(
    input: TensorLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the axes after batch and channel. Unlike PyTorch's, it has no `antialias`."""
    rank = input.ndim - 2
    if mode not in ("nearest", "nearest-exact", "area", *_RANKS):
        raise ArgumentError(
            f"there is no mode {mode!r}; use nearest, nearest-exact, area, {', '.join(_RANKS)}"
        )
    if not 1 <= rank <= 3 or _RANKS.get(mode, rank) != rank:
        raise ShapeError(f"mode {mode!r} does not fit a tensor of shape {input.shape}")
    if (size is None) == (scale_factor is None) or (
        align_corners is not None and mode not in _RANKS
    ):
        raise ArgumentError(
            "give one of size and scale_factor, and align_corners only with a linear or cubic mode"
        )
    factors = [
        float(f)
        for f in (
            scale_factor if isinstance(scale_factor, Sequence) else [scale_factor or 0] * rank
        )
    ]
    old = input.shape[2:]
    new = per_axis(
        size if size is not None else [_scaled(n, f) for n, f in zip(old, factors, strict=False)],
        rank,
        "size",
    )
    if any(n < 1 for n in (*old, *new)) or len(factors) != rank:
        raise ShapeError(f"cannot resize {old} to {new}")
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](input, new)
    if mode in _RANKS:
        require_floats(input, f"{mode} interpolation")
    x = input.to(input.dtype.working)
    for axis in reversed(range(rank)):
        scale = (
            old[axis] / new[axis]
            if size is not None or recompute_scale_factor
            else 1 / factors[axis]
        )
        if new[axis] in _sizes_that_set_the_scale(mode, old[axis], new):
            scale = old[axis] / new[axis]
        x = _resize_axis(x, axis + 2, new[axis], scale, mode, bool(align_corners))
    return x.to(input.dtype)


def _source_position(
    coordinate: Scalar, size: int, padding_mode: str, align_corners: bool
) -> Scalar:
    """Turn a coordinate that runs from -1 to 1 across the axis into a position in elements."""
    start, span = (0, size - 1) if align_corners else (-0.5, size)
    place = (coordinate + 1) * (span / 2) + start
    if padding_mode == "reflection" and span:
        offset = abs(place - start) % (2 * span)
        place = where(offset <= span, offset, 2 * span - offset) + start
    # Unlike `clamp`, `hardtanh` passes no gradient on the border itself, which matches PyTorch.
    return place if padding_mode == "zeros" else hardtanh(place, 0, size - 1)


@op
def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample an image or a volume at the grid's coordinates, which name the last axis first.

    Unlike PyTorch's, it has no "bicubic" mode.
    """
    sizes = input.shape[2:]
    if (
        len(sizes) not in (2, 3)
        or grid.ndim != input.ndim
        or (grid.shape[0], grid.shape[-1]) != (input.shape[0], len(sizes))
    ):
        raise ShapeError(
            f"a grid of shape {grid.shape} does not fit an input of shape {input.shape}"
        )
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border", "reflection"):
        raise ArgumentError(
            f"use bilinear or nearest with zeros, border or reflection, not {mode!r} with {padding_mode!r}"
        )

    def element(n: Scalar, c: Scalar, *p: Scalar) -> Scalar:
        def sample(corner: Sequence[Any]) -> Scalar:
            at = [_clamp_index(k, -1, size) for k, size in zip(corner, sizes, strict=True)]
            return where(is_inside(at, sizes), input[n, c, *at], 0)

        point = [
            _source_position(
                grid[n, *p, len(sizes) - 1 - axis], size, padding_mode, bool(align_corners)
            )
            for axis, size in enumerate(sizes)
        ]
        if mode == "nearest":
            return sample([round(k) for k in point])
        sides = [((floor(k), 1 - (k - floor(k))), (floor(k) + 1, k - floor(k))) for k in point]
        return _add_up(
            sample([k for k, _ in corner]) * math.prod(weight for _, weight in corner)
            for corner in itertools.product(*sides)
        )

    return compute(element, (*input.shape[:2], *grid.shape[1:-1]))


@op
def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """Trade channels for pixels: (..., c * r * r, h, w) becomes (..., c, h * r, w * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ShapeError(
            f"the channels of shape {input.shape} cannot be spread over {r} x {r} pixels"
        )
    *batch, channels, height, width = input.shape
    return compute(
        lambda *b, c, h, w: input[*b, (c * r + h % r) * r + w % r, h // r, w // r],
        (*batch, channels // (r * r), height * r, width * r),
    )


@op
def pixel_unshuffle(input: TensorLike, downscale_factor: int) -> Tensor:
    """Trade pixels for channels: (..., c, h * r, w * r) becomes (..., c * r * r, h, w)."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(
            f"the pixels of shape {input.shape} cannot be gathered {r} x {r} at a time"
        )
    *batch, channels, height, width = input.shape
    return compute(
        lambda *b, c, h, w: input[*b, c // (r * r), h * r + c // r % r, w * r + c % r],
        (*batch, channels * r * r, height // r, width // r),
    )


@op(autocast="float32")
def affine_grid(
    theta: TensorLike, size: Sequence[int], align_corners: bool | None = None
) -> Tensor:
    """Make the grid with which `grid_sample` applies a batch of affine maps to images of this size."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(f"maps of shape {theta.shape} do not fit images of size {tuple(size)}")

    def coordinate(k: Scalar, length: int) -> Scalar:
        span = max(length - 1, 1) if align_corners else length
        return (2 * k - (length - 1)).to(theta.dtype.working) / span

    def element(n: Scalar, *place: Scalar, axis: Scalar) -> Scalar:
        point = map(coordinate, place[::-1], size[::-1])
        terms = (theta[n, axis, k] * x for k, x in enumerate(point))
        return sum(terms, theta[n, axis, rank]).to(theta.dtype)

    return compute(element, (size[0], *size[2:], rank))
