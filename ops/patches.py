"""Operators that move an image's elements between its channels, its patches and its pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..base.errors import ArgumentError, ShapeError
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.tensor import Tensor
from .axes import Sizes, for_each_rank, per_axis
from .creation import zeros
from .padding import all_hold, is_inside, pad
from .selection import scatter


def _patches(
    image: Sequence[int], kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> list[tuple[int, ...]]:
    """The four settings, and then the number of patches, each as a pair for the two axes."""
    given = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    sizes, gaps, margins, steps = (per_axis(value, 2, name) for name, value in given.items())
    if min(*sizes, *gaps, *steps) < 1 or min(margins) < 0:
        raise ArgumentError(f"there are no patches with {given}")
    counts = tuple(
        (image[k] + 2 * margins[k] - gaps[k] * (sizes[k] - 1) - 1) // steps[k] + 1 for k in (0, 1)
    )
    if any(count < 1 for count in counts):
        raise ShapeError(f"an image of {tuple(image)} has no patches with {given}")
    return [sizes, gaps, margins, steps, counts]


@op
def unfold(
    input: TensorLike,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Copy each patch of (batch, channels, height, width) into a column."""
    if input.ndim not in (3, 4):
        raise ShapeError(f"unfold takes an image or a batch of them, not shape {input.shape}")
    sizes, gaps, margins, steps, counts = _patches(
        input.shape[-2:], kernel_size, dilation, padding, stride
    )
    x = pad(input, (margins[1], margins[1], margins[0], margins[0]))
    patches = compute(
        lambda *b, u, v, i, j: x[*b, i * steps[0] + u * gaps[0], j * steps[1] + v * gaps[1]],
        (*input.shape[:-2], *sizes, *counts),
    )
    return patches.flatten(-5, -3).flatten(-2)


@op
def fold(
    input: TensorLike,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Add each column, as `unfold` makes them, to its patch of an image of zeros."""
    image = per_axis(output_size, 2, "output_size")
    sizes, gaps, margins, steps, counts = _patches(image, kernel_size, dilation, padding, stride)
    area = math.prod(sizes)
    if input.ndim not in (2, 3) or input.shape[-2] % area or input.shape[-1] != math.prod(counts):
        raise ShapeError(f"shape {input.shape} does not hold {counts} patches of {sizes}")
    patches = input.view(*input.shape[:-2], input.shape[-2] // area, *sizes, *counts)

    def pixel(*b: Scalar, i: Scalar, j: Scalar) -> Scalar:
        def corner(u: Scalar, v: Scalar) -> tuple[Scalar, Scalar]:
            return i + margins[0] - u * gaps[0], j + margins[1] - v * gaps[1]

        def patch(u: Scalar, v: Scalar) -> list[Scalar]:
            return [k // step for k, step in zip(corner(u, v), steps, strict=True)]

        def exists(u: Scalar, v: Scalar) -> Scalar:
            on_grid = [k % step == 0 for k, step in zip(corner(u, v), steps, strict=True)]
            return all_hold(on_grid) & is_inside(patch(u, v), counts)

        total = reduce("sum", lambda u, v: patches[*b, u, v, *patch(u, v)], sizes, exists)
        return total.to(input.dtype)

    return compute(pixel, (*patches.shape[:-4], *image))


@op
def channel_shuffle(input: TensorLike, groups: int) -> Tensor:
    """Deal the channels of the groups in turn."""
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ShapeError(f"the channels of shape {input.shape} do not make {groups} groups")
    dealt = input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2)
    return dealt.clone().view(input.shape)


@op
def _placed(values: Tensor, positions: Tensor, size: int) -> Tensor:
    return scatter(zeros(*values.shape[:-1], size, dtype=values.dtype), -1, positions, values)


@_placed.gradient
def _(dy: Tensor, y: Tensor, values: Tensor, positions: Tensor, size: int) -> tuple[Tensor, None]:
    """As in PyTorch, each of the windows that share a maximum gets the gradient."""
    return dy.gather(-1, positions), None


def _max_unpool(
    rank: int,
    input: TensorLike,
    indices: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put each maximum back where `max_pool` found it, with zeros elsewhere."""
    if input.ndim - rank not in (1, 2) or input.shape != indices.shape:
        raise ShapeError(f"maxima of shape {input.shape} do not fit indices of {indices.shape}")
    sizes, margins = per_axis(kernel_size, rank, "kernel_size"), per_axis(padding, rank, "padding")
    steps = per_axis(stride or kernel_size, rank, "stride")
    least = [(input.shape[k] - 1) * steps[k] + sizes[k] - 2 * margins[k] for k in range(-rank, 0)]
    image = least if output_size is None else per_axis(output_size[-rank:], rank, "output_size")
    if any(abs(n - usual) >= step for n, usual, step in zip(image, least, steps, strict=True)):
        raise ShapeError(f"an output of {tuple(image)} does not pool to shape {input.shape}")
    filled = _placed(input.flatten(-rank), indices.flatten(-rank), math.prod(image))
    return filled.view(*input.shape[:-rank], *image)


max_unpool1d, max_unpool2d, max_unpool3d = for_each_rank(_max_unpool)
