"""`eingrad train`."""

from __future__ import annotations

import math
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..base.errors import ArgumentError
from ..nn.resuming import Progress
from ..nn.training import Recipe
from . import models, runs
from .models import Architecture
from .runs import Run
from .session import Session

_FINE_TUNING_RATES: dict[str, Any] = {"lr": 5e-5, "min_lr": 5e-6}
_ADAPTER_RATES: dict[str, Any] = {"lr": 5e-4, "min_lr": 5e-5}
_SET_BY_PRETRAINED = ("layers", "heads", "width", "bias", "tie", "init_std", "model_spec")


def train(
    call: typer.Context,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A text. With none, Python's language reference."),
    ] = None,
    resumed: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The run, for --resume.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in DIR, or in --out.")
    ] = False,
    source: models.Source = None,
    lora: Annotated[
        int | None,
        typer.Option(min=1, metavar="RANK", help="Train only adapters of the --from model."),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="FILE's; by default UTF-8, or else the likeliest."),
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
    ] = Run.eval_every,
    tune: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Tune the step for so long first.")
    ] = 0,
    detect_nan: Annotated[
        bool, typer.Option("--detect-nan", help="Name the operator that makes a NaN. Slow.")
    ] = False,
) -> int:
    """Train a GPT on the first 90% of a text, and validate it on the rest."""
    values: dict[str, Any] = locals() | {"dtype": dtype.value}
    given = {
        name: values[name]
        for name in call.params
        if getattr(call.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ArgumentError(f"{_flag(name)} cannot be {value}")

    if resume:
        if file and not file.is_file() and not (resumed or (out and not file.is_dir())):
            file, resumed = resumed, file
        if resumed and out and resumed.resolve() != out.resolve():
            raise ArgumentError(
                f"a run goes on in its own folder; to branch off, copy {resumed} to {out} first"
            )
        if not (out := resumed or out):
            raise ArgumentError("--resume needs the run's folder: eingrad train --resume DIR")
        stamp, run = runs.stamp(out), _resumed(out, given)
        run.text = str(file.resolve()) if file else run.text
        return Session.resume(run, out, model_spec).train(out, stamp, 0, detect_nan)

    if resumed:
        raise ArgumentError(
            f"there is one FILE to train on; did you mean --out {resumed}, or --resume?"
        )
    if source and (fixed := [name for name in _SET_BY_PRETRAINED if name in given]):
        raise ArgumentError(
            f"{_flag(fixed[0])} cannot be combined with --from, whose model settles that"
        )
    if lora and not source:
        raise ArgumentError("--lora adapts a pretrained model; name one with --from")
    stamp = runs.stamp(out)
    runs.require_unused(out, overwrite)
    rates = _ADAPTER_RATES if lora else _FINE_TUNING_RATES if source else {}
    recipe = Recipe(**rates | _settings_of(Recipe, given))
    if "min_lr" not in given:
        recipe = replace(recipe, min_lr=min(recipe.min_lr, recipe.lr / 10))
    asked = _settings_of(Architecture, given)
    run = Run(
        Architecture(**asked),
        recipe,
        model_spec,
        lora=lora,
        text=str(file) if file else None,
        encoding=encoding,
        eval_every=eval_every,
        device=device,
    )
    return Session.begin(run, source, asked).train(out, stamp, tune, detect_nan)


def _flag(name: str) -> str:
    return "--" + {"model_spec": "model", "source": "from"}.get(name, name).replace("_", "-")


def _settings_of(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _resumed(folder: Path, given: dict[str, Any]) -> Run:
    """Read a run's settings. Its first command can be repeated, but only a few flags can change."""
    run = Run.read(folder / runs.CHECKPOINT)
    if given.get("overwrite"):
        raise ArgumentError("--resume and --overwrite contradict each other")
    if "source" in given and not run.pretrained:
        raise ArgumentError(f"{folder} was begun with no --from, which cannot change")
    if "lora" in given and not run.lora:
        raise ArgumentError(f"{folder} was begun with no --lora, which cannot change")
    for name, value in (asdict(run.architecture) | asdict(run.recipe) | {"lora": run.lora}).items():
        if name != "steps" and given.get(name, value) != value:
            raise ArgumentError(
                f"{folder} was begun with {_flag(name)} {value}, which cannot change"
            )
    done = Progress.read(folder / runs.CHECKPOINT).step
    if (steps := given.get("steps", run.recipe.steps)) < done:
        raise ArgumentError(f"{folder} has done {done} steps already")
    changes = {name: given[name] for name in ("eval_every", "device", "encoding") if name in given}
    return replace(run, recipe=replace(run.recipe, steps=steps), **changes)
