"""The training loop: compiled steps, validation, checkpoints, and stopping with nothing lost."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import ops
from ..base.errors import ArgumentError, FileError, NotFiniteError
from ..dsl.ir.primitives import Array
from ..runtime.tensor_files import PathLike
from ..tracing.differentiate import gradients
from ..tracing.tensor import Tensor, portable
from ..tracing.trees import leaves_of, map_leaves
from .checkpoint import load_checkpoint, read_best, write_checkpoint
from .distributed import World
from .module import Module, in_mode
from .optim import GradScaler, Optimizer, clip_grad_norm, grad_norm
from .optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from .resuming import BEST, Progress, as_stored, digest, require_same_run
from .stopping import Stopped, postponed_signals

Batches = Callable[[int], Sequence[Any]]


class TrainingLoop:
    """Trains any model on any loss and data, and can be stopped and resumed bit for bit.

    `loss(*batch)` gives the number to minimize. It is compiled together with its gradients and the
    optimizer's update. Steps run in the mode that the model is in.

    Args:
        schedule: A function from the step's number, from 0, to the learning rate; or a scheduler,
            which is stepped after each step (`ReduceLROnPlateau`, after each row of metrics).
        clip: The largest norm of the gradients.
        scaler: Scales the loss, for one that is computed in float16.
        world: The processes that share each batch. By default this one trains alone.
        check_finite: Whether a loss or gradient that is not finite raises `NotFiniteError`.

    >>> model = nn.Linear(1, 1)
    >>> def batches(step):
    ...     x = np.random.default_rng(step).standard_normal((8, 1), np.float32)
    ...     return x, 3 * x
    >>> opt = optim.SGD(model.parameters(), 0.3)
    >>> loop = nn.TrainingLoop(model, opt, lambda x, y: F.mse_loss(model(x), y))
    >>> rows = loop.run(batches, steps=20, every=10, checkpoint="line.safetensors")
    >>> [row["step"] for row in rows], round(model.weight.item(), 2)
    ([10, 20], 3.0)
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        loss: Callable[..., Tensor],
        *,
        schedule: Callable[[int], float] | LRScheduler | None = None,
        clip: float | None = None,
        scaler: GradScaler | None = None,
        world: World | None = None,
        check_finite: bool = True,
    ) -> None:
        if clip is not None and not clip > 0:
            raise ArgumentError(f"clip must be positive, or None for no limit, not {clip}")
        if not (schedule is None or callable(schedule) or isinstance(schedule, LRScheduler)):
            raise ArgumentError(f"schedule must be a function or a scheduler, not {schedule!r}")
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.world, self.progress = world or World(alone=True), Progress()
        self._loss, self._schedule, self._clip = loss, schedule, clip
        self._check_finite, self._gradient_norm = check_finite, portable(ops.zeros(()))
        self._best_weights: dict[str, Array] = {}
        self._extra: dict[str, Any] = {}  # says which run a checkpoint is from
        self.update = self.world.step(optimizer.params, self._slopes, self._apply)

    def _slopes(self, *batch: Tensor) -> tuple[Tensor, list[Tensor]]:
        loss, scaler = self._loss(*batch), self.scaler
        grads = gradients(scaler.scale(loss) if scaler else loss, self.optimizer.params)
        return loss, scaler.unscale(grads) if scaler else grads

    def _apply(self, grads: Any) -> None:
        if self._check_finite:
            self._gradient_norm.assign(grad_norm(grads))
        grads = clip_grad_norm(grads, self._clip) if self._clip else grads
        if self.scaler:
            self.scaler.step(self.optimizer, grads)
        else:
            self.optimizer.step(grads)

    def train_on(self, batch: Sequence[Any]) -> float:
        """Take one step on a tuple of arrays, of which each process takes its rows; return the loss."""
        if not isinstance(batch, tuple | list):
            raise ArgumentError(
                f"a batch is a tuple of the loss's arguments, not a {type(batch).__name__}"
            )
        part = map_leaves(lambda x: self.world.part_of(x) if getattr(x, "shape", ()) else x, batch)
        progress = self.progress
        schedule = self._schedule
        if callable(schedule):
            self.optimizer.lr = schedule(progress.step)
        progress.step += 1
        try:
            loss = float(self.update(*part))
        except NotFiniteError as error:
            raise NotFiniteError(
                f"at step {progress.step}, {error.message}", error.origin
            ) from error
        if self._check_finite:
            self._require_finite(loss)
        if isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau):
            schedule.step()
        progress.losses.append(loss)
        return loss

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise NotFiniteError(f"the loss became {loss} at step {self.progress.step}")
        # A scaler expects to overflow now and then, and skips those steps, until its scale is gone.
        if not math.isfinite(self._gradient_norm) and not (
            self.scaler and self.scaler.get_scale() >= 1
        ):
            raise NotFiniteError(f"a gradient is not finite at step {self.progress.step}")

    def run(
        self,
        batches: Batches,
        steps: int,
        *,
        every: int = 250,
        validate: Callable[[], Mapping[str, float]] = dict,
        keep_best: str | None = None,
        maximize: bool = False,
        checkpoint: PathLike | Callable[[], object] | None = None,
        identity: Mapping[str, Any] | None = None,
        on_step: Callable[[float, float], object] | None = None,
    ) -> list[dict[str, Any]]:
        """Train until `steps` steps have been taken in all, and return the rows of metrics.

        Args:
            batches: Gives the loss's arguments for a step, and depends only on that step's number.
            every: The steps between rows of metrics, and between checkpoints. The last step has both.
            validate: Gives scores by name, to join "step" and "train_loss" in a row. The model is in
                evaluation mode meanwhile.
            keep_best: The name of a score. The model ends with the weights that it had where that
                was lowest, or with `maximize`, highest.
            checkpoint: The file to save to, and to resume from if it exists. Ctrl-C and SIGTERM then
                finish the step, save, and raise `Stopped`. To manage the files yourself, `load`
                first, and pass a function that calls `save`.
            identity: JSON values, by name, that must be the same to resume, as must the model, the
                optimizer and the first batch.
            on_step: Is given each step's loss, and the seconds that it took.
        """
        if every < 1:
            raise ArgumentError(f"every must be at least 1, not {every}")
        if not callable(batches):
            raise ArgumentError("batches must be a function from a step's number to its batch")
        if (
            isinstance(self._schedule, ReduceLROnPlateau)
            and (self._schedule.mode == "max") != maximize
        ):
            raise ArgumentError("the scheduler's mode and maximize disagree on which score is best")
        if checkpoint is not None and not callable(checkpoint):
            own = dict(identity or {}) | self._identity(batches) | {BEST: [keep_best, maximize]}
            self._extra = {"identity": as_stored(own)}
            if Path(checkpoint).exists():
                require_same_run(checkpoint, self._extra["identity"], steps)
                self.load(checkpoint)
            checkpoint = partial(self.save, checkpoint)
        progress, signal = self.progress, 0
        self._join_processes()

        def add_row_if_due() -> bool:
            if not progress.losses or (progress.step % every and progress.step != steps):
                return False
            try:
                self._add_row(validate, keep_best, maximize)
            except Exception:
                if checkpoint:  # A mistake in `validate` must not cost the steps before it.
                    checkpoint()
                raise
            return True

        with postponed_signals(bool(checkpoint)) as signals:
            # A row is due now if making it failed before. A path that cannot be written fails early.
            if (add_row_if_due() or progress.step == 0) and checkpoint:
                checkpoint()
            while progress.step < steps and not signal:
                start = time.perf_counter()
                loss = self.train_on(batches(progress.step))
                if on_step:
                    on_step(loss, time.perf_counter() - start)
                is_due = add_row_if_due()
                # All processes must stop after the same step, whichever of them got the signal.
                stoppers, numbers = self.world.total(bool(signals), sum(signals[:1]))
                signal = round(numbers / max(stoppers, 1))
                if checkpoint and (is_due or signal):
                    checkpoint()
            # No process may go on, to read the checkpoint or to exit, before the first has written it.
            self.world.total(0)
        if signal or signals:
            raise Stopped(signal or signals[0], progress.step)
        if keep_best and self._best_weights:
            self.model.load_state_dict(self._best_weights)
        return progress.metrics

    def _join_processes(self) -> None:
        """Give every process the first one's weights, and wait until all have read the checkpoint."""
        self.world.share(self.model)
        (total,) = self.world.total(self.progress.step)
        if total != self.progress.step * self.world.size:
            raise FileError(
                "the processes are at different steps; each must see the same checkpoint"
            )

    def _add_row(
        self, validate: Callable[[], Mapping[str, float]], keep_best: str | None, maximize: bool
    ) -> None:
        progress, name = self.progress, keep_best or "train_loss"
        with in_mode(self.model, training=False):
            scores = validate()
        if not isinstance(scores, Mapping) or any(np.size(x) != 1 for x in scores.values()):
            raise ArgumentError(f"validate must give a dict of scores by name, not {scores!r:.80}")
        row = {"step": progress.step, "train_loss": statistics.fmean(progress.losses)}
        row |= {key: x if type(x) is int else float(x) for key, x in scores.items()}
        if name not in row:
            raise ArgumentError(f"keep_best must be one of {', '.join(row)}, not {name!r}")
        sign = -1 if maximize else 1
        record = math.inf if progress.best is None else sign * progress.metrics[progress.best][name]
        if keep_best and sign * row[name] < record:
            progress.best = len(progress.metrics)
            self._best_weights = {key: x.numpy() for key, x in self.model.state_dict().items()}
        if isinstance(self._schedule, ReduceLROnPlateau):
            self._schedule.step(row[name])
        progress.metrics.append(row)
        progress.losses = []

    def _identity(self, batches: Batches) -> dict[str, Any]:
        """Describe what a checkpoint would otherwise overrule, or be misread by, without a word."""
        if (first := digest(*leaves_of(batches(0)))) != digest(*leaves_of(batches(0))):
            raise ArgumentError(
                "batches(0) gave two different batches, so this run could not be resumed; draw "
                "from a generator that the step seeds, such as np.random.default_rng(step)"
            )
        kinds = [type(module).__name__ for module in self.model.modules()]
        tensors = {key: [str(x.dtype), x.shape] for key, x in self.model.state_dict().items()}
        schedule = self._schedule
        return {
            "model": [kinds, tensors],
            "optimizer": [type(self.optimizer).__name__, self.optimizer.defaults],
            "scheduler": isinstance(schedule, LRScheduler) and type(schedule).__name__,
            "scaler": bool(self.scaler),
            "first batch of data": first,
        }

    def save(self, path: PathLike, extra: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint, unless a weight is not finite. Only the first process writes."""
        if not self.world.is_first:
            return
        progress = self.progress
        for name, parameter in self.model.named_parameters():
            if not np.isfinite(parameter.numpy()).all():
                raise NotFiniteError(f"{name} is no longer finite after step {progress.step}")
        if self.scaler:
            progress.scaler = {name: x.item() for name, x in self.scaler.state_dict().items()}
        if isinstance(self._schedule, LRScheduler):
            progress.scheduler = self._schedule.state_dict()
        saved = {name: value for name, value in vars(progress).items() if value is not None}
        write_checkpoint(
            path,
            self.model,
            self.optimizer,
            {**self._extra, **(extra or {}), **saved},
            self._best_weights,
        )

    def load(self, path: PathLike) -> None:
        """Go back to the moment at which `save` wrote this checkpoint."""
        progress, best_weights = Progress.read(path), read_best(path)
        load_checkpoint(path, self.model, self.optimizer)
        self.progress, self._best_weights = progress, best_weights
        if self.scaler:
            self.scaler.load_state_dict(progress.scaler)
        if isinstance(self._schedule, LRScheduler):
            self._schedule.load_state_dict(progress.scheduler or {})
