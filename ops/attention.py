"""Scaled dot-product attention. It is plain index notation: fusion and its backward are derived."""

from __future__ import annotations

import math

from ..base.errors import ShapeError
from ..dsl.ir.dtypes import BOOL
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import Lambda, TensorLike, compute
from ..tracing.tensor import Tensor
from .activations import dropout
from .axes import at, broadcast_shapes
from .linalg import require_one_dtype
from .pointwise import detach, exp, where
from .reductions import max, sum


@op(autocast="half")
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `softmax(query @ key.mT * scale + mask) @ value`.

    Unlike in PyTorch, a query that may see no key gives zeros, and `is_causal` combines with a mask.
    A key that a boolean mask hides has no effect, even if it is not finite. Hidden blocks are skipped.
    """
    require_one_dtype("attention", query, key, value)
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ShapeError(
            f"query, key and value of shapes {query.shape}, {key.shape} and {value.shape} do not fit together"
        )
    if enable_gqa:
        key, value = (_shared_by_heads(x, query.shape[-3]) for x in (key, value))
    batch = broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    queries, keys, width = query.shape[-2], key.shape[-2], query.shape[-1]
    rows, pairs = (*batch, queries), (*batch, queries, keys)
    if attn_mask is not None and broadcast_shapes(attn_mask.shape, pairs) != pairs:
        raise ShapeError(f"a mask of shape {attn_mask.shape} does not fit scores of shape {pairs}")
    is_boolean = attn_mask is not None and attn_mask.dtype is BOOL
    mask, bias = (attn_mask, None) if is_boolean else (None, attn_mask)
    factor = 1 / math.sqrt(width or 1) if scale is None else scale

    def score(*b: Scalar, i: Scalar, j: Scalar) -> Scalar:
        product = (
            sum(lambda d: at(query, (*b, i, d)) * at(key, (*b, j, d)), width).to(
                query.dtype.working
            )
            * factor
        )
        return product if bias is None else product + at(bias, (*b, i, j))

    def visible(*b: Scalar, i: Scalar) -> Lambda | None:
        if mask is None:
            return (lambda j: j <= i) if is_causal else None
        return lambda j: at(mask, (*b, i, j)) & (j <= i if is_causal else True)

    def shift(*b: Scalar, i: Scalar) -> Scalar:
        seen = visible(*b, i=i)
        peak = detach(max(lambda j: scores[*b, i, j], where=seen)) if keys else as_scalar(0.0)
        return where(peak == -math.inf, 0, peak)

    scores = compute(score, pairs)
    shifts = compute(shift, rows)
    weights = compute(lambda *b, i, j: exp(scores[*b, i, j] - shifts[*b, i]), pairs)
    kept = dropout(weights, dropout_p)

    def output(*b: Scalar, i: Scalar, d: Scalar) -> Scalar:
        total = sum(lambda j: weights[*b, i, j], where=visible(*b, i=i))
        mixed = sum(lambda j: kept[*b, i, j] * at(value, (*b, j, d)), keys, visible(*b, i=i))
        return (mixed * (1 / where(total == 0, 1, total))).to(query.dtype)

    return compute(output, (*rows, value.shape[-1]))


def _shared_by_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat each head of the keys or values for the group of query heads that shares it."""
    if x.ndim < 3 or not x.shape[-3] or heads % x.shape[-3]:
        raise ShapeError(
            f"{heads} query heads cannot share the heads of a tensor of shape {x.shape}"
        )
    group = heads // x.shape[-3]
    return compute(
        lambda *b, h, j, d: x[*b, h // group, j, d], (*x.shape[:-3], heads, *x.shape[-2:])
    )
