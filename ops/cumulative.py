"""Running sums and products."""

from __future__ import annotations

from ..base.integers import ceil_div
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor
from .axes import axis_of
from .pointwise import where

_BLOCK = 16


def _reduce_prefixes(kind: str, x: Tensor, axis: int) -> Tensor:
    """Reduce within blocks, and then over the blocks' totals, which keeps the work linear."""
    length = x.shape[axis]
    size, blocks = min(capacity(length), _BLOCK), ceil_div(length, _BLOCK)

    def within(*i: Scalar) -> Scalar:
        def place(k: Scalar) -> Scalar:
            return i[axis] * _BLOCK + k

        return reduce(
            kind,
            lambda k: x[*i[:axis], place(k), *i[axis + 2 :]],
            size,
            lambda k: (k <= i[axis + 1]) & (place(k) < length),
        )

    local = compute(within, (*x.shape[:axis], blocks, size, *x.shape[axis + 1 :]))
    totals = local[*[slice(None)] * (axis + 1), size - 1]
    before = _reduce_prefixes(kind, totals, axis) if capacity(blocks) > 1 else None

    def element(*i: Scalar) -> Scalar:
        if before is None:
            return local[i]
        earlier = before[*i[:axis], i[axis] - 1, *i[axis + 2 :]]
        return where(
            i[axis] > 0, earlier + local[i] if kind == "sum" else earlier * local[i], local[i]
        )

    return compute(element, local.shape).flatten(axis, axis + 1).narrow(axis, 0, length).clone()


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
