"""Losses that ask for a margin between scores, or between distances."""

from __future__ import annotations

import math

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import INT64
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce, scatter_max
from ..tracing.tensor import Tensor
from .activations import logsigmoid, relu
from .creation import arange, zeros
from .distances import pairwise_distance
from .losses import reduced
from .pointwise import minimum, where


def _hinge(x: Tensor) -> Tensor:
    """Like `relu`, but as in PyTorch's losses, the gradient passes at zero and not at NaN."""
    return where(x >= 0, x, relu(x.detach()))


@op(autocast="float32")
def soft_margin_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """Measure the logistic loss of scores, against targets of 1 and -1."""
    return reduced((-input * target.expand_as(input)).exp().log1p(), reduction)


@op(autocast="float32")
def multilabel_soft_margin_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Measure the binary cross entropy of logits, on average over the classes of the last axis."""
    losses = -(target * logsigmoid(input) + (1 - target) * logsigmoid(-input))
    return reduced((losses if weight is None else losses * weight).mean(-1), reduction)


@op(autocast="float32")
def margin_ranking_loss(
    input1: TensorLike,
    input2: TensorLike,
    target: TensorLike,
    margin: float = 0,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Measure how far `input1` is from leading by `margin`, or for a target of -1, from trailing by it."""
    if not input1.ndim == input2.ndim == target.ndim:
        raise ShapeError(
            f"the shapes {input1.shape}, {input2.shape} and {target.shape} differ in rank"
        )
    return reduced(_hinge(-target * (input1 - input2) + margin), reduction)


@op(autocast="float32")
def hinge_embedding_loss(
    input: TensorLike, target: TensorLike, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """Measure distances whose target is 1, and how far those whose target is -1 are below `margin`."""
    apart = where(target != 1, _hinge(margin - input), 0)
    return reduced(apart + where(target != -1, input, 0), reduction)


@op(autocast="float32")
def cosine_embedding_loss(
    input1: TensorLike,
    input2: TensorLike,
    target: TensorLike,
    margin: float = 0,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Measure how far the cosine of two vectors is below 1, or for a target of -1, above `margin`."""
    if not input1.ndim == input2.ndim == target.ndim + 1 <= 2:
        raise ShapeError(
            f"vectors of shapes {input1.shape} and {input2.shape} do not fit targets of {target.shape}"
        )
    dtype = (input1 * 1.0 * input2).dtype
    a, b = input1.to(dtype.working), input2.to(dtype.working)
    cosine = (a * b).sum(-1) / (((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)).sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, _hinge(cosine - margin), 0))
    return reduced(losses, reduction).to(dtype)


@op(autocast="float32")
def triplet_margin_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Measure how far `negative` is from being `margin` further from the anchor than `positive` is.

    With `swap`, its distance from `positive` counts if that is less.
    """
    if margin <= 0:
        raise ArgumentError(f"the margin must be positive, not {margin}")
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise ShapeError(
            f"the shapes {anchor.shape}, {positive.shape} and {negative.shape} differ in rank"
        )
    near, far = (pairwise_distance(anchor, x, p, eps) for x in (positive, negative))
    far = minimum(far, pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced(_hinge(margin + near - far), reduction)


@op(autocast="float32")
def multi_margin_loss(
    input: TensorLike,
    target: TensorLike,
    p: int = 1,
    margin: float = 1.0,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Measure how far the target class is from leading each other by `margin`, to the power `p`."""
    if p not in (1, 2):
        raise ArgumentError(f"p must be 1 or 2, not {p}")
    if input.ndim > 2 or target.numel() != math.prod(input.shape[:-1]):
        raise ShapeError(f"scores of shape {input.shape} do not fit targets of {target.shape}")
    rows = input.reshape(target.numel(), math.prod(input.shape[-1:]))
    labels = target.reshape(target.numel(), 1)
    gaps = relu(margin - rows.gather(1, labels) + rows) ** p
    gaps = gaps if weight is None else gaps * weight.view(-1)[labels]
    losses = where(arange(rows.shape[1]) == labels, 0, gaps).mean(1)
    return reduced(losses.view(target.shape), reduction)


@op(autocast="float32")
def multilabel_margin_loss(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean"
) -> Tensor:
    """Measure how far each target class is from leading each other class by 1.

    A row's targets end at its first negative one.
    """
    if input.ndim > 2 or input.shape != target.shape:
        raise ShapeError(f"scores of shape {input.shape} do not fit targets of {target.shape}")
    shape = math.prod(input.shape[:-1]), math.prod(input.shape[-1:])
    rows, labels = input.reshape(shape), target.reshape(shape)
    counts = (labels < 0).cumsum(1) == 0
    is_target = scatter_max(
        zeros(shape, dtype=INT64),
        lambda r, k: ((r, labels[r, k]), 1),
        shape,
        lambda r, k: counts[r, k],
    )
    scores = rows.gather(1, where(counts, labels, 0))
    losses = compute(
        lambda r: reduce(
            "sum",
            lambda k, c: relu(1 - scores[r, k] + rows[r, c]),
            where=lambda k, c: counts[r, k] & (is_target[r, c] == 0),
        )
    )
    return reduced((losses / shape[1]).view(input.shape[:-1]), reduction)
