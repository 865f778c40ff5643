"""Loss functions."""

from __future__ import annotations

from typing import Any

from ..dsl.errors import ArgumentError, ShapeError
from ..runtime.function import op
from ..runtime.notation import compute
from ..runtime.tensor import Tensor
from .axes import without
from .pointwise import square, where
from .reductions import log_softmax_at, require_floats, sum


def reduced(losses: Tensor, reduction: str, count: Any = None) -> Any:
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


@op
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Any:
    if input.shape != target.shape:
        raise ShapeError(
            f"the input has shape {input.shape}, but the target has {target.shape}; reshape one of them"
        )
    losses = square(input - target)
    return reduced(losses.to(losses.dtype.working), reduction).to(losses.dtype)


@op
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """From logits, with the classes on axis 1, and either class numbers or probabilities."""
    require_floats(input, "cross_entropy")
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

    def weighted(value: Any, c: Any) -> Any:
        return value if weight is None else value * weight[c]

    def loss(*i: Any) -> Any:
        log_probability = log_softmax_at(logits, axis, (*i[:axis], None, *i[axis:]))

        def surprise(c: Any) -> Any:
            return weighted(-log_probability(logits[*i[:axis], c, *i[axis:]]), c)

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
            lambda *i: where(target[i] != ignore_index, weighted(1.0, target[i]), 0), positions
        ).sum()
    return reduced(compute(loss, positions), reduction, count).to(input.dtype)
