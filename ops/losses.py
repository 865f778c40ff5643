"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import DType, promote
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .activations import logsigmoid
from .axes import without
from .pointwise import elementwise, exp, log, log1p, where
from .reductions import log_softmax_at, require_floats, sum
from .signatures import Operand


def reduced(losses: Tensor, reduction: str, count: Any = None) -> Tensor:
    """Apply a loss's `reduction`. A mean divides by `count`, or else by the number of losses."""
    if reduction not in ("none", "sum", "mean"):
        raise ArgumentError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "none":
        return losses
    return (
        sum(losses)
        if reduction == "sum"
        else sum(losses) / (losses.numel() if count is None else count)
    )


def _loss_dtype(input: Tensor, target: Tensor) -> DType:
    """Check that the input and the target fit together, and find the dtype of their loss."""
    if input.shape != target.shape:
        raise ShapeError(
            f"the input has shape {input.shape}, but the target has {target.shape}; reshape one of them"
        )
    require_floats(input, "a loss")
    return promote(input.dtype, target.dtype)


def _elementwise_loss(
    f: Callable[..., Any], reduction: str, input: Tensor, target: Tensor, *others: Any
) -> Tensor:
    """Reduce the losses `f(prediction, target, *others)` of the elements. The others may broadcast."""
    dtype = _loss_dtype(input, target)
    losses = elementwise(f)(input.to(dtype.working), target, *others)
    return reduced(losses, reduction).to(dtype)


@op(autocast="float32")
def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """Measure the squared difference between `input` and `target`."""
    return _elementwise_loss(lambda x, y: (x - y) ** 2, reduction, input, target)


@op(autocast="float32")
def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """Measure the absolute difference between `input` and `target`."""
    return _elementwise_loss(lambda x, y: abs(x - y), reduction, input, target)


@op(autocast="float32")
def smooth_l1_loss(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """Measure the absolute difference, smoothed into a parabola where it is less than `beta`."""

    def loss(x: Scalar, y: Scalar) -> Scalar:
        return where(abs(x - y) < beta, 0.5 * (x - y) ** 2 / beta, abs(x - y) - 0.5 * beta)

    return _elementwise_loss(loss, reduction, input, target)


@op(autocast="float32")
def huber_loss(
    input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Measure half the squared difference up to `delta`, and continue in a straight line from there."""
    if delta <= 0:
        raise ArgumentError(f"delta must be positive, not {delta}")
    return smooth_l1_loss(input, target, reduction=reduction, beta=delta) * delta


@op
@elementwise
def _log_loss(p: Operand, y: Operand) -> Scalar:
    hit, miss = (where(value < -100, -100, value) for value in (log(p), log1p(-p)))
    return -(y * hit + (1 - y) * miss)


@_log_loss.gradient
def _(dy: Tensor, loss: Tensor, p: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Give PyTorch's gradient, which still points to the target where the logarithm is cut off."""
    return dy * (p - y) / (p * (1 - p)).clamp(min=1e-12), dy * (log1p(-p) - log(p))


@op(autocast="float32")
def binary_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Measure the cross entropy of probabilities. A logarithm is never taken as less than -100."""
    dtype = _loss_dtype(input, target)
    losses = _log_loss(input.to(dtype.working), target.to(dtype.working))
    return reduced(losses if weight is None else losses * weight, reduction).to(dtype)


@op(autocast="float32")
def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """Measure the binary cross entropy of `sigmoid(input)`, without overflow."""

    def loss(x: Scalar, y: Scalar, w: Scalar, positive: Scalar) -> Scalar:
        return w * ((1 - y) * x - (1 + (positive - 1) * y) * logsigmoid(x))

    return _elementwise_loss(
        loss, reduction, input, target, *(1 if w is None else w for w in (weight, pos_weight))
    )


@op(autocast="float32")
def kl_div(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """Measure the Kullback-Leibler divergence of `target` from the log-probabilities `input`.

    The reduction "batchmean" gives the divergence for each batch entry, on average.
    """

    def loss(x: Scalar, y: Scalar) -> Scalar:
        return exp(y) * (y - x) if log_target else where(y == 0, 0, y * log(y)) - y * x

    if reduction == "batchmean":
        return _elementwise_loss(loss, "sum", input, target) / (input.shape[0] if input.ndim else 1)
    return _elementwise_loss(loss, reduction, input, target)


@op(autocast="float32")
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Measure the cross entropy of logits, whose classes are on axis 1.

    `target` holds either class numbers or probabilities.
    """
    return _classification_loss(
        input, target, weight, ignore_index, reduction, label_smoothing, from_logits=True
    )


@op(autocast="float32")
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Measure the negative log-likelihood of the target classes, from log-probabilities."""
    return _classification_loss(
        input, target, weight, ignore_index, reduction, 0.0, from_logits=False
    )


@op(autocast="float32")
def masked_cross_entropy(
    input: TensorLike, target: TensorLike, mask: TensorLike, *, label_smoothing: float = 0.0
) -> Tensor:
    """Average the cross entropy over the positions that a mask keeps.

    The result is `sum(mask * losses) / max(sum(mask), 1)`.

    Args:
        input: Logits, with the classes on axis 1.
        target: Class numbers. One whose mask is 0 is never looked at.
        mask: A weight for each target.

    >>> F.masked_cross_entropy(eg.zeros(2, 4), eg.tensor([3, 99]), eg.tensor([1.0, 0.0]))  # log(4)
    tensor(1.3863)
    """
    if mask.shape != target.shape:
        raise ShapeError(f"the mask has shape {mask.shape}, but the target has {target.shape}")
    losses = cross_entropy(
        input, where(mask == 0, -100, target), reduction="none", label_smoothing=label_smoothing
    )
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def _classification_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    from_logits: bool,
) -> Tensor:
    """Compute `cross_entropy` from logits, or `nll_loss` from log-probabilities."""
    require_floats(input, "a loss")
    axis = min(1, input.ndim - 1)
    is_soft = target.dtype.is_floating_point
    if not input.ndim or target.shape != (input.shape if is_soft else without(input.shape, axis)):
        raise ShapeError(
            f"logits of shape {input.shape}, with the classes on axis {axis}, do not fit "
            f"{target.dtype} targets of shape {target.shape}"
        )
    classes, positions, logits = (
        input.shape[axis],
        without(input.shape, axis),
        input.to(input.dtype.working),
    )
    if weight is not None and weight.shape != (classes,):
        raise ShapeError(f"weight has shape {weight.shape}, but there are {classes} classes")
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")

    def weighted(value: Scalar, c: Scalar) -> Scalar:
        return value if weight is None else value * weight[c]

    def loss(*i: Scalar) -> Scalar:
        log_probability = log_softmax_at(logits, axis, (*i[:axis], None, *i[axis:]))

        def surprise(c: Scalar) -> Scalar:
            score = logits[*i[:axis], c, *i[axis:]]
            return weighted(-(log_probability(score) if from_logits else score), c)

        value = (
            sum(lambda c: target[*i[:axis], c, *i[axis:]] * surprise(c))
            if is_soft
            else surprise(target[i])
        )
        if label_smoothing:
            value = value * (1 - label_smoothing) + sum(surprise) * (label_smoothing / classes)
        return value if is_soft else where(target[i] != ignore_index, value, 0)

    count = None
    if not is_soft and reduction == "mean":
        count = compute(
            lambda *i: where(target[i] != ignore_index, weighted(as_scalar(1.0), target[i]), 0),
            positions,
        ).sum()
    return reduced(compute(loss, positions), reduction, count).to(input.dtype)


@op(autocast="float32")
def poisson_nll_loss(
    input: TensorLike,
    target: TensorLike,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """Measure the negative log-likelihood of counts. `full` adds Stirling's `log(target!)`."""

    def loss(x: Operand, y: Operand) -> Scalar:
        value = exp(x) - y * x if log_input else x - y * log(x + eps)
        stirling = y * log(y) - y + 0.5 * log(2 * math.pi * y)
        return value + where(y <= 1, 0, stirling) if full else value

    return reduced(elementwise(loss)(input, target), reduction)


@op(autocast="float32")
def gaussian_nll_loss(
    input: TensorLike,
    target: TensorLike,
    var: TensorLike | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Measure the negative log-likelihood under normal distributions, of variances of at least `eps`."""
    spread = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    spread = spread[..., None] if spread.shape == input.shape[:-1] != input.shape else spread
    if spread.ndim != input.ndim:
        raise ShapeError(f"variances of shape {spread.shape} do not fit shape {input.shape}")
    require(~(spread < 0), "a variance cannot be negative")
    # PyTorch raises it to `eps` behind autograd's back.
    spread = where(spread < eps, spread - spread.detach() + eps, spread).expand_as(input)
    losses = (log(spread) + (input - target) ** 2 / spread) / 2
    return reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)
