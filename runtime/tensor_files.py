"""The form of checkpoints and saved programs: safetensors, with a JSON header and checksums."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..base.errors import Error, FileError
from ..base.files import Chunk, write_atomically
from ..dsl.ir.primitives import Array

PathLike = str | os.PathLike[str]
_CHECKSUMS, _OF_HEADER = "crc32", ""


def type_code(dtype: np.dtype[Any]) -> str:
    """Name a type as safetensors does."""
    named = {"bool": "BOOL", "bfloat16": "BF16"}
    return named.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")


def as_safetensors(
    layout: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]],
    array_of: Callable[[str], Array],
    metadata: Mapping[str, str],
) -> Iterator[Chunk]:
    """Yield a file of arrays of these types and shapes, each of which is asked for only in its turn.

    The library's own writer needs all of them at once, and then as much again for the file.
    """
    names = sorted(layout, key=lambda name: (-layout[name][0].itemsize, name))  # for alignment
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        dtype, shape = layout[name]
        start, end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": type_code(dtype), "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        yield np.ascontiguousarray(array_of(name), layout[name][0]).reshape(-1).view(np.uint8).data


def _checksum(array: Array) -> int:
    return zlib.crc32(
        array.reshape(-1).view(np.uint8).data, zlib.crc32(f"{array.dtype}{array.shape}".encode())
    )


class Contents:
    """An open file: its header, and its arrays, each of which is checked as it is read."""

    def __init__(self, file: Any, header: dict[str, Any], checksums: dict[str, int]) -> None:
        self._file, self.header, self._checksums = file, header, checksums
        self.names = [name for name in checksums if name != _OF_HEADER]

    def array(self, name: str) -> Array:
        array: Array = self._file.get_tensor(name)
        if _checksum(array) != self._checksums[name]:
            raise ValueError(f"{name} has changed")
        return array


@dataclass(frozen=True)
class Format:
    """One kind of file, such as a checkpoint, which it writes and opens."""

    noun: str  # for messages
    key: str  # of the metadata entry that holds the header
    version: int

    def write(self, path: PathLike, header: Mapping[str, Any], arrays: dict[str, Array]) -> None:
        """Write the file whole, or not at all."""
        text = json.dumps({**header, "format": self.version}, default=float)
        checksums = {_OF_HEADER: zlib.crc32(text.encode())} | {
            name: _checksum(x) for name, x in arrays.items()
        }
        layout = {name: (x.dtype, x.shape) for name, x in arrays.items()}
        metadata = {self.key: text, _CHECKSUMS: json.dumps(checksums)}
        try:
            write_atomically(Path(path), as_safetensors(layout, arrays.__getitem__, metadata))
        except OSError as error:
            raise FileError(f"cannot write the {self.noun} {path}: {error.strerror}") from error

    @contextmanager
    def opened(self, path: PathLike) -> Iterator[Contents]:
        """Open the file for a block, and report whatever goes wrong there with the file's name."""
        try:
            with safetensors.safe_open(os.fspath(path), "numpy") as file:
                metadata = file.metadata() or {}
                header = json.loads(metadata[self.key])
                if header["format"] > self.version:
                    raise FileError(
                        f"it has format {header['format']}, from a newer eingrad; upgrade to open it"
                    )
                checksums = json.loads(metadata[_CHECKSUMS])
                if checksums[_OF_HEADER] != zlib.crc32(metadata[self.key].encode()):
                    raise ValueError("the header has changed")
                yield Contents(file, header, checksums)
        except Error as error:
            raise FileError(f"cannot load the {self.noun} {path}: {error.message}") from error
        except FileNotFoundError as error:
            raise FileError(f"there is no {self.noun} at {path}") from error
        except (OSError, KeyError, ValueError, TypeError, safetensors.SafetensorError) as error:
            raise FileError(f"{path} is damaged, or is not an eingrad {self.noun}") from error
