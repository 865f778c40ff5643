"""Reading and writing along an axis, at positions that come from data."""

from __future__ import annotations

from typing import Any, overload

from ..base.errors import ShapeError
from ..dsl.capture import ShapeHint
from ..dsl.ir.dtypes import INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing import notation
from ..tracing.function import op
from ..tracing.notation import Lambda, TensorLike, compute
from ..tracing.tensor import Tensor
from .axes import axis_of, with_index
from .creation import arange, full, zeros
from .pointwise import where


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """Gather at positions that are known to be in range.

    Taking them modulo the size proves that to the compiler, which then adds no run-time check.
    """
    size = max(x.shape[axis], 1) if x.ndim else 1
    return compute(lambda *i: x[with_index(i, axis, positions[i] % size)], positions.shape)


def _at_least_1d(x: Any) -> Any:
    """View a 0-d tensor as a vector of one element, as PyTorch does when it selects."""
    return x.view(1) if isinstance(x, Tensor) and not x.ndim else x


def _checked_axis(x: Tensor, dim: int, index: Tensor) -> int:
    axis = axis_of(dim, x.ndim)
    sizes = enumerate(zip(index.shape, x.shape, strict=False))
    if index.ndim != x.ndim or any(own > other for a, (own, other) in sizes if a != axis):
        raise ShapeError(
            f"an index of shape {index.shape} does not fit a tensor of shape {x.shape} along {dim}"
        )
    return axis


@op
def gather(input: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """Read `input` at the positions along `dim` that `index` holds; the result has its shape."""
    if not index.numel():
        return zeros(index.shape, dtype=input.dtype)
    x, positions = _at_least_1d(input), _at_least_1d(index)
    axis = _checked_axis(x, dim, positions)
    result = compute(lambda *i: x[with_index(i, axis, positions[i])], positions.shape)
    return result if index.ndim else result.view(())


@op
def index_select(input: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """Take the slices along `dim` that the vector `index` names."""
    axis = axis_of(dim, input.ndim)
    if index.ndim > 1 or (not input.ndim and index.numel() != 1):
        raise ShapeError(f"positions of shape {index.shape} cannot select from shape {input.shape}")
    x, positions = _at_least_1d(input), _at_least_1d(index)
    shape = with_index(x.shape, axis, positions.shape[0])
    result = compute(lambda *i: x[with_index(i, axis, positions[i[axis]])], shape)
    return result if input.ndim else result.view(())


@op
def scatter(input: TensorLike, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
    """Copy `input`, with `src` written at the positions along `dim` that `index` holds.

    `src` may be a number. Where a position repeats, the last value wins.
    """
    if not index.numel():
        return input.clone()
    if not (input.ndim and index.ndim):
        source = _at_least_1d(src) if not index.ndim else src
        return scatter(_at_least_1d(input), dim, _at_least_1d(index), source).view(input.shape)
    axis = _checked_axis(input, dim, index)

    def target(i: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        return with_index(i, axis, index[i])

    narrow = INT32 if index.shape[axis] <= INT32.limits[1] else INT64
    writer = notation.scatter_max(
        full(input.shape, -1, dtype=narrow), lambda *i: (target(i), i[axis].to(narrow)), index.shape
    )

    def value(i: tuple[Scalar, ...]) -> Scalar:
        return as_scalar(src[i] if isinstance(src, Tensor) else src).to(input.dtype)

    # Each winner is added to minus zero, which changes no number. Its gradient is then a gather.
    nothing = as_scalar(-0.0).to(input.dtype)
    return notation.scatter_add(
        compute(lambda *i: where(writer[i] >= 0, nothing, input[i]), input.shape),
        lambda *i: (target(i), where(writer[target(i)] == i[axis], value(i), nothing)),
        index.shape,
    )


@op
def _scatter_add_along(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    if not index.numel():
        return input.clone()
    x, index, src = map(_at_least_1d, (input, index, src))
    axis = _checked_axis(x, dim, index)
    result = notation.scatter_add(
        x, lambda *i: (with_index(i, axis, index[i]), src[i]), index.shape
    )
    return result if input.ndim else result.view(())


@overload
def scatter_add(
    input: TensorLike, f: Lambda, /, shape: ShapeHint = None, where: Lambda | None = None
) -> Tensor: ...
@overload
def scatter_add(input: TensorLike, dim: int, /, index: TensorLike, src: TensorLike) -> Tensor: ...
def scatter_add(input: TensorLike, f_or_dim: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Copy a tensor, and add values to it at positions that may repeat.

    `scatter_add(input, dim, index, src)` is PyTorch's. The form for index notation is
    `scatter_add(input, f, shape=None, where=None)`:

        f: A function from indices to a pair: the subscripts to add at, and the value to add.
        shape: The indices' extents. One that is None or not given is inferred from the reads.
        where: A function from the same indices to a condition. Points that fail it add nothing.

    >>> ids = eg.tensor([0, 2, 2])
    >>> eg.scatter_add(eg.zeros(3), lambda t: (ids[t], 1)).tolist()
    [1.0, 0.0, 2.0]
    """
    return (notation.scatter_add if callable(f_or_dim) else _scatter_add_along)(
        input, f_or_dim, *args, **kwargs
    )


@op
def one_hot(tensor: TensorLike, num_classes: int) -> Tensor:
    """Turn class numbers into rows of zeros with a single 1. `num_classes` must be given."""
    classes = arange(num_classes)  # looking each up in these checks it
    known = compute(lambda *i: classes[tensor[i]], tensor.shape)
    return compute(lambda *i: (known[i[:-1]] == i[-1]).to(INT64), (*tensor.shape, num_classes))


@op
def sequence_mask(input: TensorLike, valid_lens: TensorLike, value: float = 0.0) -> Tensor:
    """Fill each row with `value` from its length on, along the last axis.

    Args:
        valid_lens: The lengths, with the leading axes of `input`: one for each batch entry, or one
            for each row.

    >>> F.sequence_mask(eg.ones(2, 3), eg.tensor([1, 2])).tolist()
    [[1.0, 0.0, 0.0], [1.0, 1.0, 0.0]]
    """
    if valid_lens.ndim >= input.ndim or valid_lens.shape != input.shape[: valid_lens.ndim]:
        raise ShapeError(
            f"lengths of shape {valid_lens.shape} do not fit a tensor of shape {input.shape}"
        )
    return compute(
        lambda *i: where(i[-1] < valid_lens[i[: valid_lens.ndim]], input[i], value), input.shape
    )


@op
def masked_softmax(input: TensorLike, valid_lens: TensorLike | None = None) -> Tensor:
    """Take the softmax over the first `valid_lens` positions of the last axis.

    Args:
        valid_lens: The lengths, as for `sequence_mask`. A length of 0 gives uniform weights.

    >>> F.masked_softmax(eg.zeros(2, 3), eg.tensor([1, 2])).tolist()
    [[1.0, 0.0, 0.0], [0.5, 0.5, 0.0]]
    """
    # The filler is too large for float16, so work in a wider type.
    wide = input.to(input.dtype.working)
    scores = wide if valid_lens is None else sequence_mask(wide, valid_lens, -1e6)
    return scores.softmax(-1).to(input.dtype)
