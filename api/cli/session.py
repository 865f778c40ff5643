"""Sets up a run of `eingrad train`, new or resumed, and sees it through."""

from __future__ import annotations

import hashlib
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ..dsl.errors import ArgumentError, FileError, NotFiniteError
from ..nn import GPT, Module, Tokenizer, pretrained
from ..nn.checkpoint import load_checkpoint
from ..nn.distributed import World
from ..nn.text import Alphabet, Corpus, python_reference, read_text
from ..nn.training import Trainer
from ..runtime import tuning
from ..runtime.devices import as_device
from ..runtime.nan import detect_nan
from ..runtime.random import manual_seed
from ..schedules import records
from . import models, runs
from .display import console, progress_bars
from .loop import Loop
from .runs import Run
from .sample import LENGTH, TEMPERATURE, print_sample


def _digest(corpus: Corpus) -> str:
    digest = hashlib.sha256(corpus.training.data)
    digest.update(corpus.validation.data)
    return digest.hexdigest()


def _text_of(run: Run) -> tuple[str, str]:
    """And what to call it."""
    if run.text is None:
        return python_reference(), "Python's language reference"
    return read_text(Path(run.text)), Path(run.text).name


@dataclass
class Session:
    run: Run
    trainer: Trainer
    corpus: Corpus
    name: str

    @classmethod
    def begin(cls, run: Run, source: str | None, dropout: float | None) -> Session:
        """With a source, from that pretrained model. It keeps its own dropout, unless one is given."""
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
            model = models.build_model(run.architecture, run.model)
        else:
            model = gpt = GPT.from_pretrained(str(source), dropout).train()
            if context > gpt.context:
                raise ArgumentError(
                    f"{source} sees at most {gpt.context} tokens; pass --context {gpt.context} or less"
                )
            run.pretrained = pretrained.config_of(gpt)
        run.text, run.text_digest = run.text and str(Path(run.text).resolve()), _digest(corpus)
        world.share(model.to(device=world.device))
        return cls(run, Trainer(model, run.recipe, world), corpus, name)

    @classmethod
    def resume(cls, run: Run, folder: Path, model_spec: str | None) -> Session:
        world, vocabulary = World(run.device), run.vocabulary(folder)
        text, name = _text_of(run)
        is_same = bool(run.pretrained) or Alphabet.of(text) == vocabulary
        corpus = Corpus(text, run.architecture.context, name, vocabulary) if is_same else None
        if corpus is None or _digest(corpus) != run.text_digest:
            raise FileError(f"{name} is not the text that {folder} was trained on")
        del text
        trainer = Trainer(run.empty_model(model_spec).to(device=world.device), run.recipe, world)
        load_checkpoint(folder / runs.CHECKPOINT, trainer.model, trainer.optimizer)
        world.share(trainer.model)
        trainer.steps_done = run.step
        if trainer.scaler:
            trainer.scaler.load_state_dict(run.scaler)
        return cls(run, trainer, corpus, name)

    def train(
        self, folder: Path | None, stamp: object, tune_seconds: float, finds_nan: bool
    ) -> int:
        """Returns the exit status."""
        run, trainer, is_first = self.run, self.trainer, self.trainer.world.is_first
        machine, say = as_device(trainer.world.device).machine, console(quiet=not is_first).print
        size = sum(parameter.numel() for parameter in trainer.model.parameters())
        say(f"Training {size:,} parameters on {self.name} ({len(self.corpus.training):,} tokens)")
        if tune_seconds and is_first:
            say(
                tuning.tune(
                    trainer.compiled_part, *trainer.batch(self.corpus), seconds=tune_seconds
                ),
                soft_wrap=False,
            )
        trainer.world.total(0)  # the others wait for what that found
        hardware = f"{machine}, {trainer.world.size} process{'es' * (trainer.world.size > 1)}"
        if not run.hardware:
            run.hardware, run.tuning = (
                hardware,
                [record.line() for record in records.winning_records(machine)],
            )
        else:
            differs = f"; it ran on {run.hardware}, so rounding will differ" * (
                run.hardware != hardware
            )
            say(f"Going on from step {run.step}{differs}")

        with ExitStack() as stack:
            stack.enter_context(records.pinned(run.tuning))
            progress = stack.enter_context(progress_bars(quiet=not is_first))
            start = time.perf_counter()
            program = trainer.compiled_part.compile(*trainer.batch(self.corpus))
            progress.console.print(
                f"Compiled {len(program.kernels)} kernels in {time.perf_counter() - start:.1f} s"
            )
            if is_first:
                folder = folder or runs.new_folder(Path(run.text or "python").stem)
                stack.enter_context(runs.claimed(folder, stamp))
                if isinstance(self.corpus.vocabulary, Tokenizer):
                    self.corpus.vocabulary.save_pretrained(folder)
            try:
                with detect_nan() if finds_nan else nullcontext():
                    stopped_by = Loop(
                        run, trainer, self.corpus, folder if is_first else None, progress
                    ).until_stopped()
            except NotFiniteError as error:
                advice = (
                    "" if finds_nan else "; try a lower --lr, or find the cause with --detect-nan"
                )
                raise NotFiniteError(error.message + advice, error.origin) from error
            if folder and is_first:
                runs.plot_losses(folder, run.metrics)
                if run.pretrained and isinstance(trainer.model, GPT):
                    trainer.model.save_pretrained(folder)
        if stopped_by:
            say(f"Saved step {run.step}. To go on: eingrad train --resume {folder}")
            return 128 + stopped_by
        if is_first:
            say(f"Saved to {folder}. A sample:\n")
            print_sample(
                trainer.model,
                self.corpus.vocabulary,
                run.architecture.context,
                "",
                LENGTH,
                TEMPERATURE,
                run.recipe.seed,
            )
        return 0
