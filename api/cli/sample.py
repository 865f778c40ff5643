"""`eingrad sample`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ..base.errors import ArgumentError
from ..nn import Module, Tokenizer, pretrained
from ..nn.checkpoint import load_checkpoint
from ..nn.generation import generate
from ..nn.language_model import LanguageModel
from ..nn.text import Alphabet, Vocabulary
from .models import Device, ModelSpec, Seed, Source, load_pretrained
from .runs import CHECKPOINT, Run

LENGTH = 400
# A control character in the training text must not reach the terminal as a command.
_ESCAPES = {
    code: repr(chr(code))[1:-1]
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\n\t"
}


@dataclass(frozen=True)
class Sampling:
    """The flags that say how tokens are drawn, and when to stop."""

    length: int = LENGTH
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    stops: Sequence[int] = ()
    ignore_eos: bool = False


def print_sample(
    model: Module, vocabulary: Vocabulary, context: int, prompt: str, how: Sampling
) -> None:
    lacks_newline = isinstance(vocabulary, Alphabet) and "\n" not in vocabulary.characters
    opening = vocabulary.opening if isinstance(vocabulary, Tokenizer) else []
    start = opening + vocabulary.encode(prompt).tolist() or (
        [0] if lacks_newline else vocabulary.encode("\n").tolist()
    )
    stops = list(how.stops)
    if isinstance(model, LanguageModel):
        context = model.context
        stops += [] if how.ignore_eos else model.eos_token_ids
    tokens = generate(
        model.eval(),
        start,
        how.length,
        context,
        how.temperature,
        how.seed,
        how.top_k,
        how.top_p,
        stops,
    )
    # The prompt is decoded too, as some tokenizers drop the space before a text's first word.
    pieces = vocabulary.stream(itertools.chain(start, (x for x in tokens if x not in stops)))
    for piece in itertools.chain([prompt], itertools.islice(pieces, len(start), None), "\n"):
        print(piece.translate(_ESCAPES), end="", flush=True)


def _stop_token(vocabulary: Vocabulary, text: str) -> int:
    tokens = vocabulary.encode(text)
    if len(tokens) != 1:
        raise ArgumentError(f"--stop takes the text of one token, but {text!r} has {len(tokens)}")
    return int(tokens[0])


def sample(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A folder that `eingrad train` wrote.")
    ] = None,
    source: Source = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    length: Annotated[int, typer.Option(min=0, help="The most tokens to generate.")] = LENGTH,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 always takes the likeliest token.")
    ] = Sampling.temperature,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Draw only from so many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Draw only from the likeliest tokens that add up to this."),
    ] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TOKEN", help="End before this token. It can be given again."),
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past a pretrained model's end of text.")
    ] = False,
    seed: Seed = 0,
    model_spec: ModelSpec = None,
    device: Device = "cpu",
) -> None:
    """Generate text from a trained model."""
    if (folder is None) == (source is None):
        raise ArgumentError("name either a run's folder, or a pretrained model with --from")
    if folder and (folder / pretrained.CONFIG).exists() and not (folder / CHECKPOINT).exists():
        folder, source = None, str(folder)
    model: Module
    if folder:
        path = folder / CHECKPOINT if folder.is_dir() else folder
        run = Run.read(path)
        vocabulary, context = run.vocabulary(path.parent), run.architecture.context
        vocabulary.encode(prompt)
        load_checkpoint(path, model := run.empty_model(model_spec))
    elif model_spec:
        raise ArgumentError("--model cannot be combined with a pretrained model")
    else:
        vocabulary = Tokenizer.from_pretrained(str(source))
        model = load_pretrained(str(source), is_frozen=True)
        context = model.context
    stops = [_stop_token(vocabulary, text) for text in stop or ()]
    how = Sampling(length, temperature, top_k, top_p, seed, stops, ignore_eos)
    print_sample(model.to(device=device), vocabulary, context, prompt, how)
