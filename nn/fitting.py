"""A small training loop for data that fits in memory, with validation and the best weights."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.primitives import Array
from ..tracing.differentiate import gradients
from ..tracing.function import jit
from ..tracing.tensor import Tensor, tensor
from .metrics import HIGHER_IS_BETTER
from .module import Module
from .optim import Optimizer, clip_grad_norm


@dataclass
class History:
    """One entry per epoch. `best_epoch` counts from 0, and is None with no validation."""

    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    best_epoch: int | None = None


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Afterwards, each module is in the mode that it was in before."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _predictor(model: Module, batch_size: int) -> Callable[[Array], Array]:
    forward = jit(model)

    def predict(x: Array) -> Array:
        with in_mode(model, training=False):
            starts = range(0, max(len(x), 1), batch_size)
            return np.concatenate(
                [forward(x[start : start + batch_size]).numpy() for start in starts]
            )

    return predict


def _array(data: Any) -> Array:
    return data if isinstance(data, np.ndarray) else tensor(data).numpy()


def predict(model: Module, inputs: Any, batch_size: int = 256) -> Array:
    """The model's outputs in evaluation mode, a batch at a time."""
    return _predictor(model, batch_size)(_array(inputs))


def fit(
    model: Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    optimizer: Optimizer,
    inputs: Any,
    targets: Any,
    *,
    batch_size: int = 32,
    epochs: int | None = None,
    steps: int | None = None,
    validation: float | tuple[Any, Any] = 0.0,
    metric: Callable[[Array, Array], float] | None = None,
    maximize: bool | None = None,
    clip: float | None = None,
    seed: int = 0,
) -> History:
    """Train for so many `epochs`, or `steps`, on shuffled batches.

    `validation` is a share of the data to set aside, or a pair of arrays. After each epoch it is scored
    by `metric(outputs, targets)`, or else by the loss, and the model ends with the best epoch's weights.
    The best score is the lowest, unless `maximize` is set or the metric is one of our classifiers'.
    Samples that do not fill a batch wait for the next epoch's shuffle.
    """
    x, y, rng = _array(inputs), _array(targets), np.random.default_rng(seed)
    if len(x) != len(y):
        raise ShapeError(f"there are {len(x)} inputs, but {len(y)} targets")
    rows, held_out = np.arange(len(x)), None
    if isinstance(validation, tuple | list):
        held_out = _array(validation[0]), _array(validation[1])
        if len(held_out[0]) != len(held_out[1]):
            raise ShapeError(
                f"validation has {len(held_out[0])} inputs, but {len(held_out[1])} targets"
            )
    elif not 0 <= validation < 1:
        raise ArgumentError(f"the share for validation must be from 0 up to 1, not {validation}")
    elif validation:
        aside, rows = np.split(rng.permutation(rows), [math.ceil(validation * len(x))])
        held_out = x[aside], y[aside]
    if (epochs is None) == (steps is None) or min(batch_size, len(rows), epochs or steps or 0) < 1:
        raise ArgumentError(
            "give one of epochs and steps, and leave at least one sample to train on"
        )
    if held_out is None and (metric or maximize):
        raise ArgumentError("a metric scores the validation data; set some aside with validation=")
    if clip is not None and not clip > 0:
        raise ArgumentError(f"clip must be positive, or None for no limit, not {clip}")
    if maximize is None:
        maximize = getattr(metric, "func", metric) in HIGHER_IS_BETTER

    @jit
    def step(x: Tensor, y: Tensor) -> Tensor:
        value = loss(model(x), y)
        grads = gradients(value, optimizer.params)
        optimizer.step(grads if clip is None else clip_grad_norm(grads, clip))
        return value

    size, history, best = min(batch_size, len(rows)), History(), None
    per_epoch, outputs_of = len(rows) // size, _predictor(model, max(size, 256))
    total = steps or (epochs or 0) * per_epoch
    for done in range(0, total, per_epoch):
        batches = rng.permutation(rows)[: min(per_epoch, total - done) * size].reshape(-1, size)
        with in_mode(model, training=True):
            history.losses.append(
                statistics.fmean(float(step(x[batch], y[batch])) for batch in batches)
            )
        if held_out is None:
            continue
        outputs = outputs_of(held_out[0])
        score = (
            metric(outputs, held_out[1])
            if metric
            else float(loss(tensor(outputs), tensor(held_out[1])))
        )
        history.scores.append(score)
        record = (
            history.scores[history.best_epoch]
            if history.best_epoch is not None
            else -math.inf
            if maximize
            else math.inf
        )
        if score > record if maximize else score < record:
            history.best_epoch, best = (
                len(history.scores) - 1,
                {k: v.numpy() for k, v in model.state_dict().items()},
            )
    if best is not None:
        model.load_state_dict(best)
    return history
