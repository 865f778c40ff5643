"""The form of checkpoints and saved programs: safetensors, with a JSON header and checksums."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..base.errors import Error, FileError
from ..base.files import write_atomically
from ..dsl.ir.primitives import Array

PathLike = str | os.PathLike[str]
_CHECKSUMS, _OF_HEADER = "crc32", ""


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
        try:
            write_atomically(
                Path(path),
                safetensors.numpy.save(arrays, {self.key: text, _CHECKSUMS: json.dumps(checksums)}),
            )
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
