"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable

from ..base.integers import ceil_div
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor
from .axes import axis_of
from .pointwise import add, isnan, logaddexp, maximum, minimum, mul, where
from .reductions import require_floats
from .selection import take_along
from .signatures import Extremes

_BLOCK = 16
_JOINS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": add,
    "prod": mul,
    "max": maximum,
    "min": minimum,
    "logsumexp": logaddexp,
}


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
        return where(i[axis] > 0, _JOINS[kind](earlier, local[i]), local[i])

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


@op
def logcumsumexp(input: TensorLike, dim: int) -> Tensor:
    """Compute `log(cumsum(exp(input)))` along `dim`, without overflow."""
    require_floats(input, "logcumsumexp")
    return _cumulative("logsumexp", input, dim, None)


def _running_extremes(kind: str, x: Tensor, dim: int) -> Extremes:
    axis, plain = axis_of(dim, x.ndim), x.detach()
    best = _cumulative(kind, plain, dim, None)
    records = compute(
        lambda *i: where((plain[i] == best[i]) | isnan(plain[i]), i[axis] if i else 0, 0), x.shape
    )
    positions = _cumulative("max", records, dim, None)
    return Extremes(take_along(x, positions, axis), positions)


@op
def cummax(input: TensorLike, dim: int) -> Extremes:
    """Find the largest element so far along `dim`, and where it last occurred."""
    return _running_extremes("max", input, dim)


@op
def cummin(input: TensorLike, dim: int) -> Extremes:
    """Find the smallest element so far along `dim`, and where it last occurred."""
    return _running_extremes("min", input, dim)
