"""The model that a command works on: a GPT, a pretrained one, or whatever a user's `file.py:name` builds."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..base.errors import ArgumentError, FileError
from ..nn import GPT, Module, pretrained
from ..nn.architectures import class_for
from ..nn.language_model import LanguageModel

loaded_files: set[str] = set()


@dataclass(frozen=True)
class Architecture:
    vocab: int = 65
    context: int = 64
    width: int = 128
    heads: int = 4
    layers: int = 4
    bias: bool = False
    dropout: float = 0.0
    tie: bool = True
    init_std: float = 0.02


Context = Annotated[int, typer.Option(min=1, help="Tokens that the model sees at once.")]
Width = Annotated[int, typer.Option(min=1, help="Features per position.")]
Heads = Annotated[int, typer.Option(min=1, help="Attention heads.")]
Layers = Annotated[int, typer.Option(min=1, help="Transformer blocks.")]
Bias = Annotated[bool, typer.Option(help="Give linear layers and norms a bias.")]
Dropout = Annotated[float, typer.Option(min=0, max=1, help="Dropout probability.")]
Tie = Annotated[bool, typer.Option(help="Share the embedding with the output layer.")]
InitStd = Annotated[float, typer.Option(min=0, help="Standard deviation of the initial weights.")]
Batch = Annotated[int, typer.Option(min=1, help="Sequences per step.")]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed for all that is random.")]
Source = Annotated[
    str | None,
    typer.Option(
        "--from",
        metavar="NAME",
        help="A pretrained GPT-2, Llama, Mistral or Qwen: a folder, or a name on the Hugging Face hub.",
    ),
]
Device = Annotated[str, typer.Option(help="cpu, cuda, or cuda:N.")]


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


DType = Annotated[Precision, typer.Option(help="Of the matrix products. Weights stay in float32.")]
ModelSpec = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="FILE.py:NAME",
        help="A function or class that builds the model. It is given those of vocab, context, width, "
        "heads, layers, bias, dropout, tie and init_std that it names.",
    ),
]


def load_pretrained(source: str, is_frozen: bool, dropout: float | None = None) -> LanguageModel:
    """Weights that will not change stay as narrow as they are stored, where the results are the same."""
    kind = class_for(pretrained.read_config(source))
    dtype = "auto" if is_frozen and kind.widens_weights else None
    return kind.from_pretrained(source, dropout, dtype=dtype)


def load_object(spec: str) -> Any:
    """Run the file of `file.py:name`, and return its object of that name."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise ArgumentError(f"expected FILE.py:NAME, not {spec!r}")
    path = Path(file).resolve()
    if not path.is_file():
        raise FileError(f"there is no file {file}")
    module_spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    assert module_spec and module_spec.loader
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    loaded_files.add(str(path))
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    module_spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise ArgumentError(f"{file} defines no {name}")
    return getattr(module, name)


def build(architecture: Architecture, spec: str | None, asked: Iterable[str] = ()) -> Any:
    """Give what the spec names; or, if that is a function or a class, what it returns.

    It must take the settings that the user `asked` for.
    """
    builder = GPT if spec is None else load_object(spec)
    if isinstance(builder, Module) or not callable(builder):
        _require_taken(spec, asked, {})
        return builder
    settings, signature = asdict(architecture), inspect.signature(builder)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        settings = {name: value for name, value in settings.items() if name in signature.parameters}
    _require_taken(spec, asked, settings)
    try:
        signature.bind(**settings)
    except TypeError as error:
        offered = ", ".join(asdict(architecture))
        raise ArgumentError(f"{spec} takes {signature}, but can only be given {offered}") from error
    return builder(**settings)


def _require_taken(spec: str | None, asked: Iterable[str], settings: dict[str, Any]) -> None:
    # The context also sets the length of the text that the model is given.
    if unused := sorted(set(asked) - {"context", *settings}):
        flag = "--" + unused[0].replace("_", "-")
        raise ArgumentError(
            f"{spec} has no parameter called {unused[0]}, so {flag} would do nothing"
        )


def build_model(architecture: Architecture, spec: str | None, asked: Iterable[str] = ()) -> Module:
    model = build(architecture, spec, asked)
    if not isinstance(model, Module):
        raise ArgumentError(f"{spec} must give an nn.Module, not a {type(model).__name__}")
    return model
