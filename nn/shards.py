"""A model's weights on disk: one safetensors file, or several and an index."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import safetensors

from ..base.errors import ArgumentError, FileError
from ..base.files import Chunk
from ..dsl.ir.dtypes import DType
from ..dsl.ir.primitives import Array
from ..runtime.tensor_files import as_safetensors
from .pretrained import Source, as_json, file_of, optional_file, read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_SIZE = re.compile(r"(\d+\.?\d*) *([KMGT])(I?)B")


class Stored(NamedTuple):
    """A tensor in a file. `code` is safetensors' name for its type."""

    path: Path
    key: str
    code: str
    shape: tuple[int, ...]

    def read(self) -> Array:
        # Opened anew each time, as all that has been read of an open file stays in memory.
        with _opened(self.path) as file:
            array: Array = file.get_tensor(self.key)
        return array


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise FileError(f"{path} is damaged: {error}") from error
    except OSError as error:
        raise FileError(f"cannot read {path}: {error}") from error


def _contents(path: Path) -> dict[str, Stored]:
    with _opened(path) as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {k: Stored(path, k, x.get_dtype(), tuple(x.get_shape())) for k, x in parts.items()}


def stored_tensors(source: Source) -> dict[str, Stored]:
    """List a model's tensors by key. As in transformers, a single file comes before an index."""
    single = optional_file(source, WEIGHTS)
    index = None if single else optional_file(source, INDEX)
    if index is None:
        return _contents(single or file_of(source, WEIGHTS))
    shard_of = _read_index(index)
    tensors: dict[str, Stored] = {}
    for name in sorted(set(shard_of.values())):
        own = _contents(file_of(source, name))
        if absent := [key for key in shard_of if shard_of[key] == name and key not in own]:
            raise FileError(f"{index} puts {absent[0]} in {name}, which lacks it")
        if twice := own.keys() & tensors.keys():
            raise FileError(f"{source} has {min(twice)} in two shards; {name} is one")
        tensors |= own
    return tensors


def _read_index(path: Path) -> dict[str, str]:
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(type(name) is str for name in shard_of.values()):
        raise FileError(f"{path} is damaged: it has no weight_map from keys to files")
    for name in shard_of.values():
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise FileError(f"{path} names {name}, which is outside its folder")
    return shard_of


def weight_files(folder: Source) -> list[str]:
    """Name the files of a folder in which a loader could find weights."""
    names = [path.name for path in Path(folder).glob("model*")]
    return [name for name in names if name in (WEIGHTS, INDEX) or _SHARD.fullmatch(name)]


def as_files(
    shapes: Mapping[str, tuple[int, ...]],
    dtype: DType,
    array_of: Callable[[str], Array],
    max_shard_size: int | str,
) -> dict[str, bytes | Iterable[Chunk]]:
    """Give the files that hold these tensors, by name. One that is too large is a shard by itself."""
    limit, filled, total = _in_bytes(max_shard_size), 0, 0
    shards: list[list[str]] = [[]]
    for key, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if shards[-1] and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(key)
        filled, total = filled + size, total + size

    def content(keys: list[str]) -> Iterable[Chunk]:
        layout = {key: (dtype.numpy, shapes[key]) for key in keys}
        return as_safetensors(layout, array_of, {"format": "pt"})

    if len(shards) == 1:
        return {WEIGHTS: content(shards[0])}
    named = {
        f"model-{k:05}-of-{len(shards):05}.safetensors": keys for k, keys in enumerate(shards, 1)
    }
    shard_of = {key: name for name, keys in named.items() for key in keys}
    index = as_json({"metadata": {"total_size": total}, "weight_map": shard_of})
    return {**{name: content(keys) for name, keys in named.items()}, INDEX: index}


def _in_bytes(size: int | str) -> int:
    if isinstance(size, int) and size > 0:
        return size
    if not (match := _SIZE.fullmatch(str(size).upper())):
        raise ArgumentError(f"max_shard_size is a number of bytes, or like '5GB', not {size!r}")
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** ("KMGT".index(prefix) + 1))
