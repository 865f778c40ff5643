"""A run folder. Its checkpoint holds all that it takes to go on; the other files follow from that."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import filelock

from ..base.errors import ArgumentError, FileError
from ..base.files import partial_files, write_atomically
from ..base.plots import saved_figure
from ..dsl.ir.dtypes import as_dtype
from ..nn import Module, Tokenizer, add_lora
from ..nn.architectures import class_for
from ..nn.checkpoint import read_extra
from ..nn.language_model import model_files
from ..nn.pretrained import CONFIG, GENERATION_CONFIG
from ..nn.resuming import Progress
from ..nn.shards import WEIGHTS
from ..nn.text import Alphabet, Vocabulary
from ..nn.tokenizer import TOKENIZER_FILES
from ..nn.training import Recipe
from ..tracing.random import manual_seed
from .models import Architecture, build_model

CHECKPOINT, METRICS, PLOT = "checkpoint.safetensors", "metrics.jsonl", "loss.png"
_LOCK = ".lock"


@dataclass
class Run:
    """A run's settings. Its checkpoint's `extra` has these, and the training loop's `Progress`."""

    architecture: Architecture
    recipe: Recipe
    model: str | None = None  # the user's FILE.py:NAME
    alphabet: str = ""
    pretrained: dict[str, Any] | None = None  # the model's config, if the run began from one
    generation: dict[str, Any] | None = None  # and its generation config, if it had one
    lora: int | None = None  # the rank of the adapters, if only they are trained
    text: str | None = None  # its path; None for Python's reference
    text_digest: str = ""
    encoding: str | None = None  # the text's, if --encoding named it
    eval_every: int = 250
    device: str = "cpu"
    hardware: str = ""
    tuning: list[str] = field(default_factory=list)  # the records that its kernels were built with

    @classmethod
    def read(cls, checkpoint: Path) -> Run:
        extra, progress = read_extra(checkpoint), {entry.name for entry in fields(Progress)}
        try:
            settings = {name: extra[name] for name in extra if name not in progress}
            settings["architecture"] = Architecture(**extra["architecture"])
            settings["recipe"] = Recipe(**extra["recipe"])
            return cls(**settings)
        except (KeyError, TypeError) as error:
            raise FileError(f"{checkpoint} was not written by eingrad train") from error

    def as_extra(self) -> dict[str, Any]:
        """A run that has no use for the newer settings is stored as it always was."""
        return {k: x for k, x in asdict(self).items() if x or k not in ("generation", "lora")}

    def vocabulary(self, folder: Path) -> Vocabulary:
        return Tokenizer.from_pretrained(folder) if self.pretrained else Alphabet(self.alphabet)

    def empty_model(self, spec: str | None) -> Module:
        """Build the model to load the checkpoint into. Code that a checkpoint names is never run."""
        if self.model and not spec:
            raise ArgumentError(
                f"this run trained your own model; name it again with --model {self.model!r}"
            )
        if spec and self.pretrained:
            raise ArgumentError("this run fine-tuned a pretrained model, so it takes no --model")
        manual_seed(self.recipe.seed)  # for whatever it draws and does not save
        if not self.pretrained:
            return build_model(self.architecture, spec)
        frozen_type = as_dtype(self.pretrained["dtype"]) if self.lora else None
        model = class_for(self.pretrained).blank(self.pretrained, frozen_type)
        model.generation_config = self.generation
        return add_lora(model, self.lora) if self.lora else model


def _partial_files(folder: Path) -> list[Path]:
    names = CHECKPOINT, METRICS, CONFIG, GENERATION_CONFIG, WEIGHTS, *TOKENIZER_FILES
    return [partial for name in names for partial in partial_files(folder / name)]


def require_unused(folder: Path | None, overwrite: bool) -> None:
    if folder is None or not folder.exists():
        return
    if not folder.is_dir():
        raise FileError(f"{folder} is a file; --out needs a folder")
    if not overwrite and set(folder.iterdir()) - {folder / _LOCK, *_partial_files(folder)}:
        raise FileError(
            f"{folder} is not empty; choose another --out, or pass --resume or --overwrite"
        )


def new_folder(stem: str) -> Path:
    """Make the first free `runs/STEM-N`."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (folder := Path("runs", f"{stem}-{number}")).mkdir()
        except FileExistsError:
            continue
        break
    return folder


def stamp(folder: Path | None) -> object:
    """Give a value that changes whenever the folder's checkpoint is replaced."""
    status = (folder / CHECKPOINT).stat() if folder and (folder / CHECKPOINT).exists() else None
    return status and (status.st_ino, status.st_mtime_ns)


@contextmanager
def claimed(folder: Path, expected: object) -> Iterator[None]:
    """Only one run at a time writes to a folder, and only a run's own files are ever replaced.

    `expected` is the folder's `stamp` when this run first looked at it.
    """
    lock = filelock.FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise FileError(f"another eingrad train is writing to {folder}") from error
    except OSError as error:
        raise FileError(f"cannot start a run in {folder}: {error.strerror}") from error
    try:
        if stamp(folder) != expected:
            raise FileError(f"another eingrad train has just written to {folder}; try again")
        for left_by_a_kill in _partial_files(folder):
            left_by_a_kill.unlink()
        yield
    finally:
        lock.release()


def exported_files(folder: Path, keep_tokenizer: bool) -> list[Path]:
    """List the files that the run now in the folder wrote for transformers."""
    with suppress(FileError):
        if Run.read(folder / CHECKPOINT).pretrained:
            tokenizer = () if keep_tokenizer else TOKENIZER_FILES
            return [folder / name for name in (*model_files(folder), *tokenizer)]
    return []


def write_metrics(folder: Path, metrics: Sequence[dict[str, Any]]) -> None:
    write_atomically(
        folder / METRICS, "".join(json.dumps(row) + "\n" for row in metrics).encode(), durable=False
    )


def plot_losses(folder: Path, metrics: Sequence[dict[str, Any]]) -> None:
    with saved_figure(folder / PLOT, (6, 3.6)) as axes:
        for key, label in (("train_loss", "training"), ("val_loss", "validation")):
            axes.plot(
                [row["step"] for row in metrics], [row[key] for row in metrics], ".-", label=label
            )
        axes.set(xlabel="step", ylabel="loss per token")
        axes.legend(frameon=False)
