"""Connectionist temporal classification (Graves et al., 2006)."""

from __future__ import annotations

import math
from typing import Any

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import INT64
from ..dsl.scalar import Scalar
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.scan import scan
from ..tracing.tensor import Tensor, as_tensor
from ..tracing.trace import current_trace
from .creation import arange
from .losses import reduced
from .padding import is_inside
from .pointwise import detach, exp, log, maximum, where
from .reductions import require_floats


def _log_of_sum(*logarithms: Scalar) -> Scalar:
    """Where all of them are -inf, no gradient passes."""
    peak = logarithms[0]
    for other in logarithms[1:]:
        peak = maximum(peak, other)
    peak = detach(peak)
    terms = [exp(logarithm - peak) for logarithm in logarithms]
    return where(peak == -math.inf, -math.inf, peak + log(sum(terms[1:], terms[0])))


def _states(targets: Tensor, lengths: Tensor, blank: int, longest: int) -> Tensor:
    """Each row's labels, with a blank before, between and after them."""
    starts = lengths.cumsum(0) - lengths

    def label(n: Scalar, s: Scalar) -> Scalar:
        is_label = (s % 2 == 1) & (s // 2 < lengths[n]) & (s // 2 < longest)
        given = targets[n, s // 2] if targets.ndim == 2 else targets[starts[n] + s // 2]
        return where(is_label, given.to(INT64), blank)

    return compute(label, (lengths.shape[0], 2 * longest + 1))


def _log_likelihoods(scores: Tensor, states: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """Add up the chances of all the paths through the states, frame by frame."""
    count = states.shape[1]
    may_skip = compute(lambda n, s: states[n, s] != states[n, maximum(s - 2, 0)], states.shape)

    def advance(reached: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, t = frame

        def element(n: Scalar, s: Scalar) -> Scalar:
            stepped = where(s >= 1, reached[n, s - 1], -math.inf)
            skipped = where((s >= 2) & may_skip[n, s], reached[n, maximum(s - 2, 0)], -math.inf)
            total = _log_of_sum(reached[n, s], stepped, skipped) + emitted[n, s]
            return where(t[()] < frames[n], total, reached[n, s])

        return compute(element, states.shape), None

    start = compute(lambda n, s: where(s == 0, 0, -math.inf).to(scores.dtype), states.shape)
    emitted = compute(lambda t, n, s: scores[t, n, states[n, s]])
    reached, _ = scan(advance, start, (emitted, arange(scores.shape[0])))

    def ending(n: Scalar, s: Scalar) -> Scalar:
        chance: Scalar = reached[n, s]
        return where(is_inside([s], [count]), chance, -math.inf)

    return compute(
        lambda n: _log_of_sum(ending(n, 2 * lengths[n]), ending(n, 2 * lengths[n] - 1)),
        frames.shape,
    )


@op(autocast="float32")
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    lengths: Tensor,
    longest: int,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    scores = log_probs.to(log_probs.dtype.working)
    scores = scores if scores.ndim == 3 else scores.unsqueeze(1)
    frames, lengths = frames.to(INT64).flatten(), lengths.to(INT64).flatten()
    time, batch, classes = scores.shape
    if not frames.shape == lengths.shape == (batch,) or targets.shape[:-1] not in ((), (batch,)):
        raise ShapeError(f"ctc_loss needs a target and two lengths for each of {batch} sequences")
    if not 0 <= blank < classes:
        raise ArgumentError(f"the blank, {blank}, is not one of the {classes} classes")
    require((frames >= 0) & (frames <= time), "an input length does not fit log_probs")
    needed = lengths if targets.ndim == 2 else lengths.sum()
    require((lengths >= 0) & (needed <= targets.shape[-1]), "the target lengths do not fit targets")
    losses = -_log_likelihoods(scores, _states(targets, lengths, blank, longest), frames, lengths)
    # PyTorch's gradient has that of the probabilities' sum too, which a log_softmax cancels.
    mass = compute(
        lambda n: reduce("sum", lambda t, c: exp(scores[t, n, c]), where=lambda t, c: t < frames[n])
    )
    losses = _with_gradient_added(losses, mass)
    losses = where(losses == math.inf, 0, losses) if zero_infinity else losses
    losses = losses / lengths.clamp(min=1) if reduction == "mean" else losses
    return reduced(losses.view(log_probs.shape[1:-1]), reduction).to(log_probs.dtype)


@op
def _with_gradient_added(value: Tensor, other: Tensor) -> Tensor:
    return value.clone()


@_with_gradient_added.gradient
def _(dy: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return dy, dy


def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Measure the negative log-likelihood of label sequences, over all their alignments with the frames.

    `log_probs` has the axes (time, batch, classes). `targets` has a padded row for each sequence, or
    all of them end to end. "mean" first divides each loss by its target's length.
    """
    scores, labels, lengths = map(as_tensor, (log_probs, targets, target_lengths))
    require_floats(scores, "ctc_loss")
    if scores.ndim not in (2, 3) or labels.ndim not in (1, 2):
        raise ShapeError(f"log_probs of shape {scores.shape} do not fit targets of {labels.shape}")
    longest = labels.shape[-1]
    if labels.ndim == 1 and isinstance(target_lengths, list | tuple):
        longest = max([0, *target_lengths])
    elif labels.ndim == 1:
        # A target that is longer than the input has no alignment, and so needs no states.
        is_known = not current_trace() and lengths.numel()
        longest = max(int(lengths.max()), 0) if is_known else min(longest, scores.shape[0])
    frames = as_tensor(input_lengths)
    return _ctc_loss(scores, labels, frames, lengths, longest, blank, reduction, zero_infinity)
