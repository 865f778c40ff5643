"""`eingrad sample`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..dsl.errors import ArgumentError, FileError
from ..nn import Module
from ..nn.checkpoint import load_checkpoint, read_extra
from ..nn.generation import generate
from ..nn.text import Alphabet
from .models import Architecture, Device, ModelSpec, Seed, build_model
from .runs import CHECKPOINT

LENGTH, TEMPERATURE = 400, 0.8


def print_sample(
    model: Module,
    alphabet: Alphabet,
    context: int,
    prompt: str,
    length: int,
    temperature: float,
    seed: int,
) -> None:
    start = prompt or ("\n" if "\n" in alphabet.characters else alphabet.characters[0])
    tokens = generate(
        model.eval(), alphabet.encode(start).tolist(), length, context, temperature, seed
    )
    print(prompt, end="")
    for token in tokens:
        character = alphabet.decode([token])
        # A control character in the training text must not reach the terminal as a command.
        is_control = character < " " or "\x7f" <= character <= "\x9f"
        print(
            repr(character)[1:-1] if is_control and character not in "\n\t" else character,
            end="",
            flush=True,
        )
    print()


def sample(
    run: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder that `eingrad train` wrote.")
    ],
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    length: Annotated[int, typer.Option(min=0, help="Characters to generate.")] = LENGTH,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 always takes the likeliest character.")
    ] = TEMPERATURE,
    seed: Seed = 0,
    model_spec: ModelSpec = None,
    device: Device = "cpu",
) -> None:
    """Generate text from a trained model."""
    path = run / CHECKPOINT if run.is_dir() else run
    described = read_extra(path)
    try:
        architecture, alphabet = (
            Architecture(**described["architecture"]),
            Alphabet(described["alphabet"]),
        )
    except (KeyError, TypeError) as error:
        raise FileError(f"{path} was not written by eingrad train") from error
    if described["model"] and not model_spec:
        # Opening a checkpoint never runs code that it names.
        raise ArgumentError(
            f"this run trained your own model; name it again with --model {described['model']!r}"
        )
    alphabet.encode(prompt)
    model = build_model(architecture, model_spec).to(device=device)
    load_checkpoint(path, model)
    print_sample(model, alphabet, architecture.context, prompt, length, temperature, seed)
