"""The steps of `eingrad train`, with its validations and checkpoints, and its ways to stop."""

from __future__ import annotations

import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from ..base.errors import NotFiniteError
from ..nn.checkpoint import save_checkpoint
from ..nn.text import Corpus
from ..nn.training import Trainer
from . import runs
from .runs import Run

_SAMPLED_VALIDATION_BATCHES = 20


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the step in hand can finish. A second one acts as usual."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main
    }

    def note(number: int, _: Any) -> None:
        received.append(number)
        signal.signal(number, before[signal.Signals(number)])

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Loop:
    """Only the first of several processes has a folder."""

    def __init__(
        self, run: Run, trainer: Trainer, corpus: Corpus, folder: Path | None, progress: Progress
    ) -> None:
        self._run, self._trainer, self._corpus, self._folder, self._progress = (
            run,
            trainer,
            corpus,
            folder,
            progress,
        )
        self._tokens = run.recipe.batch * corpus.context

    def until_stopped(self) -> int:
        """Returns 0 at the last step, or the number of the signal that came first."""
        run, steps = self._run, self._run.recipe.steps
        bar = self._progress.add_task("training", total=steps, completed=run.step, note="")
        durations: list[float] = []
        with _stop_requests() as signals:
            if run.step == 0:
                outdated = runs.exported_files(self._folder, keep_tokenizer=bool(run.pretrained))
                self._save()  # so that any run can be resumed
                for path in outdated:
                    path.unlink(missing_ok=True)
            elif self._folder:
                runs.write_metrics(
                    self._folder, run.metrics
                )  # a kill may have come between the two files
            while run.step < steps:
                start = time.perf_counter()
                loss = self._trainer.step(self._corpus)
                durations.append(time.perf_counter() - start)
                run.step += 1
                run.losses.append(loss)
                note = f"loss {loss:.3f}  {self._tokens / durations[-1]:,.0f} tokens/s"
                self._progress.update(bar, completed=run.step, note=note)
                is_due = run.step % run.eval_every == 0 or run.step == steps
                if is_due:
                    self._validate(statistics.median(durations))
                    durations = []
                # All processes must stop after the same step.
                stoppers, numbers = self._trainer.world.total(bool(signals), sum(signals[:1]))
                if is_due or stoppers:
                    self._save()
                if is_due:
                    self._report()
                if stoppers and run.step < steps:
                    return round(numbers / stoppers)
        return 0

    def _validate(self, pace: float) -> None:
        run = self._run
        most = _SAMPLED_VALIDATION_BATCHES if run.step < run.recipe.steps else None
        if not math.isfinite(loss := self._trainer.validation_loss(self._corpus, most)):
            raise NotFiniteError(f"the validation loss became {loss} at step {run.step}")
        row = {"step": run.step, "train_loss": statistics.fmean(run.losses), "val_loss": loss}
        run.metrics.append(row | {"tokens_per_second": round(self._tokens / pace)})
        run.losses = []

    def _report(self) -> None:
        row, steps = self._run.metrics[-1], self._run.recipe.steps
        left = (steps - row["step"]) * self._tokens / max(row["tokens_per_second"], 1)
        self._progress.console.print(
            f"step {row['step']:>{len(str(steps))}}/{steps}  train loss {row['train_loss']:.4f}  "
            f"val loss {row['val_loss']:.4f}  {row['tokens_per_second']:,} tokens/s  {left:.0f} s left"
        )

    def _save(self) -> None:
        run, trainer = self._run, self._trainer
        if self._folder is None:
            return
        for name, parameter in trainer.model.named_parameters():
            if not np.isfinite(parameter.numpy()).all():
                raise NotFiniteError(f"{name} is no longer finite after step {run.step}")
        if trainer.scaler:
            run.scaler = {name: x.item() for name, x in trainer.scaler.state_dict().items()}
        save_checkpoint(
            self._folder / runs.CHECKPOINT, trainer.model, trainer.optimizer, run.as_extra()
        )
        runs.write_metrics(self._folder, run.metrics)
