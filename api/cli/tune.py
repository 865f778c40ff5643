"""`eingrad tune`."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..base.errors import ArgumentError
from ..nn import Module
from ..nn.training import Recipe, Trainer
from ..schedules import records
from ..tools import tuning
from . import models
from .display import console, progress_bars
from .models import Architecture


class Space(StrEnum):
    eingrad = records.OURS
    stock = records.STOCK


def tune(
    spec: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE.py:NAME]",
            help="A function of no arguments that returns (f, args), or one that builds a model, as "
            "for train --model. With none, a GPT's training step.",
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="The time budget; 0 only imports or exports.")
    ] = 60,
    space: Annotated[Space, typer.Option(help="Our schedules, or TVM's own.")] = Space.eingrad,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the best time against tuning time here.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="Afterwards, add your records to this log.")
    ] = None,
    imported: Annotated[
        Path | None, typer.Option("--import", help="First, take the records of this log.")
    ] = None,
    vocab: Annotated[int, typer.Option(min=1, help="Distinct tokens.")] = Architecture.vocab,
    layers: models.Layers = Architecture.layers,
    heads: models.Heads = Architecture.heads,
    width: models.Width = Architecture.width,
    context: models.Context = Architecture.context,
    bias: models.Bias = Architecture.bias,
    dropout: models.Dropout = Architecture.dropout,
    tie: models.Tie = Architecture.tie,
    batch: models.Batch = Recipe.batch,
    device: models.Device = "cpu",
    dtype: models.DType = models.Precision.float32,
) -> None:
    """Search for faster kernels. Every later run on this kind of machine uses what is found."""
    terminal = console()
    if imported:
        terminal.print(f"Imported {records.import_tuning(imported)} records from {imported}")
    if seconds:
        architecture = Architecture(vocab, context, width, heads, layers, bias, dropout, tie)
        with progress_bars():
            f, args = _workload(spec, architecture, Recipe(batch=batch, dtype=dtype.value), device)
        report = tuning.tune(f, *args, seconds=seconds, space=space.value)
        terminal.print(report, soft_wrap=False)
        if plot:
            report.plot(plot)
    if export:
        terminal.print(f"Exported {records.export_tuning(export)} records to {export}")


def _workload(
    spec: str | None, architecture: Architecture, recipe: Recipe, device: str
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    built = models.build(architecture, spec)
    if isinstance(built, Module):
        tokens = np.random.default_rng(0).integers(
            architecture.vocab, size=(2, recipe.batch, architecture.context)
        )
        return Trainer(built.to(device=device), recipe).update.program, tuple(tokens)
    if not (
        isinstance(built, tuple)
        and len(built) == 2
        and callable(built[0])
        and isinstance(built[1], tuple | list)
    ):
        raise ArgumentError(
            f"{spec} must give an nn.Module, or a pair (f, args), not a {type(built).__name__}"
        )
    return built[0], tuple(built[1])
