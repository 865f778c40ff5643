"""Operators that lay the elements of a tensor out in a larger one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, scatter_add
from ..tracing.tensor import Tensor, as_tensor
from .axes import Sizes, axis_of, per_axis, sizes_of, with_index
from .creation import zeros
from .cumulative import cumsum
from .pointwise import abs, maximum, minimum, where
from .selection import index_select

# Each mode maps a position beyond the ends of an axis to the one whose element it repeats.
_FOLDS = {
    "reflect": lambda p, size: size - 1 - abs(size - 1 - abs(p)),
    "replicate": lambda p, size: minimum(maximum(p, 0), size - 1),
    "circular": lambda p, size: p % size,
}


def all_hold(conditions: Sequence[Any]) -> Scalar:
    """Join conditions with `&`. With none, the result is true."""
    return reduce(operator.and_, conditions, as_scalar(True))


def is_inside(positions: Sequence[Any], sizes: Sequence[int]) -> Scalar:
    """Test whether a position lies within a tensor of these sizes."""
    return all_hold([(p >= 0) & (p < size) for p, size in zip(positions, sizes, strict=True)])


@op
def pad(
    input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Extend the last axes, or with negative sizes cut them.

    `pad` has a pair (before, after) for each of them, starting from the very last.
    """
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ShapeError(
            f"{list(pad)} is not a pair of sizes for each of some axes of shape {input.shape}"
        )
    if mode not in ("constant", *_FOLDS) or (mode != "constant" and value):
        raise ArgumentError(
            f"mode must be 'constant', or with no value one of {', '.join(_FOLDS)}, not {mode!r}"
        )
    # Cut first, so that the elements that are cut off do not wrap around.
    if mode == "circular" and min(pad, default=0) < 0:
        input, pad = _pad(input, [min(n, 0) for n in pad]), [max(n, 0) for n in pad]
    margins = [(0, 0)] * (input.ndim - len(pad) // 2) + list(
        zip(pad[-2::-2], pad[::-2], strict=True)
    )
    shape = [size + sum(margin) for size, margin in zip(input.shape, margins, strict=True)]
    for size, margin, result in zip(input.shape, margins, shape, strict=True):
        most = {"reflect": size - 1, "circular": size, "replicate": size and result}.get(mode)
        if result < 0 or (most is not None and any(margin) and max(margin) > most):
            raise ShapeError(
                f"an axis of size {size} cannot be padded by {margin} in mode {mode!r}"
            )

    def element(*i: Scalar) -> Scalar:
        at = [k - margin[0] for k, margin in zip(i, margins, strict=True)]
        if mode == "constant":
            return where(
                is_inside(at, input.shape),
                input[*at],
                as_scalar(0 if value is None else value).to(input.dtype),
            )
        triples = zip(at, input.shape, margins, strict=True)
        return input[*(_FOLDS[mode](p, size) if any(margin) else p for p, size, margin in triples)]

    return compute(element, shape)


# Inside `pad`, its parameter of the same name hides the function.
_pad = pad


@op
def dilate(input: TensorLike, dilation: int | Sequence[int]) -> Tensor:
    """Spread the elements apart, with zeros between them.

    Args:
        dilation: The new distance between neighbours: one for all axes, or one for each of the last.

    >>> eg.dilate(eg.tensor([1.0, 2.0, 3.0]), 2).tolist()
    [1.0, 0.0, 2.0, 0.0, 3.0]
    """
    steps = sizes_of([dilation]) if isinstance(dilation, Sequence) else (dilation,) * input.ndim
    if len(steps) > input.ndim or min(steps, default=1) < 1:
        raise ArgumentError(f"dilation {dilation} does not fit a tensor of shape {input.shape}")
    steps = (1,) * (input.ndim - len(steps)) + steps

    def element(*i: Scalar) -> Scalar:
        pairs = list(zip(i, steps, strict=True))
        is_kept = all_hold([k % step == 0 for k, step in pairs])
        return where(
            is_kept, input[*(k // step for k, step in pairs)], as_scalar(0).to(input.dtype)
        )

    return compute(
        element, [n and (n - 1) * step + 1 for n, step in zip(input.shape, steps, strict=True)]
    )


@op
def repeat(input: TensorLike, *repeats: Sizes) -> Tensor:
    """Lay copies of the tensor side by side, so many along each axis, as PyTorch's method does.

    >>> eg.repeat(eg.tensor([1, 2]), 2, 2).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    counts = sizes_of(repeats)
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise ShapeError(f"a tensor of shape {input.shape} cannot be repeated {counts} times")
    x = input.view(*[1] * (len(counts) - input.ndim), *input.shape)
    shape = [n * count for n, count in zip(x.shape, counts, strict=True)]
    return compute(lambda *i: x[*(k % max(n, 1) for k, n in zip(i, x.shape, strict=True))], shape)


def tile(input: TensorLike, dims: Sequence[int]) -> Tensor:
    """Lay copies of the tensor side by side, as `repeat` does; `dims` may leave out leading axes."""
    return repeat(input, (1,) * (input.ndim - len(dims)) + tuple(dims))


@op
def roll(
    input: TensorLike, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Tensor:
    """Shift the elements along `dims`; those that leave at one end come back at the other."""
    if dims is None or dims in ((), []):
        return roll(input.flatten(), shifts, 0).view(input.shape)
    axes = [axis_of(dim, input.ndim) for dim in sizes_of([dims])]
    moves = list(zip(axes, per_axis(shifts, len(axes), "shifts"), strict=True))
    totals = [sum(shift for moved, shift in moves if moved == axis) for axis in range(input.ndim)]
    return compute(
        lambda *i: input[
            *((k - s) % max(n, 1) for k, s, n in zip(i, totals, input.shape, strict=True))
        ],
        input.shape,
    )


@op
def _repeat_each(x: Tensor, repeats: int | Tensor, axis: int, size: int) -> Tensor:
    if not isinstance(repeats, Tensor):
        return compute(
            lambda *i: x[with_index(i, axis, i[axis] // max(repeats, 1))],
            with_index(x.shape, axis, size),
        )
    # The source position is the number of runs that have ended so far. Counts that do not add up
    # to `size` fail a bounds check.
    ends = cumsum(repeats.expand(x.shape[axis]), 0)
    steps = scatter_add(zeros(size + 1, dtype=INT64), lambda k: (ends[k], 1))
    return index_select(x, axis, cumsum(steps[:size], 0))


def repeat_interleave(
    input: TensorLike, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each element along `dim`, or each element of the flattened tensor.

    Unlike in PyTorch, inside `jit` a tensor of `repeats` needs `output_size`, their total.
    """
    x = as_tensor(input).flatten() if dim is None else input
    axis = axis_of(dim or 0, x.ndim)
    if isinstance(repeats, int) and repeats >= 0:
        output_size = repeats * x.shape[axis]
    elif isinstance(repeats, int) or output_size is None:
        counts = np.asarray(repeats)
        if counts.size not in (1, x.shape[axis]) or counts.ndim > 1 or (counts < 0).any():
            raise ShapeError(
                f"repeats must be one count, or {x.shape[axis]} of them, and not negative"
            )
        output_size = int(np.broadcast_to(counts, x.shape[axis]).sum())
    return _repeat_each(
        x, repeats if isinstance(repeats, int) else as_tensor(repeats), axis, output_size
    )
