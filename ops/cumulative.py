"""Running sums and products."""

from __future__ import annotations

from ..base.integers import ceil_div
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.tensor import Tensor
from .axes import axis_of, with_index
from .pointwise import where

_BLOCK = 16


def _reduce_prefixes(kind: str, x: Tensor, axis: int) -> Tensor:
    """Reduce within blocks, and then over the blocks' totals, which keeps the work linear."""
    length = x.shape[axis]
    size, blocks = min(length, _BLOCK), ceil_div(length, _BLOCK)

    def within(*i: Scalar, last: Scalar) -> Scalar:
        def place(k: Scalar) -> Scalar:
            return i[axis] * _BLOCK + k

        return reduce(
            kind,
            lambda k: x[with_index(i, axis, place(k))],
            size,
            lambda k: (k <= last) & (place(k) < length),
        )

    local = compute(within, (*with_index(x.shape, axis, blocks), size))
    before = _reduce_prefixes(kind, local[..., -1], axis) if blocks > 1 else None

    def element(*i: Scalar) -> Scalar:
        block = i[axis] // _BLOCK
        own = local[*with_index(i, axis, block), i[axis] % _BLOCK]
        if before is None:
            return own
        earlier = before[with_index(i, axis, block - 1)]
        return where(block > 0, earlier + own if kind == "sum" else earlier * own, own)

    return compute(element, x.shape)


def _cumulative(kind: str, x: Tensor, dim: int, dtype: object) -> Tensor:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else "int64")
    x, axis = x.to(dtype), axis_of(dim, x.ndim)
    return (
        _reduce_prefixes(kind, x.to(x.dtype.working), axis).to(dtype)
        if x.ndim and x.numel()
        else x.clone()
    )


@op
def cumsum(input: TensorLike, dim: int, *, dtype: object = None) -> Tensor:
    """Compute the running sums along `dim`."""
    return _cumulative("sum", input, dim, dtype)


@op
def cumprod(input: TensorLike, dim: int, *, dtype: object = None) -> Tensor:
    """Compute the running products along `dim`."""
    return _cumulative("prod", input, dim, dtype)
