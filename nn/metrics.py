"""scikit-learn's scores, computed with NumPy from `(outputs, targets)`, outside any compiled program.

A classifier's outputs have a column for each class, or are one number for each sample: the
probability of class 1, or the predicted class. Labels are class numbers, or one-hot rows.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..base.errors import ArgumentError, NotFiniteError, ShapeError
from ..dsl.ir.primitives import Array
from ..tracing.tensor import Tensor, tensor

__all__ = [
    "accuracy",
    "mean_absolute_error",
    "mean_squared_error",
    "pr_auc",
    "precision",
    "recall",
    "roc_auc",
]


def _numbers(data: Any) -> Array:
    """Convert to an array of floats. Floats keep their type, so a threshold rounds as they did."""
    is_tensor = isinstance(data, Tensor) or hasattr(data, "requires_grad")
    array = tensor(data).numpy() if is_tensor else np.asarray(data)
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"a metric takes numbers, not {array.dtype}; number the classes from 0")
    if not array.size:
        raise ShapeError("there are no samples to score")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _errors(predictions: Any, targets: Any) -> Array:
    a, b = _numbers(predictions), _numbers(targets)
    if a.shape != b.shape:
        raise ShapeError(f"the predictions have shape {a.shape}, but the targets have {b.shape}")
    return a.astype(np.float64) - b


def mean_absolute_error(predictions: Any, targets: Any) -> float:
    """Average the absolute differences between two arrays of one shape.

    >>> nn.metrics.mean_absolute_error([1.0, 2.0], [1.0, 5.0])
    1.5
    """
    return float(np.abs(_errors(predictions, targets)).mean())


def mean_squared_error(predictions: Any, targets: Any) -> float:
    """Average the squared differences between two arrays of one shape.

    >>> nn.metrics.mean_squared_error([1.0, 2.0], [1.0, 5.0])
    4.5
    """
    return float(np.square(_errors(predictions, targets)).mean())


def _is_whole(x: Array) -> bool:
    return bool((np.isfinite(x) & (x == np.floor(x))).all())


def _classified(scores: Any, labels: Any) -> tuple[Array, Array]:
    """Give scores of shape (samples,) or (samples, classes), and a class number for each sample."""
    scores, labels = (
        x[:, 0] if x.shape[1:] == (1,) else x for x in (_numbers(scores), _numbers(labels))
    )
    if scores.ndim not in (1, 2) or labels.shape not in (scores.shape[:1], scores.shape):
        raise ShapeError(
            f"scores of shape {scores.shape} do not fit labels of shape {labels.shape}"
        )
    if np.isnan(scores).any():
        raise NotFiniteError("some of the scores are NaN")
    if not _is_whole(labels):
        raise ArgumentError(
            "labels must be class numbers, and some are not whole; the order is (outputs, targets)"
        )
    if labels.ndim == 2:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise ArgumentError("each row of labels must hold a single 1; score each column alone")
        labels = labels.argmax(1)
    if scores.ndim == 2 and not 0 <= labels.min() <= labels.max() < scores.shape[1]:
        raise ArgumentError(
            f"the scores are for classes 0 to {scores.shape[1] - 1}, but the labels run from "
            f"{labels.min():.0f} to {labels.max():.0f}"
        )
    return scores, labels


def _are_probabilities(scores: Array) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _require_probabilities(scores: Array) -> None:
    if not _are_probabilities(scores):
        cure = "softmax" if scores.ndim == 2 else "sigmoid"
        raise ArgumentError(f"these scores are not probabilities; apply {cure} to them first")


def _other_class(labels: Array) -> int:
    """Find the class that is not 1, where each sample has one score."""
    other = -1 if labels.min() < 0 else 0
    if not np.isin(labels, (other, 1)).all():
        raise ArgumentError(
            "with one score for each sample, the labels must be 0 and 1, or -1 and 1; "
            "for more classes, give a column for each"
        )
    return other


def _are_classes(scores: Array, labels: Array) -> bool:
    """Tell predicted classes from probabilities. Zeros and ones score the same as either."""
    return (
        scores.ndim == 1
        and _is_whole(scores)
        and not (_are_probabilities(scores) and labels.max() <= 1)
    )


def accuracy(scores: Any, labels: Any) -> float:
    """Compute the share of samples whose likeliest class is the label. The first wins a tie.

    >>> nn.metrics.accuracy([[0.9, 0.1], [0.4, 0.6]], [0, 0])
    0.5
    """
    scores, labels = _classified(scores, labels)
    if scores.ndim == 2:
        scores = scores.argmax(1)
    elif not _are_classes(scores, labels):
        _require_probabilities(scores)
        scores = np.where(scores > 0.5, 1, _other_class(labels))
    return float((scores == labels).mean())


def _positive_class(positive: int | None, classes: list[int]) -> int:
    if positive is None and len(classes) > 2:
        raise ArgumentError(f"there are {len(classes)} classes; name one with positive=")
    positive = 1 if positive is None else positive
    if positive not in classes and len(classes) > 1:
        raise ArgumentError(f"positive={positive} is not one of the classes, {classes}")
    return int(positive)


def _of_one_class(scores: Array, labels: Array, positive: int | None) -> tuple[Array, int]:
    """Pick the column that speaks of the positive class, and give that class too."""
    if scores.ndim == 1:
        return scores, _positive_class(positive, [_other_class(labels), 1])
    _require_probabilities(scores)  # a column of logits does not even rank the samples
    positive = _positive_class(positive, list(range(scores.shape[1])))
    return scores[:, positive], positive


def _hits(scores: Any, labels: Any, positive: int | None, threshold: float) -> tuple[Array, Array]:
    scores, labels = _classified(scores, labels)
    if _are_classes(scores, labels):
        positive = _positive_class(positive, np.union1d(scores, labels).astype(int).tolist())
        return scores == positive, labels == positive
    _require_probabilities(scores)
    column, positive = _of_one_class(scores, labels, positive)
    chance = 1 - column if scores.ndim == 1 and positive != 1 else column
    return chance >= threshold, labels == positive


def precision(
    scores: Any, labels: Any, positive: int | None = None, threshold: float = 0.5
) -> float:
    """Compute the share of predicted positives that are right, or 0 if there are none.

    Class 1, or the class `positive`, is predicted from a probability of `threshold` up.

    >>> nn.metrics.precision([0.9, 0.6, 0.2], [1, 0, 0])
    0.5
    """
    predicted, actual = _hits(scores, labels, positive, threshold)
    return float((predicted & actual).sum() / max(predicted.sum(), 1))


def recall(scores: Any, labels: Any, positive: int | None = None, threshold: float = 0.5) -> float:
    """Compute the share of actual positives that are predicted, or 0 if there are none.

    Class 1, or the class `positive`, is predicted from a probability of `threshold` up.

    >>> nn.metrics.recall([0.9, 0.6, 0.2], [1, 0, 1])
    0.5
    """
    predicted, actual = _hits(scores, labels, positive, threshold)
    return float((predicted & actual).sum() / max(actual.sum(), 1))


def _sweep(scores: Any, labels: Any, positive: int | None) -> tuple[Array, Array]:
    """Count the true and the false positives as the threshold falls past each distinct score."""
    scores, labels = _classified(scores, labels)
    column, positive = _of_one_class(scores, labels, positive)
    _, group = np.unique(
        column if scores.ndim == 1 and positive != 1 else -column, return_inverse=True
    )
    true, false = (
        np.bincount(group, (labels == positive) == side).cumsum() for side in (True, False)
    )
    return true, false


def roc_auc(scores: Any, labels: Any, positive: int | None = None) -> float:
    """Compute the chance that a positive sample scores above a negative one, with ties as half.

    It is NaN unless both kinds of label occur. One score for each sample may also be a logit.

    >>> nn.metrics.roc_auc([0.9, 0.6, 0.3, 0.1], [1, 0, 1, 0])
    0.75
    """
    true, false = _sweep(scores, labels, positive)
    pairs = true[-1] * false[-1]
    return float(np.trapezoid(np.r_[0, true], np.r_[0, false]) / pairs) if pairs else np.nan


def pr_auc(scores: Any, labels: Any, positive: int | None = None) -> float:
    """Compute the area under the precision-recall curve, as average precision.

    There is no interpolation. It is 0 if nothing is positive.

    >>> nn.metrics.pr_auc([0.9, 0.6, 0.3, 0.1], [1, 0, 0, 1])
    0.75
    """
    true, false = _sweep(scores, labels, positive)
    return float(np.diff(true, prepend=0) @ (true / (true + false)) / max(true[-1], 1))


HIGHER_IS_BETTER = (accuracy, precision, recall, roc_auc, pr_auc)
