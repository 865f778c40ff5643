"""Table lookups, and encodings of position."""

from __future__ import annotations

from ..base.errors import ArgumentError, BoundsError, ShapeError
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, scatter_add
from ..tracing.tensor import Tensor
from .creation import arange, full, zeros
from .cumulative import cumsum
from .pointwise import cos, detach, sin, where
from .reductions import argmax
from .shapes import cat


@op
def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """Look up the rows of `weight` that `input` names. The padding row gets no gradient."""
    if weight.ndim != 2:
        raise ShapeError(f"the weight must be a matrix, not of shape {weight.shape}")
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise BoundsError(f"padding_idx {padding_idx} is not one of the {rows} rows")

    def element(*b: Scalar, d: Scalar) -> Scalar:
        value = weight[input[b], d]
        return (
            value
            if padding_idx is None
            else where(input[b] == padding_idx % rows, detach(value), value)
        )

    return compute(element, (*input.shape, None))


@op
def embedding_bag(
    input: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Look up rows of `weight`, and take the sum, mean or max of each bag of them.

    The bags are the rows of a matrix of ids, or the stretches of a vector that start at `offsets`.
    An empty bag gives zeros.
    """
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ArgumentError(
            f"mode must be 'sum', or with no per_sample_weights 'mean' or 'max', not {mode!r}"
        )
    if input.ndim != (2 if offsets is None else 1):
        raise ShapeError(
            f"ids must be a matrix, or a vector with offsets, not of shape {input.shape}"
        )
    ids = input.flatten()
    if offsets is None:
        offsets = arange(input.shape[0] + 1) * input.shape[1]
    elif not include_last_offset:
        offsets = cat([offsets, full((1,), ids.shape[0])])
    rows, bags = embedding(ids, weight, padding_idx), offsets.shape[0] - 1
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(ids.shape[0], 1)
    bag_of = (
        cumsum(scatter_add(zeros(ids.shape[0] + 1, dtype="int64"), lambda b: (offsets[b], 1)), 0)
        - 1
    )

    def counts(k: Scalar) -> Scalar:
        is_in_a_bag = (bag_of[k] >= 0) & (bag_of[k] < bags)
        return (
            is_in_a_bag
            if padding_idx is None
            else is_in_a_bag & (ids[k] != padding_idx % weight.shape[0])
        )

    sizes = scatter_add(zeros(bags, dtype="int64"), lambda k: (bag_of[k], 1), ids.shape[0], counts)
    empty = zeros(bags, weight.shape[1], dtype=weight.dtype)
    if mode != "max" or not ids.shape[0]:
        total = scatter_add(
            empty, lambda k, d: ((bag_of[k], d), rows[k, d]), rows.shape, lambda k, d: counts(k)
        )
        return total / sizes.clamp(min=1)[:, None] if mode == "mean" else total

    def largest(b: Scalar, d: Scalar) -> Scalar:
        winner = argmax(lambda k: rows[k, d], where=lambda k: (bag_of[k] == b) & counts(k))
        return where(sizes[b] > 0, rows[winner % ids.shape[0], d], 0)

    return compute(largest, empty.shape)


@op
def sinusoidal_positions(
    length: int, width: int, start: int | TensorLike = 0, dtype: object = "float32"
) -> Tensor:
    """Make the table of position encodings of Vaswani et al., of shape (length, width).

    Row `t` has the sine, and then the cosine, of each `(start + t) / 10000 ** (2 * i / width)`.

    Args:
        start: The position of the first row. As a 0-d tensor, it can change with no recompile.

    >>> F.sinusoidal_positions(2, 2)
    tensor([[0.    , 1.    ],
            [0.8415, 0.5403]])
    """

    def element(t: Scalar, d: Scalar) -> Scalar:
        angle = (t + start).to("float64") * 10000.0 ** (-(d - d % 2) / width)
        return where(d % 2 == 0, sin(angle), cos(angle)).to(dtype)

    return compute(element, (length, width))
