"""`eingrad sample`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated

import typer

from ..base.errors import ArgumentError
from ..nn import GPT, Module, Tokenizer, pretrained
from ..nn.checkpoint import load_checkpoint
from ..nn.generation import generate
from ..nn.text import Alphabet, Vocabulary
from .models import Device, ModelSpec, Seed, Source
from .runs import CHECKPOINT, Run

LENGTH, TEMPERATURE = 400, 0.8
# A control character in the training text must not reach the terminal as a command.
_ESCAPES = {
    code: repr(chr(code))[1:-1]
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\n\t"
}


def print_sample(
    model: Module,
    vocabulary: Vocabulary,
    context: int,
    prompt: str,
    length: int,
    temperature: float,
    seed: int,
) -> None:
    lacks_newline = isinstance(vocabulary, Alphabet) and "\n" not in vocabulary.characters
    start = vocabulary.encode(prompt).tolist() or (
        [0] if lacks_newline else vocabulary.encode("\n").tolist()
    )
    context = model.context if isinstance(model, GPT) else context
    tokens = generate(model.eval(), start, length, context, temperature, seed)
    for piece in itertools.chain([prompt], vocabulary.stream(tokens), "\n"):
        print(piece.translate(_ESCAPES), end="", flush=True)


def sample(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A folder that `eingrad train` wrote.")
    ] = None,
    source: Source = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    length: Annotated[int, typer.Option(min=0, help="Tokens to generate.")] = LENGTH,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 always takes the likeliest token.")
    ] = TEMPERATURE,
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
        vocabulary, model = Tokenizer.from_pretrained(str(source)), GPT.from_pretrained(str(source))
        context = model.context
    print_sample(model.to(device=device), vocabulary, context, prompt, length, temperature, seed)
