"""Copies of a tensor in which some elements are replaced, added to or reduced into."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..dsl.capture import position
from ..dsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from ..dsl.scalar import Scalar, as_scalar
from ..tracing import notation
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.scan import scan
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor, tensor
from .axes import axis_of, with_index
from .creation import arange, ones_like, zeros, zeros_like
from .cumulative import cumsum
from .linalg import require_one_dtype
from .pointwise import log, maximum, minimum, where
from .selection import gather, scatter_add, take_along
from .sorting import sort
from .views import along, broadcast_tensors, diagonal, with_rank

_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def _written(x: Tensor, key: Any, value: Any) -> Tensor:
    result: Tensor = x.clone()
    result[key] = value
    return result


@op
def select_scatter(input: TensorLike, src: TensorLike, dim: int, index: int) -> Tensor:
    """Copy `input`, with `src` as its slice at one position along `dim`."""
    return _written(input, along(dim, input, index), src)


@op
def slice_scatter(
    input: TensorLike,
    src: TensorLike,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """Copy `input`, with `src` as its slice `start:end:step` along `dim`."""
    return _written(input, along(dim, input, slice(start, end, step)), src)


@op
def diagonal_scatter(
    input: TensorLike, src: TensorLike, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """Copy `input`, with `src` as one of its diagonals."""
    result: Tensor = input.clone()
    diagonal(result, offset, dim1, dim2).assign(src)
    return result


@op
def masked_scatter(input: TensorLike, mask: TensorLike, source: TensorLike) -> Tensor:
    """Copy `input`, with the elements of `source`, in order, where `mask` is true."""
    require_one_dtype("masked_scatter", input, source)
    if mask.dtype is not BOOL:
        raise DTypeError(f"a mask must hold bools, not {mask.dtype}")
    x, _ = broadcast_tensors(input, mask)
    # Trailing axes that the mask only repeats along, such as a token's features, are counted once.
    mask = mask.view(*[1] * (x.ndim - mask.ndim), *mask.shape)
    rank = x.ndim
    while rank and capacity(mask.shape[rank - 1]) == 1:
        rank -= 1
    chosen = mask.view(mask.shape[:rank]).expand(x.shape[:rank]).flatten()
    rows = x.reshape(chosen.shape[0], width := math.prod(x.shape[rank:]))
    counts, values = cumsum(chosen, 0), source.flatten()
    return compute(
        lambda r, k: where(chosen[r], values[(counts[r] - 1) * width + k], rows[r, k]), rows.shape
    ).view(x.shape)


def _slices(input: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Any, ...]:
    """Check that `source` has a slice for each of the positions, and give all of them an axis."""
    require_one_dtype("an update by index", input, source)
    x, positions, values = (with_rank(t, 1) for t in (input, index, source))
    axis = axis_of(dim, x.ndim)
    if positions.ndim > 1 or values.shape != with_index(x.shape, axis, positions.shape[0]):
        raise ShapeError(
            f"positions of shape {index.shape} and a source of shape {source.shape} do not fit "
            f"axis {dim} of shape {input.shape}"
        )
    return x, axis, positions, values


@op
def index_add(
    input: TensorLike, dim: int, index: TensorLike, source: TensorLike, *, alpha: float = 1
) -> Tensor:
    """Copy `input`, and add `alpha` times each slice of `source` at its position along `dim`."""
    x, axis, positions, values = _slices(input, dim, index, source)
    factor = alpha if x.dtype.is_floating_point else as_scalar(alpha).to(x.dtype)
    return notation.scatter_add(
        x, lambda *i: (with_index(i, axis, positions[i[axis]]), values[i] * factor), values.shape
    ).view(input.shape)


@op
def _copied_in(x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    return _written(x, along(axis, x, positions), values)


@_copied_in.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Any:
    """As in PyTorch, a slice that a later one overwrites gets the gradient too."""
    return index_fill(dy, axis, positions, 0), None, dy._index(along(axis, dy, positions))


@op
def index_copy(input: TensorLike, dim: int, index: TensorLike, source: TensorLike) -> Tensor:
    """Copy `input`, with each slice of `source` at its position along `dim`. The last one wins."""
    return _copied_in(*_slices(input, dim, index, source)).view(input.shape)


@op
def index_fill(input: TensorLike, dim: int, index: TensorLike, value: Any) -> Tensor:
    """Copy `input`, with `value` in the slices along `dim` that `index` names."""
    x = with_rank(input, 1)
    return _written(x, along(dim, x, with_rank(index, 1)), value).view(input.shape)


@op
def _added_at(x: Tensor, key: tuple[Any, ...], values: Tensor) -> Tensor:
    # Only the axes that the key names are numbered, so that whole rows are added at once.
    shape, rest = x.shape[: len(key)], x.shape[len(key) :]
    places = arange(math.prod(shape)).view(shape)[key]
    rows = values.expand(*places.shape, *rest).reshape(places.numel(), *rest)
    return index_add(x.reshape(math.prod(shape), *rest), 0, places.flatten(), rows).view(x.shape)


def index_put(
    input: TensorLike, indices: Sequence[Any], values: TensorLike, accumulate: bool = False
) -> Tensor:
    """Copy `input`, and write or add `values` at `input[indices]`. None stands for a whole axis."""
    key = tuple(slice(None) if index is None else index for index in indices)
    if not accumulate:
        return _written(input, key[0] if len(key) == 1 else key, values)
    if len(key) == 1 and indices[0].dtype == BOOL and values.numel() == 1:
        mask: Tensor = indices[0].view(*indices[0].shape, *[1] * (input.ndim - indices[0].ndim))
        return where(mask, input + values.view(()), input)
    parts = (
        k.nonzero(as_tuple=True) if isinstance(k, Tensor) and k.dtype is BOOL else [k] for k in key
    )
    return _added_at(input, tuple(k for part in parts for k in part), values)


@op
def put(
    input: TensorLike, index: TensorLike, source: TensorLike, accumulate: bool = False
) -> Tensor:
    """Copy `input`, and write or add `source` at positions that count its elements in order."""
    flat = index_put(input.flatten(), [index.flatten()], source.flatten(), accumulate)
    return flat.view(input.shape)


def _products_by_logarithms(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
    """The product of what goes to each place. Float64 has digits to spare for float32's logarithms."""

    def total(dtype: DType, term: Callable[[Scalar], Scalar]) -> Tensor:
        return notation.scatter_add(
            zeros(x.shape, dtype=dtype),
            lambda *i: (with_index(i, axis, index[i]), term(src[i]).to(dtype)),
            index.shape,
        )

    size = total(FLOAT64, lambda value: where(value == 0, 0, log(abs(value).to(FLOAT64)))).exp()
    is_negative = total(INT32, lambda value: value < 0) % 2 == 1
    zero_count = total(INT32, lambda value: value == 0)
    # A single zero stays a factor, so that it gets the product of the others as its gradient.
    zero = total(x.dtype, lambda value: where(value == 0, value, 0)) * (zero_count == 1)
    return (where(is_negative, -size, size) * where(zero_count == 0, 1, zero)).to(x.dtype)


def _products_by_sorting(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
    """The product of what goes to each place, or 0. Sorted factors multiply in doubling runs."""
    places = gather(compute(lambda *_: position(), x.shape), axis, index).flatten()
    places, order = sort(places)
    count = places.shape[0]

    def double(products: Tensor, gap: Tensor) -> tuple[Tensor, None]:
        def element(k: Scalar) -> Scalar:
            other = minimum(maximum(k - gap[()], 0), count - 1)
            is_same = (k >= gap[()]) & (places[other] == places[k])
            return where(is_same, products[k] * products[other], products[k])

        return compute(element, count), None

    factors = compute(lambda *i: src[i], index.shape).flatten()[order]
    gaps = tensor([1 << k for k in range(capacity(count).bit_length())])
    products, _ = scan(double, factors, gaps)
    return notation.scatter_add(
        zeros_like(x).flatten(),
        lambda k: (places[k], products[k]),
        count,
        lambda k: (k == count - 1) | (places[minimum(k + 1, count - 1)] != places[k]),
    ).view(x.shape)


@op
def _scatter_extremes(
    x: Tensor, axis: int, index: Tensor, src: Tensor, is_kept: Tensor, is_largest: bool
) -> Tensor:
    is_float = x.dtype.is_floating_point

    def ordered(value: Any) -> Any:
        return value if is_largest else -value if is_float else ~value

    least = tensor(-math.inf if is_float else x.dtype.limits[0], x.dtype)
    found: Tensor = ordered(
        notation.scatter_max(
            where(is_kept, ordered(x), least),
            lambda *i: (with_index(i, axis, index[i]), ordered(src[i])),
            index.shape,
        )
    )
    return found


@_scatter_extremes.gradient
def _(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    axis: int,
    index: Tensor,
    src: Tensor,
    is_kept: Tensor,
    _: bool,
) -> Any:
    """Ties share it. As in PyTorch, an element that took no part still counts as one of them."""

    def sent_back(values: Tensor) -> Tensor:
        # The forward pass has checked the positions, and a rule in a scan may not check again.
        return take_along(values, index, axis)

    wins = src == sent_back(y)
    ties = notation.scatter_add(
        (x == y).to(dy.dtype),
        lambda *i: (with_index(i, axis, index[i] % x.shape[axis]), wins[i].to(dy.dtype)),
        index.shape,
    )
    shares = dy / ties.clamp(min=1)
    return where(is_kept & (x == y), shares, 0), None, where(wins, sent_back(shares), 0), None


@op
def scatter_reduce(
    input: TensorLike,
    dim: int,
    index: TensorLike,
    src: TensorLike,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Copy `input`, and reduce `src` into it at the positions along `dim` that `index` holds.

    `reduce` is "sum", "prod", "mean", "amax" or "amin". Without `include_self`, an element that is
    sent anything takes no part itself.
    """
    if reduce not in _REDUCTIONS:
        raise ArgumentError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    require_one_dtype("scatter_reduce", input, src)
    if not index.numel():
        return input.clone()
    x, index, src = (with_rank(t, 1) for t in (input, index, src))
    x, src, axis = x.to(x.dtype.working), src.to(x.dtype.working), axis_of(dim, x.ndim)
    counts = scatter_add(zeros(x.shape, dtype=INT32), axis, index, ones_like(index, dtype=INT32))
    is_kept = tensor(True) if include_self else counts == 0
    if reduce in ("amax", "amin"):
        used = src._index(tuple(map(slice, index.shape)))
        result = _scatter_extremes(x, axis, index, used, is_kept, reduce == "amax")
    elif reduce == "prod":
        multiply = _products_by_logarithms if x.dtype is FLOAT32 else _products_by_sorting
        products = multiply(x, axis, index, src)
        result = where(counts == 0, x, x * products if include_self else products)
    else:
        result = scatter_add(where(is_kept, x, zeros_like(x)), axis, index, src)
    if reduce == "mean":
        terms = counts + is_kept
        result = result / terms if x.dtype.is_floating_point else result // terms
    return result.to(input.dtype).view(input.shape)


@op
def index_reduce(
    input: TensorLike,
    dim: int,
    index: TensorLike,
    source: TensorLike,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Copy `input`, and reduce each slice of `source` into it, as `scatter_reduce` does elements."""
    x, axis, positions, values = _slices(input, dim, index, source)
    spread = positions.view(with_index([1] * x.ndim, axis, positions.shape[0])).expand_as(values)
    result = scatter_reduce(x, axis, spread, values, reduce, include_self=include_self)
    return result.view(input.shape)
