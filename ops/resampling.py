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
from ..tracing.notation import TensorLike, compute, reduce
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


def _cubic_weight(distance: Scalar, is_near: bool, slope: float = _CUBIC) -> Scalar:
    """Evaluate Keys's cubic kernel at a distance of up to 1 if `is_near`, and else of 1 to 2."""
    if is_near:
        return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * slope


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


def _filter_axis(x: Tensor, axis: int, count: int, scale: float, is_cubic: bool) -> Tensor:
    """Resample one axis with a kernel that widens as the new samples move apart."""
    size, width = x.shape[axis], max(scale, 1.0)
    reach = width * (2 if is_cubic else 1)

    def place(t: Scalar, k: Scalar) -> Scalar:
        return floor((t.to(x.dtype) + 0.5) * scale - reach + 0.5).to(INT64) + k

    def weight(t: Scalar, k: Scalar) -> Scalar:
        distance = abs(place(t, k) + 0.5 - (t.to(x.dtype) + 0.5) * scale) / width
        near, far = (_cubic_weight(distance, is_near, -0.5) for is_near in (True, False))
        cubic = where(distance < 1, near, where(distance < 2, far, 0))
        kernel = cubic if is_cubic else maximum(1 - distance, 0)
        return where(is_inside([place(t, k)], [size]), kernel, 0).to(x.dtype)

    weights = compute(weight, (count, 2 * math.ceil(reach) + 1))
    shares = weights / weights.sum(1, True)

    def element(*i: Scalar) -> Scalar:
        def term(k: Scalar) -> Scalar:
            sample = x[with_index(i, axis, _clamp_index(place(i[axis], k), 0, size - 1))]
            return where(shares[i[axis], k] == 0, 0, shares[i[axis], k] * sample)

        return reduce("sum", term, shares.shape[1])

    return compute(element, with_index(x.shape, axis, count))


def antialiased(
    images: Tensor,
    size: Sequence[int],
    factors: Sequence[float | None],
    is_cubic: bool,
    align_corners: bool,
) -> Tensor:
    """Resize as Pillow does. A factor, where there is one, sets the distance between the samples."""
    require_floats(images, "antialiasing")
    x = images.to(images.dtype.working)
    for axis in (3, 2):
        old, new, factor = int(x.shape[axis]), int(size[axis - 2]), factors[axis - 2]
        scale = 1 / factor if factor else old / new
        if align_corners:
            scale = (old - 1) / (new - 1) if new > 1 else 0.0
        x = x if new == old else _filter_axis(x, axis, new, scale, is_cubic)
    return x.to(images.dtype)


def _source_position(coordinate: Scalar, size: int, align_corners: bool) -> Scalar:
    """Turn a coordinate that runs from -1 to 1 across the axis into a position in elements."""
    start, span = (0, size - 1) if align_corners else (-0.5, size)
    return (coordinate + 1) * (span / 2) + start


def _padded_position(place: Scalar, size: int, padding_mode: str, align_corners: bool) -> Scalar:
    """Find the position whose value the padding repeats at `place`."""
    start, span = (0, size - 1) if align_corners else (-0.5, size)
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
    """Sample an image or a volume at the grid's coordinates, which name the last axis first."""
    sizes = input.shape[2:]
    if (
        len(sizes) not in (2, 3)
        or grid.ndim != input.ndim
        or (grid.shape[0], grid.shape[-1]) != (input.shape[0], len(sizes))
    ):
        raise ShapeError(
            f"a grid of shape {grid.shape} does not fit an input of shape {input.shape}"
        )
    modes = ("bilinear", "nearest", "bicubic") if len(sizes) == 2 else ("bilinear", "nearest")
    if mode not in modes or padding_mode not in ("zeros", "border", "reflection"):
        raise ArgumentError(
            f"use {' or '.join(modes)} with zeros, border or reflection, not {mode!r} with {padding_mode!r}"
        )

    def padded(place: Scalar, size: int) -> Scalar:
        return _padded_position(place, size, padding_mode, bool(align_corners))

    def taps(place: Scalar, size: int) -> list[tuple[Scalar, Scalar]]:
        """The positions that are read along one axis, and their weights."""
        if mode == "bilinear":
            low = floor(place := padded(place, size))
            return [(low, 1 - (place - low)), (low + 1, place - low)]
        low = floor(place)
        distances = (place - low + 1, place - low, 1 - (place - low), 2 - (place - low))
        return [
            (padded(low + k, size), _cubic_weight(distance, k in (0, 1)))
            for k, distance in enumerate(distances, -1)
        ]

    def element(n: Scalar, c: Scalar, *p: Scalar) -> Scalar:
        def sample(corner: Sequence[Any]) -> Scalar:
            at = [_clamp_index(k, -1, size) for k, size in zip(corner, sizes, strict=True)]
            return where(is_inside(at, sizes), input[n, c, *at], 0)

        point = [
            _source_position(grid[n, *p, len(sizes) - 1 - axis], size, bool(align_corners))
            for axis, size in enumerate(sizes)
        ]
        if mode == "nearest":
            return sample([round(k) for k in map(padded, point, sizes)])
        return _add_up(
            sample([k for k, _ in corner]) * math.prod(weight for _, weight in corner)
            for corner in itertools.product(*map(taps, point, sizes))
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
