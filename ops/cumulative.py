"""Running sums and products."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

from ..base.integers import ceil_div
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .axes import axis_of, with_index
from .pointwise import where

Combine = Callable[[Scalar, Scalar], Scalar]
_BLOCK = 16


def _prefixes(combine: Combine, x: Tensor, axis: int) -> Tensor:
    """Combine within blocks, and then over the blocks' totals, which keeps the work linear."""
    length = x.shape[axis]
    size, blocks = min(length, _BLOCK), ceil_div(length, _BLOCK)
    shape = (*x.shape[:axis], blocks, size, *x.shape[axis + 1 :])

    def in_blocks(*i: Scalar) -> Scalar:
        place = i[axis] * size + i[axis + 1]
        return where(place < length, x[*i[:axis], place, *i[axis + 2 :]], 0)

    def doubled(local: Tensor, reach: int) -> Tensor:
        """Each element covers `reach` of those up to it, and will cover twice as many."""

        def element(*i: Scalar) -> Scalar:
            earlier = local[with_index(i, axis + 1, i[axis + 1] - reach)]
            return where(i[axis + 1] >= reach, combine(earlier, local[i]), local[i])

        return compute(element, shape)

    local = reduce(
        doubled, (1 << k for k in range((size - 1).bit_length())), compute(in_blocks, shape)
    )
    if blocks > 1:
        before = _prefixes(combine, local.narrow(axis + 1, size - 1, 1).squeeze(axis + 1), axis)
        within = local

        def element(*i: Scalar) -> Scalar:
            earlier = before[*i[:axis], i[axis] - 1, *i[axis + 2 :]]
            return where(i[axis] > 0, combine(earlier, within[i]), within[i])

        local = compute(element, shape)
    return local.flatten(axis, axis + 1).narrow(axis, 0, length).clone()


def _cumulative(combine: Combine, x: Tensor, dim: int, dtype: object) -> Tensor:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else "int64")
    x, axis = x.to(dtype), axis_of(dim, x.ndim)
    return (
        _prefixes(combine, x.to(x.dtype.working), axis).to(dtype)
        if x.ndim and x.numel()
        else x.clone()
    )


@op
def cumsum(input: TensorLike, dim: int, *, dtype: object = None) -> Tensor:
    """Compute the running sums along `dim`."""
    return _cumulative(operator.add, input, dim, dtype)


@op
def cumprod(input: TensorLike, dim: int, *, dtype: object = None) -> Tensor:
    """Compute the running products along `dim`."""
    return _cumulative(operator.mul, input, dim, dtype)
