"""Reading and writing along an axis, at positions that come from data."""

from __future__ import annotations

from typing import Any, overload

from ..base.errors import ShapeError
from ..dsl.capture import ShapeHint, position
from ..dsl.ir.dtypes import INT64
from ..dsl.scalar import as_scalar
from ..tracing import notation
from ..tracing.function import op
from ..tracing.notation import Lambda, TensorLike, compute
from ..tracing.tensor import Tensor
from .axes import axis_of, with_index
from .creation import full, zeros
from .pointwise import where


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """For positions that we made ourselves. The remainder shows that they need no check."""
    size = max(x.shape[axis], 1) if x.ndim else 1
    return compute(lambda *i: x[with_index(i, axis, positions[i] % size)], positions.shape)


def _with_axis(x: Any) -> Any:
    """PyTorch reads a 0-d tensor as a vector of one element here."""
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
    if not index.numel():
        return zeros(index.shape, dtype=input.dtype)
    x, positions = _with_axis(input), _with_axis(index)
    axis = _checked_axis(x, dim, positions)
    result = compute(lambda *i: x[with_index(i, axis, positions[i])], positions.shape)
    return result if index.ndim else result.view(())


@op
def index_select(input: TensorLike, dim: int, index: TensorLike) -> Tensor:
    axis = axis_of(dim, input.ndim)
    if index.ndim > 1 or (not input.ndim and index.numel() != 1):
        raise ShapeError(f"positions of shape {index.shape} cannot select from shape {input.shape}")
    x, positions = _with_axis(input), _with_axis(index)
    shape = with_index(x.shape, axis, len(positions))
    result = compute(lambda *i: x[with_index(i, axis, positions[i[axis]])], shape)
    return result if input.ndim else result.view(())


@op
def scatter(input: TensorLike, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
    """`src` may be a number. Where a position repeats, the last value wins."""
    if not index.numel():
        return input.clone()
    if not (input.ndim and index.ndim):
        source = _with_axis(src) if not index.ndim else src
        return scatter(_with_axis(input), dim, _with_axis(index), source).view(input.shape)
    axis = _checked_axis(input, dim, index)
    writer = notation.scatter_max(
        full(input.shape, -1), lambda *i: (with_index(i, axis, index[i]), position()), index.shape
    )
    values = compute(
        lambda *i: as_scalar(src[i] if isinstance(src, Tensor) else src).to(input.dtype),
        index.shape,
    ).flatten()
    return compute(lambda *i: where(writer[i] >= 0, values[writer[i]], input[i]), input.shape)


@op
def _scatter_add_along(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    if not index.numel():
        return input.clone()
    x, index, src = map(_with_axis, (input, index, src))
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
    """`scatter_add(base, f, shape=None, where=None)`, where `f` gives a position and a value to add
    there; or PyTorch's `scatter_add(input, dim, index, src)`."""
    return (notation.scatter_add if callable(f_or_dim) else _scatter_add_along)(
        input, f_or_dim, *args, **kwargs
    )


@op
def one_hot(tensor: TensorLike, num_classes: int) -> Tensor:
    return scatter(zeros(*tensor.shape, num_classes, dtype=INT64), -1, tensor.unsqueeze(-1), 1)


@op
def sequence_mask(input: TensorLike, valid_lens: TensorLike, value: float = 0.0) -> Tensor:
    """`value` at the positions of the last axis from each row's length on.

    `valid_lens` has the leading axes of the input: one length per batch entry, or one per row.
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
    """Softmax over the first `valid_lens` positions. A length of 0 gives uniform weights."""
    wide = input.to(input.dtype.working)  # in float16, the filler would be infinite
    scores = wide if valid_lens is None else sequence_mask(wide, valid_lens, -1e6)
    return scores.softmax(-1).to(input.dtype)
