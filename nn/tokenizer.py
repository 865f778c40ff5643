"""A pretrained model's tokenizer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..base.errors import FileError
from ..base.extras import require
from ..dsl.ir.primitives import Array
from .pretrained import Source, file_of, optional_file, save

TOKENIZER = "tokenizer.json"
# Where transformers finds the special tokens and the chat template. We only hand these on.
_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
TOKENIZER_FILES = (*_COMPANIONS, TOKENIZER)

_CHUNK, _MARGIN = 1 << 16, 256  # characters
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")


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
        beside = [Path(path).with_name(name) for name in _COMPANIONS]
        self._companions = {file.name: file.read_bytes() for file in beside if file.is_file()}

    @classmethod
    def from_pretrained(cls, source: Source) -> Tokenizer:
        """Load the tokenizer of a folder, or of a model on the Hugging Face hub."""
        path = file_of(source, TOKENIZER)
        for name in _COMPANIONS:
            optional_file(source, name)  # the hub puts it beside the other
        return cls(path)

    def save_pretrained(self, folder: Source) -> None:
        """Write `tokenizer.json` into a folder, with the settings and chat template that it came with."""
        own = {TOKENIZER: self._tokenizer.to_str().encode()}
        save(folder, self._companions | own, outdated=_COMPANIONS)

    @property
    def opening(self) -> list[int]:
        """The special tokens, such as Llama's `<s>`, that the model expects before any text."""
        encoded = self._tokenizer.encode("a")
        return list(encoded.ids[: (*encoded.special_tokens_mask, 0).index(0)])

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
