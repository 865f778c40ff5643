"""Scores for predictions, computed with NumPy outside any compiled program.

Classifiers give `scores` of shape (samples, classes), and `labels` are class numbers. Precision and
recall take probabilities; the others take logits too, as long as one class's scores rank the samples.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..dsl.errors import ShapeError
from ..dsl.primitives import Array

__all__ = [
    "accuracy",
    "mean_absolute_error",
    "mean_squared_error",
    "pr_auc",
    "precision",
    "recall",
    "roc_auc",
]


def _errors(predictions: Any, targets: Any) -> Array:
    a, b = np.asarray(predictions, np.float64), np.asarray(targets, np.float64)
    if a.shape != b.shape:
        raise ShapeError(f"the predictions have shape {a.shape}, but the targets have {b.shape}")
    return a - b


def mean_absolute_error(predictions: Any, targets: Any) -> float:
    return float(np.abs(_errors(predictions, targets)).mean())


def mean_squared_error(predictions: Any, targets: Any) -> float:
    return float(np.square(_errors(predictions, targets)).mean())


def _classified(scores: Any, labels: Any) -> tuple[Array, Array]:
    scores, labels = np.asarray(scores), np.asarray(labels)
    if scores.ndim != 2 or labels.shape != scores.shape[:1]:
        raise ShapeError(
            f"scores of shape {scores.shape} do not fit labels of shape {labels.shape}"
        )
    return scores, labels


def accuracy(scores: Any, labels: Any) -> float:
    scores, labels = _classified(scores, labels)
    return float((scores.argmax(1) == labels).mean())


def _hits(scores: Any, labels: Any, positive: int, threshold: float) -> tuple[Array, Array]:
    scores, labels = _classified(scores, labels)
    return scores[:, positive] >= threshold, labels == positive


def precision(scores: Any, labels: Any, positive: int = 0, threshold: float = 0.5) -> float:
    """0 if nothing is predicted positive."""
    predicted, actual = _hits(scores, labels, positive, threshold)
    return float((predicted & actual).sum() / max(predicted.sum(), 1))


def recall(scores: Any, labels: Any, positive: int = 0, threshold: float = 0.5) -> float:
    """0 if nothing is positive."""
    predicted, actual = _hits(scores, labels, positive, threshold)
    return float((predicted & actual).sum() / max(actual.sum(), 1))


def _sweep(scores: Any, labels: Any, positive: int) -> tuple[Array, Array]:
    """The true and the false positives as the threshold falls past each distinct score."""
    scores, labels = _classified(scores, labels)
    _, group = np.unique(-scores[:, positive], return_inverse=True)
    true, false = (
        np.bincount(group, (labels == positive) == side).cumsum() for side in (True, False)
    )
    return true, false


def roc_auc(scores: Any, labels: Any, positive: int = 0) -> float:
    """NaN unless both kinds of label occur."""
    true, false = _sweep(scores, labels, positive)
    pairs = true[-1] * false[-1]
    return float(np.trapezoid(np.r_[0, true], np.r_[0, false]) / pairs) if pairs else np.nan


def pr_auc(scores: Any, labels: Any, positive: int = 0) -> float:
    """As average precision, with no interpolation. NaN if nothing is positive."""
    true, false = _sweep(scores, labels, positive)
    return (
        float(np.diff(true, prepend=0) @ (true / (true + false)) / true[-1]) if true[-1] else np.nan
    )
