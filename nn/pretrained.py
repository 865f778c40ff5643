"""Hugging Face's model folders, read and written with no PyTorch.

Nothing here knows an architecture. A model's `from_pretrained` and `save_pretrained` turn these
configs and arrays into its own, as `GPT`'s do.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..base.errors import FileError, first_line
from ..base.extras import require
from ..base.files import write_atomically
from ..dsl.ir.primitives import Array

Source = str | os.PathLike[str]
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"

_CHUNK, _MARGIN = 1 << 16, 256  # characters
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")


def file_of(source: Source, name: str) -> Path:
    """Find a file in a folder, or download it from the hub's model of that name."""
    if Path(source).is_dir():
        if not Path(source, name).is_file():
            raise FileError(f"{source} has no {name}")
        return Path(source, name)
    hub = require("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(str(source), name))
    except Exception as error:  # of the hub, or of its HTTP library
        reason = first_line(error)
        raise FileError(
            f"{source} is not a folder, and the hub did not give its {name}: {reason}"
        ) from error


def read_config(source: Source) -> dict[str, Any]:
    path = file_of(source, CONFIG)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise FileError(f"{path} is damaged") from error


@contextmanager
def opened_weights(source: Source) -> Iterator[Any]:
    """Open a model's safetensors file. A `FileError` inside is reported with the file's name."""
    path = file_of(source, WEIGHTS)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (FileError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot load {path}: {getattr(error, 'message', error)}") from error


def save(folder: Source, config: Mapping[str, Any], arrays: dict[str, Array]) -> None:
    _write(folder, WEIGHTS, safetensors.numpy.save(arrays, {"format": "pt"}))
    _write(folder, CONFIG, json.dumps(config, indent=2, default=float).encode())


def _write(folder: Source, name: str, content: bytes) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, name), content)
    except OSError as error:
        raise FileError(f"cannot write {Path(folder, name)}: {error.strerror}") from error


class Tokenizer:
    """Turns text into a pretrained model's tokens and back, as its `tokenizer.json` says.

    >>> import tokenizers
    >>> learned = tokenizers.ByteLevelBPETokenizer()
    >>> learned.train_from_iterator(["to be or not to be"], show_progress=False)
    >>> learned.save("tokenizer.json")
    >>> tokenizer = nn.Tokenizer.from_pretrained(".")  # or a name on the Hugging Face hub
    >>> tokenizer.decode(tokenizer.encode("not to be"))
    'not to be'
    """

    def __init__(self, path: Source) -> None:
        self._library = require("tokenizers", "pretrained")
        try:
            self._tokenizer = self._library.Tokenizer.from_file(os.fspath(path))
        except Exception as error:  # it raises nothing more specific
            raise FileError(f"{path} is missing, damaged, or not a tokenizer") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @classmethod
    def from_pretrained(cls, source: Source) -> Tokenizer:
        """Load the tokenizer of a folder, or of a model on the Hugging Face hub."""
        return cls(file_of(source, TOKENIZER))

    def save_pretrained(self, folder: Source) -> None:
        """Write `tokenizer.json` into a folder."""
        _write(folder, TOKENIZER, self._tokenizer.to_str().encode())

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode(self, text: str) -> Array:
        """Turn a text of any length into an array of tokens, with no special ones added."""
        # In pieces, as the library takes a hundred times a text's size.
        dtype, pieces, start = np.min_scalar_type(self.size), [], 0
        while start < len(text):
            cuts = (match.start() for match in _WORD_END.finditer(text, start + _CHUNK))
            end = next((cut for cut in cuts if self._splits_at(text, cut)), len(text))
            pieces.append(np.array(self._ids(text[start:end]), dtype))
            start = end
        return np.concatenate([np.empty(0, dtype), *pieces])

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _splits_at(self, text: str, cut: int) -> bool:
        """Some tokenizers put a space before each text, or have tokens that span words."""
        before, after = text[cut - _MARGIN : cut], text[cut : cut + _MARGIN]
        return self._ids(before + after) == self._ids(before) + self._ids(after)

    def decode(self, tokens: Iterable[int]) -> str:
        """Turn tokens back into text."""
        return str(self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text as its tokens come. One character can take several tokens."""
        decoder = self._library.decoders.DecodeStream(skip_special_tokens=False)
        return (decoder.step(self._tokenizer, token) or "" for token in tokens)
