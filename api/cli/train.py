"""`eingrad train`."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

from ..dsl.errors import ArgumentError
from ..nn.checkpoint import save_checkpoint
from ..nn.text import Corpus, python_reference, read_text
from ..nn.training import Recipe, Trainer
from ..runtime import tuning
from ..runtime.devices import as_device
from ..runtime.random import manual_seed
from . import models, runs
from .display import progress_bars
from .models import Architecture
from .sample import LENGTH, TEMPERATURE, print_sample

_SAMPLED_VALIDATION_BATCHES = 20


def train(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A text. With none, Python's language reference."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = Recipe.steps,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder; by default a new one in runs/."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run that --out holds.")
    ] = False,
    layers: models.Layers = Architecture.layers,
    heads: models.Heads = Architecture.heads,
    width: models.Width = Architecture.width,
    context: models.Context = Architecture.context,
    bias: models.Bias = Architecture.bias,
    dropout: models.Dropout = Architecture.dropout,
    tie: models.Tie = Architecture.tie,
    init_std: models.InitStd = Architecture.init_std,
    model_spec: models.ModelSpec = None,
    batch: models.Batch = Recipe.batch,
    lr: Annotated[
        float, typer.Option(min=0, help="The learning rate after the warm-up.")
    ] = Recipe.lr,
    min_lr: Annotated[
        float, typer.Option(min=0, help="The rate that the cosine ends at.")
    ] = Recipe.min_lr,
    warmup: Annotated[int, typer.Option(min=0, help="Warm-up steps.")] = Recipe.warmup,
    beta1: Annotated[float, typer.Option(help="AdamW's decay of the mean.")] = Recipe.beta1,
    beta2: Annotated[float, typer.Option(help="AdamW's decay of the mean square.")] = Recipe.beta2,
    weight_decay: Annotated[
        float, typer.Option(min=0, help="On matrices only.")
    ] = Recipe.weight_decay,
    clip: Annotated[
        float, typer.Option(min=0, help="The largest gradient norm; 0 for no limit.")
    ] = Recipe.clip,
    seed: models.Seed = Recipe.seed,
    device: models.Device = "cpu",
    dtype: models.DType = models.Precision.float32,
    eval_every: Annotated[
        int, typer.Option(min=1, help="Steps between validations and checkpoints.")
    ] = 250,
    tune: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Tune the step for so long first.")
    ] = 0,
) -> None:
    """Train a character-level GPT on the first 90% of a text, and validate it on the rest."""
    recipe = Recipe(
        steps, batch, lr, min_lr, warmup, beta1, beta2, weight_decay, clip, seed, dtype.value
    )
    for name, value in (asdict(recipe) | {"dropout": dropout, "init_std": init_std}).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ArgumentError(f"--{name.replace('_', '-')} cannot be {value}")
    as_device(device)
    runs.require_unused(out, overwrite)
    name = str(file) if file else "Python's language reference"
    corpus = Corpus(read_text(file) if file else python_reference(), context, name)
    architecture = Architecture(
        len(corpus.alphabet.characters), context, width, heads, layers, bias, dropout, tie, init_std
    )
    described = {
        "architecture": asdict(architecture),
        "alphabet": corpus.alphabet.characters,
        "model": model_spec,
        "recipe": asdict(recipe),
    }

    with progress_bars() as progress:
        manual_seed(seed)
        trainer = Trainer(models.build_model(architecture, model_spec).to(device=device), recipe)
        say = progress.console.print
        size = sum(parameter.numel() for parameter in trainer.model.parameters())
        say(f"Training {size:,} parameters on {name} ({len(corpus.training):,} characters)")
        start = time.perf_counter()
        program = trainer.update.compile(*corpus.training_batch(batch, seed, 0))
        say(f"Compiled {len(program.kernels)} kernels in {time.perf_counter() - start:.1f} s")
    if tune:
        say(
            tuning.tune(trainer.update, *corpus.training_batch(batch, seed, 0), seconds=tune),
            soft_wrap=False,
        )
    with progress_bars() as progress:
        folder = runs.new_run(out, file.stem if file else "python", overwrite)
        _run_steps(trainer, corpus, folder, described, eval_every, progress)
    say(f"Saved to {folder}. A sample:\n")
    print_sample(trainer.model, corpus.alphabet, context, "", LENGTH, TEMPERATURE, seed)


def _run_steps(
    trainer: Trainer,
    corpus: Corpus,
    folder: Path,
    described: dict[str, Any],
    eval_every: int,
    progress: Progress,
) -> None:
    steps, tokens = trainer.recipe.steps, trainer.recipe.batch * corpus.context
    bar = progress.add_task("training", total=steps, note="")
    losses: list[float] = []
    durations: list[float] = []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        losses.append(trainer.step(corpus))
        durations.append(time.perf_counter() - start)
        _require_finite(losses[-1], step)
        progress.update(
            bar,
            completed=step,
            note=f"loss {losses[-1]:.3f}  {tokens / durations[-1]:,.0f} tokens/s",
        )
        if step % eval_every and step < steps:
            continue
        val_loss = trainer.validation_loss(
            corpus, _SAMPLED_VALIDATION_BATCHES if step < steps else None
        )
        _require_finite(val_loss, step)
        save_checkpoint(
            folder / runs.CHECKPOINT, trainer.model, trainer.optimizer, described | {"step": step}
        )
        train_loss, pace = statistics.fmean(losses), statistics.median(durations)
        runs.log_metrics(
            folder,
            step=step,
            train_loss=train_loss,
            val_loss=val_loss,
            tokens_per_second=round(tokens / pace),
        )
        progress.console.print(
            f"step {step:>{len(str(steps))}}/{steps}  train loss {train_loss:.4f}  val loss {val_loss:.4f}  "
            f"{tokens / pace:,.0f} tokens/s  {(steps - step) * pace:.0f} s left"
        )
        losses, durations = [], []


def _require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise ArgumentError(f"the loss became {loss} at step {step}; try a lower --lr")
