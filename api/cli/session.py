"""Sets up a run of `eingrad train`, new or resumed, and sees it through."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import Progress

from ..base.errors import ArgumentError, FileError, NotFiniteError
from ..nn import Module, Stopped, Tokenizer, add_lora
from ..nn.distributed import World
from ..nn.language_model import LanguageModel
from ..nn.text import Alphabet, Corpus, python_reference, read_text
from ..nn.training import Trainer
from ..runtime.registry import as_device
from ..schedules import records
from ..tools import tuning
from ..tracing.random import manual_seed
from ..tracing.running.nan import detect_nan
from . import models, runs
from .display import console, progress_bars
from .reporting import Reporter
from .runs import Run
from .sample import LENGTH, Sampling, print_sample

_REFERENCE = "Python's language reference"


def _digest(corpus: Corpus) -> str:
    digest = hashlib.sha256(corpus.training.data)
    digest.update(corpus.validation.data)
    return digest.hexdigest()


def _text_of(run: Run) -> tuple[str, str]:
    """Read the run's text, and say what to call it."""
    if run.text is None:
        return python_reference(), _REFERENCE
    return read_text(Path(run.text), run.encoding), Path(run.text).name


def _readings(run: Run) -> Iterator[tuple[str, str]]:
    """Yield each way in which the run may have read its text, with what to call it.

    Earlier releases read all text that was not UTF-8 in one of the last two ways.
    """
    refusal = None
    try:
        yield _text_of(run)
    except FileError as error:
        refusal = error
    if run.text and not run.encoding:
        for encoding, errors in (("windows-1252", "strict"), ("utf-8", "replace")):
            with suppress(FileError):
                path = Path(run.text)
                text = read_text(path, encoding, errors)
                yield text, f"{path.name}, read as {encoding} as before"
    if refusal:
        raise refusal


def _corpus_of(run: Run, folder: Path) -> tuple[Corpus, str]:
    """Rebuild the corpus that the run was trained on, and say what to call it."""
    vocabulary = run.vocabulary(folder)
    for text, name in _readings(run):
        if run.pretrained or Alphabet.of(text) == vocabulary:
            corpus = Corpus(text, run.architecture.context, name, vocabulary)
            if _digest(corpus) == run.text_digest:
                return corpus, name
    name = Path(run.text).name if run.text else _REFERENCE
    raise FileError(f"{name} is not the text that {folder} was trained on")


def _to_fine_tune(run: Run, source: str, dropout: float | None) -> Module:
    """Load the model, and note in the run what it takes to build it again."""
    model = models.load_pretrained(source, is_frozen=bool(run.lora), dropout=dropout).train()
    if run.architecture.context > model.context:
        raise ArgumentError(
            f"{source} sees at most {model.context} tokens; pass --context {model.context} or less"
        )
    run.pretrained, run.generation = model.to_config(), model.generation_config
    return add_lora(model, run.lora) if run.lora else model


@dataclass
class Session:
    """A run with its model and text in memory. `name` is what messages call the text."""

    run: Run
    trainer: Trainer
    corpus: Corpus
    name: str

    @classmethod
    def begin(cls, run: Run, source: str | None, asked: Mapping[str, Any]) -> Session:
        """Start a run, from the pretrained `source` if any. `asked` has the architecture flags given."""
        world = World(run.device)
        as_device(world.device)
        (text, name), context = _text_of(run), run.architecture.context
        vocabulary = Tokenizer.from_pretrained(source) if source else Alphabet.of(text)
        corpus = Corpus(text, context, name, vocabulary)
        del text
        manual_seed(run.recipe.seed)
        model: Module
        if isinstance(vocabulary, Alphabet):
            run.alphabet = vocabulary.characters
            run.architecture = replace(run.architecture, vocab=vocabulary.size)
            model = models.build_model(run.architecture, run.model, asked)
        else:
            model = _to_fine_tune(run, str(source), asked.get("dropout"))
        run.text, run.text_digest = run.text and str(Path(run.text).resolve()), _digest(corpus)
        return cls(run, Trainer(model.to(device=world.device), run.recipe, world), corpus, name)

    @classmethod
    def resume(cls, run: Run, folder: Path, model_spec: str | None) -> Session:
        world, (corpus, name) = World(run.device), _corpus_of(run, folder)
        trainer = Trainer(run.empty_model(model_spec).to(device=world.device), run.recipe, world)
        trainer.load(folder / runs.CHECKPOINT)
        return cls(run, trainer, corpus, name)

    def train(
        self, folder: Path | None, stamp: object, tune_seconds: float, finds_nan: bool
    ) -> int:
        """Train, and return the exit status. `stamp` is the folder's, from before it was read."""
        run, model, is_first = self.run, self.trainer.model, self.trainer.world.is_first
        size = sum(parameter.numel() for parameter in model.parameters())
        trained = sum(parameter.numel() for parameter in self.trainer.optimizer.params)
        share = f"{size:,}" if trained == size else f"{trained:,} of {size:,}"
        self._say(
            f"Training {share} parameters on {self.name} ({len(self.corpus.training):,} tokens)"
        )
        self._settle_kernels(tune_seconds)
        with records.pinned(run.tuning), progress_bars(quiet=not is_first) as progress:
            start = time.perf_counter()
            # The step's own code, and not a `Program`, which would be planned a second time.
            traced, _ = self.trainer.update.program.specialize(tuple(self._own_batch()), {})
            kernels = traced.runner.executable.compiled.binaries
            progress.console.print(
                f"Compiled {len(kernels)} kernels in {time.perf_counter() - start:.1f} s"
            )
            stem = Path(run.text or "python").stem
            folder = (folder or runs.new_folder(stem)) if is_first else None
            with self._writing_to(folder, stamp) if folder else nullcontext():
                stopped_by = self._run_steps(folder, progress, finds_nan)
        if stopped_by:
            step = self.trainer.progress.step
            self._say(f"Saved step {step}. To go on: eingrad train --resume {folder}")
            return 128 + stopped_by
        if is_first:
            self._say(f"Saved to {folder}. A sample:\n")
            vocabulary, context = self.corpus.vocabulary, run.architecture.context
            print_sample(model, vocabulary, context, "", Sampling(LENGTH, seed=run.recipe.seed))
        return 0

    def _own_batch(self) -> list[Any]:
        """Give this process's part of the next batch, as an example to compile or tune with."""
        return list(map(self.trainer.world.part_of, self.trainer.batch(self.corpus)))

    def _say(self, message: object) -> None:
        console(quiet=not self.trainer.world.is_first).print(
            message, soft_wrap=isinstance(message, str)
        )

    def _settle_kernels(self, tune_seconds: float) -> None:
        """A new run takes the tuning records of the moment, and keeps them for good."""
        run, trainer = self.run, self.trainer
        world, step = trainer.world, trainer.progress.step
        if tune_seconds and world.is_first:
            self._say(tuning.tune(trainer.update.program, *self._own_batch(), seconds=tune_seconds))
        world.total(0)  # the others wait for what that found
        machine = as_device(world.device).machine
        hardware = f"{machine}, {world.size} process{'es' * (world.size > 1)}"
        if not run.hardware:
            run.hardware = hardware
            run.tuning = [record.line() for record in records.winning_records(machine)]
        elif run.hardware == hardware:
            self._say(f"Going on from step {step}")
        else:
            self._say(
                f"Going on from step {step}; it ran on {run.hardware}, so rounding will differ"
            )

    @contextmanager
    def _writing_to(self, folder: Path, stamp: object) -> Iterator[None]:
        with runs.claimed(folder, stamp):
            if isinstance(self.corpus.vocabulary, Tokenizer):
                self.corpus.vocabulary.save_pretrained(folder)
            yield
            runs.plot_losses(folder, self.trainer.progress.metrics)
            if self.run.pretrained and isinstance(self.trainer.model, LanguageModel):
                self.trainer.model.save_pretrained(folder)

    def _run_steps(self, folder: Path | None, progress: Progress, finds_nan: bool) -> int:
        """Train, and return the number of the signal that cut the run short, or else 0."""
        recipe = self.run.recipe
        reporter = Reporter(self.run, self.trainer, self.corpus, folder, progress)
        try:
            with detect_nan() if finds_nan else nullcontext():
                self.trainer.run(
                    partial(self.corpus.training_batch, recipe.batch, recipe.seed),
                    recipe.steps,
                    every=self.run.eval_every,
                    validate=reporter.validate,
                    checkpoint=reporter.save,
                    on_step=reporter.on_step,
                )
        except Stopped as stop:
            return stop.signal if stop.step < recipe.steps else 0
        except NotFiniteError as error:
            if finds_nan:
                raise
            advice = "try a lower --lr, or find the cause with --detect-nan"
            raise NotFiniteError(f"{error.message}; {advice}", error.origin) from error
        return 0
