"""What `eingrad train` shows and writes while the training loop runs."""

from __future__ import annotations

import math
import statistics
from pathlib import Path

from rich.progress import Progress

from ..base.errors import NotFiniteError
from ..nn.text import Corpus
from ..nn.training import Trainer
from . import runs
from .runs import Run

_SAMPLED_VALIDATION_BATCHES = 20


class Reporter:
    """The functions that the loop calls back. Only the first of several processes has a folder."""

    def __init__(
        self, run: Run, trainer: Trainer, corpus: Corpus, folder: Path | None, bars: Progress
    ) -> None:
        self._run, self._trainer, self._corpus = run, trainer, corpus
        self._folder, self._bars = folder, bars
        self._progress, self._steps = trainer.progress, run.recipe.steps
        self._tokens = run.recipe.batch * corpus.context
        self._durations: list[float] = []  # of the steps since the last validation
        done = self._progress.step
        self._bar = bars.add_task("training", total=self._steps, completed=done, note="")
        if folder and done:  # A kill may have come between the checkpoint and the metrics.
            runs.write_metrics(folder, self._progress.metrics)

    def on_step(self, loss: float, seconds: float) -> None:
        self._durations.append(seconds)
        note = f"loss {loss:.3f}  {self._tokens / seconds:,.0f} tokens/s"
        self._bars.update(self._bar, completed=self._progress.step, note=note)

    def validate(self) -> dict[str, float]:
        step = self._progress.step
        most = _SAMPLED_VALIDATION_BATCHES if step < self._steps else None
        if not math.isfinite(loss := self._trainer.validation_loss(self._corpus, most)):
            raise NotFiniteError(f"the validation loss became {loss} at step {step}")
        pace, self._durations = statistics.median(self._durations), []
        return {"val_loss": loss, "tokens_per_second": round(self._tokens / pace)}

    def save(self) -> None:
        """Write the checkpoint and the metrics, and print the row that this step added, if any."""
        folder, run, progress = self._folder, self._run, self._progress
        if folder is None:
            return
        # A run that is overwritten keeps its exported model until the new checkpoint is there.
        outdated = [] if progress.step else runs.exported_files(folder, bool(run.pretrained))
        self._trainer.save(folder / runs.CHECKPOINT, run.as_extra())
        runs.write_metrics(folder, progress.metrics)
        for path in outdated:
            path.unlink(missing_ok=True)
        if progress.metrics and progress.metrics[-1]["step"] == progress.step:
            self._print_last_row()

    def _print_last_row(self) -> None:
        row, steps = self._progress.metrics[-1], self._steps
        left = (steps - row["step"]) * self._tokens / max(row["tokens_per_second"], 1)
        self._bars.console.print(
            f"step {row['step']:>{len(str(steps))}}/{steps}  train loss {row['train_loss']:.4f}  "
            f"val loss {row['val_loss']:.4f}  {row['tokens_per_second']:,} tokens/s  {left:.0f} s left"
        )
