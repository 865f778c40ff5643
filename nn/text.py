"""Text as training data for a language model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from bs4.dammit import UnicodeDammit

from ..dsl.errors import ArgumentError, FileError
from ..dsl.primitives import Array
from ..dsl.resources import require_memory

IGNORED = -100  # the target that cross_entropy skips
_TRAINING_SHARE = 0.9
_CHUNK = 1 << 20


def read_text(path: Path) -> str:
    """A file's text, from UTF-8, UTF-16 with a BOM, or Windows-1252, with "\\n" for every line end."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    text = (
        content and UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    )
    del content
    if not text:
        raise FileError(f"{path} is empty")
    if "\0" in text:
        raise FileError(f"{path} is not text: it holds NUL bytes; save it as UTF-8")
    text = text.replace("\r\n", "\n")  # in two statements, so that only two copies ever exist
    return text.replace("\r", "\n")


def python_reference() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


class Vocabulary(Protocol):
    def encode(self, text: str) -> Array: ...

    def stream(self, tokens: Iterable[int]) -> Iterator[str]: ...

    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class Alphabet:
    """A token is a character's position in `characters`, which are sorted."""

    characters: str

    @classmethod
    def of(cls, text: str) -> Alphabet:
        return cls("".join(sorted(set(text))))

    @property
    def size(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> Array:
        if unknown := set(text).difference(self.characters):
            listed = ", ".join(map(repr, sorted(unknown)[:5]))
            raise ArgumentError(
                f"the model has never seen {listed}; use only characters of its training text"
            )
        codes = _code_points(self.characters)
        tokens = np.empty(len(text), np.min_scalar_type(len(codes) - 1))
        for start in range(0, len(text), _CHUNK):
            tokens[start : start + _CHUNK] = np.searchsorted(
                codes, _code_points(text[start : start + _CHUNK])
            )
        return tokens

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return (self.characters[token] for token in tokens)


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Corpus:
    """The first 90% of a text to train on, and the rest to validate on."""

    def __init__(
        self, text: str, context: int, name: str = "the text", vocabulary: Vocabulary | None = None
    ) -> None:
        """By default, a token is one of the text's characters."""
        self.vocabulary = vocabulary or Alphabet.of(text)
        tokens = self.vocabulary.encode(text)
        cut = int(len(tokens) * _TRAINING_SHARE)
        if min(cut, len(tokens) - cut) <= context:
            raise FileError(
                f"{name} is too short: it has {len(tokens):,} tokens, and a context of {context} "
                f"needs at least {10 * (context + 1):,}"
            )
        self.context = context
        self.training, self.validation = np.split(tokens, [cut])

    def training_batch(self, size: int, seed: int, step: int) -> tuple[Array, Array]:
        """Tokens and their successors. They depend on nothing but the arguments."""
        require_memory(4 * 8 * size * self.context, f"a batch of {size:,}")
        starts = np.random.default_rng([seed, step]).integers(
            len(self.training) - self.context, size=size
        )
        windows = self.training[starts[:, None] + np.arange(self.context + 1)]
        return windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)

    def validation_batches(
        self, size: int, most: int | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Batches that predict every token once; or at most `most` of them, evenly spread."""
        last = len(self.validation) - 1
        starts = np.arange(0, last, self.context)
        starts = starts[:: -(-len(starts) // (most * size)) if most else 1]
        starts = np.pad(starts, (0, -len(starts) % size), constant_values=last)
        for group in starts.reshape(-1, size, 1):
            positions = group + np.arange(self.context)
            tokens, targets = (
                self.validation[np.minimum(positions + k, last)].astype(np.int64) for k in (0, 1)
            )
            yield tokens, np.where(positions < last, targets, IGNORED)
