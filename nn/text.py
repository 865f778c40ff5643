"""Text as training data for a language model."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ..base.errors import ArgumentError, FileError
from ..base.integers import ceil_div
from ..base.resources import require_memory
from ..dsl.ir.primitives import Array

IGNORED = -100  # the target that cross_entropy skips
_TRAINING_SHARE = 0.9
_CHUNK = 1 << 20
_FAVOUR: dict[str | None, float] = {"Windows-1252": 1.1}  # the commonest wins a near tie
_LEAD = 1000  # bytes
_CURE = "name its encoding with --encoding, or save it as UTF-8"


def read_text(path: Path, encoding: str | None = None, errors: str = "strict") -> str:
    """Read a text file, with "\\n" for every line end.

    With no `encoding`, a file that is not UTF-8 is read as the likeliest, which is named on stderr.

    >>> from pathlib import Path
    >>> from eingrad.nn.text import read_text
    >>> _ = Path("menu").write_bytes("café".encode("latin-1"))
    >>> read_text(Path("menu"), "latin-1")
    'café'
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    guess = None
    try:
        text = content.decode(encoding or "utf-8-sig", errors)
    except LookupError as error:
        raise ArgumentError(f"there is no encoding called {encoding!r}") from error
    except UnicodeDecodeError as error:
        if encoding:
            raise _undecodable(path, error, encoding) from error
        text, guess = _guessed(path, content, error)
    del content
    text = text.removeprefix("\ufeff")
    if not text:
        raise FileError(f"{path} is empty")
    if "\0" in text:
        raise FileError(f"{path} is not text: it holds NUL bytes; {_CURE}")
    if guess:
        print(
            f"{path} is not UTF-8, so it was read as {guess}; if that is wrong, {_CURE}",
            file=sys.stderr,
        )
    text = text.replace("\r\n", "\n")  # in two statements, so that only two copies ever exist
    return text.replace("\r", "\n")


def _guessed(path: Path, content: bytes, as_utf8: UnicodeDecodeError) -> tuple[str, str]:
    import chardet  # here, as few files need it

    # chardet reads only so much, which must be the part that is not ASCII.
    start = max(as_utf8.start - _LEAD, 0) // 4 * 4
    guesses = chardet.detect_all(
        content[start : start + _CHUNK], ignore_threshold=True, prefer_superset=True
    )
    encoding = max(guesses, key=lambda g: g["confidence"] * _FAVOUR.get(g["encoding"], 1))[
        "encoding"
    ]
    if encoding is None:
        raise FileError(f"{path} is not text, or its encoding is unknown; {_CURE}")
    # Read as anything else, all the rest of a damaged UTF-8 file would be garbled.
    if not encoding.upper().startswith(("UTF-16", "UTF-32")) and _is_mostly_utf8(content):
        raise _undecodable(path, as_utf8, "UTF-8") from as_utf8
    try:
        return content.decode(encoding), encoding
    except UnicodeDecodeError as error:
        raise _undecodable(path, error, encoding) from error


def _is_mostly_utf8(content: bytes) -> bool:
    """Say whether it has as many valid characters beyond ASCII as it has faults."""
    valid = len(content.decode("utf-8", "ignore"))
    faults = len(content.decode("utf-8", "replace")) - valid
    return valid - len(content.decode("ascii", "ignore")) >= faults


def _undecodable(path: Path, error: UnicodeDecodeError, encoding: str) -> FileError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return FileError(
        f"line {line} of {path} has the byte {error.object[error.start]:#x}, which is not valid "
        f"{encoding} there; repair that line, or name another encoding with --encoding"
    )


def python_reference() -> str:
    """Give the language reference that ships with Python, as a text to train on.

    >>> from eingrad.nn.text import python_reference
    >>> "assert" in python_reference()
    True
    """
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


class Vocabulary(Protocol):
    """Turns text into tokens, and tokens into pieces of text, as `Alphabet` and `Tokenizer` do."""

    def encode(self, text: str) -> Array: ...

    def stream(self, tokens: Iterable[int]) -> Iterator[str]: ...

    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class Alphabet:
    """Makes each character a token: its position in `characters`, which are sorted.

    >>> from eingrad.nn.text import Alphabet
    >>> Alphabet.of("banana").encode("nab").tolist()
    [2, 0, 1]
    """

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
    """Cuts a text into batches of `context` tokens: its first 90% to train on, the rest to validate on.

    `name` is what errors call the text. With no `vocabulary`, a token is one of its characters.

    >>> from eingrad.nn.text import Corpus
    >>> tokens, targets = Corpus("abc" * 50, context=4).training_batch(size=2, seed=0, step=0)
    >>> tokens.shape, np.array_equal(targets, (tokens + 1) % 3)
    ((2, 4), True)
    """

    def __init__(
        self, text: str, context: int, name: str = "the text", vocabulary: Vocabulary | None = None
    ) -> None:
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
        """Draw tokens and their successors. They depend on nothing but the arguments."""
        require_memory(4 * 8 * size * self.context, f"a batch of {size:,}")
        starts = np.random.default_rng([seed, step]).integers(
            len(self.training) - self.context, size=size
        )
        windows = self.training[starts[:, None] + np.arange(self.context + 1)]
        return windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)

    def validation_batches(
        self, size: int, most: int | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches that predict every token once; or at most `most` of them, evenly spread."""
        last = len(self.validation) - 1
        starts = np.arange(0, last, self.context)
        starts = starts[:: ceil_div(len(starts), most * size) if most else 1]
        starts = np.pad(starts, (0, -len(starts) % size), constant_values=last)
        for group in starts.reshape(-1, size, 1):
            positions = group + np.arange(self.context)
            tokens, targets = (
                self.validation[np.minimum(positions + k, last)].astype(np.int64) for k in (0, 1)
            )
            yield tokens, np.where(positions < last, targets, IGNORED)
