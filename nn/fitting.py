"""`fit` and `predict`, for data that fits in memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.primitives import Array
from ..runtime.tensor_files import PathLike
from ..tracing.function import jit
from ..tracing.tensor import Tensor, tensor
from .loop import TrainingLoop
from .metrics import HIGHER_IS_BETTER
from .module import Module, in_mode
from .optim import Optimizer
from .resuming import as_numpy, digest


@dataclass
class History:
    """One entry per epoch. `best_epoch` counts from 0, and is None with no validation."""

    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    best_epoch: int | None = None


class _Epochs:
    """Gives a step's batch, with the rows shuffled anew for each epoch. Steps must not go back."""

    def __init__(
        self, x: Array, y: Array, rows: Array, size: int, rng: np.random.Generator
    ) -> None:
        self._x, self._y, self._rows, self._size = x, y, rows, size
        self._rng, self._epoch, self._order = rng, -1, rows
        self.steps_in_each = len(rows) // size

    def __call__(self, step: int) -> tuple[Array, Array]:
        epoch, place = divmod(step, self.steps_in_each)
        # All shuffles come from one stream, so a resumed run draws the earlier ones again.
        while self._epoch < epoch:
            self._epoch, self._order = self._epoch + 1, self._rng.permutation(self._rows)
        batch = self._order[place * self._size : (place + 1) * self._size]
        return self._x[batch], self._y[batch]


def _predictor(model: Module, batch_size: int) -> Callable[[Array], Array]:
    forward = jit(model)

    def predict(x: Array) -> Array:
        with in_mode(model, training=False):
            starts = range(0, max(len(x), 1), batch_size)
            return np.concatenate(
                [forward(x[start : start + batch_size]).numpy() for start in starts]
            )

    return predict


def predict(model: Module, inputs: Any, batch_size: int = 256) -> Array:
    """Compute the model's outputs in evaluation mode, a batch at a time, as one NumPy array.

    >>> nn.predict(nn.Linear(3, 2), np.ones((1000, 3), np.float32)).shape
    (1000, 2)
    """
    return _predictor(model, batch_size)(as_numpy(inputs))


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
    checkpoint: PathLike | None = None,
) -> History:
    """Train a model on arrays, for so many `epochs` or `steps`, to lower `loss(outputs, targets)`.

    Batches are shuffled, and samples that do not fill one wait for the next epoch's shuffle.

    Args:
        validation: A share of the data to set aside, or a pair of arrays. It is scored after each
            epoch, and the model ends with the best epoch's weights.
        metric: Gives the score from `(outputs, targets)`, in place of the loss.
        maximize: Whether the highest score is best. By default, only for our classifiers' metrics.
        clip: The largest norm of the gradients.
        checkpoint: A file that is saved after each epoch and on Ctrl-C or SIGTERM. If it exists, the
            run goes on from it. With one, a loss that is not finite raises, and leaves the file.

    >>> x = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]
    >>> model = nn.Linear(1, 1)
    >>> opt = optim.SGD(model.parameters(), 0.5)
    >>> history = nn.fit(model, F.mse_loss, opt, x, 2 * x, epochs=20, validation=0.2)
    >>> len(history.losses), history.scores[history.best_epoch] < 1e-4
    (20, True)
    """
    x, y, rng = as_numpy(inputs), as_numpy(targets), np.random.default_rng(seed)
    if len(x) != len(y):
        raise ShapeError(f"there are {len(x)} inputs, but {len(y)} targets")
    rows, held_out = np.arange(len(x)), None
    if isinstance(validation, tuple | list):
        held_out = as_numpy(validation[0]), as_numpy(validation[1])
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
    scorer = getattr(metric, "func", metric)  # A partial stands for its function.
    if maximize is None:
        maximize = scorer in HIGHER_IS_BETTER
    size = min(batch_size, len(rows))
    batches, outputs_of = _Epochs(x, y, rows, size, rng), _predictor(model, max(size, 256))

    def validate() -> dict[str, float]:
        if held_out is None:
            return {}
        outputs, wanted = outputs_of(held_out[0]), held_out[1]
        score = metric(outputs, wanted) if metric else loss(tensor(outputs), tensor(wanted))
        return {"score": float(score)}

    # With no checkpoint to go back to, a run that diverges goes on, and ends with its best weights.
    saves = checkpoint is not None
    loop = TrainingLoop(
        model, optimizer, lambda x, y: loss(model(x), y), clip=clip, check_finite=saves
    )
    identity = {"seed": seed, "batch size": size, "metric": getattr(scorer, "__name__", None)}
    with in_mode(model, training=True):
        metrics = loop.run(
            batches,
            steps or (epochs or 0) * batches.steps_in_each,
            every=batches.steps_in_each,
            validate=validate,
            keep_best=None if held_out is None else "score",
            maximize=maximize,
            checkpoint=checkpoint,
            identity=identity | {"data set": digest(x, y, *held_out or ())} if saves else None,
        )
    return History(
        [row["train_loss"] for row in metrics],
        [row["score"] for row in metrics if "score" in row],
        loop.progress.best,
    )
