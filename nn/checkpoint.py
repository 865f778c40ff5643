"""Checkpoints: one safetensors file with weights, optimizer state and random state. Nothing is pickled."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from ..dsl.errors import Error, FileError
from ..dsl.files import write_atomically
from ..runtime.random import default_generator
from ..runtime.tensor import Tensor, memory_of
from .module import Module, assign_all, require_same_keys
from .optim import Optimizer

FORMAT_VERSION = 1
_METADATA_KEY = "eingrad"


def _tensors(model: Module | None, optimizer: Optimizer | None) -> dict[str, Tensor]:
    owners = {"model": model, "optimizer": optimizer}
    named = {
        f"{prefix}.{name}": x
        for prefix, owner in owners.items()
        if owner is not None
        for name, x in owner.state_dict().items()
    }
    return named | {"random.state": default_generator.state}


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Module | None = None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Write the file whole or not at all. `extra` is anything that JSON can hold."""
    groups = optimizer.param_groups if optimizer else ()
    settings = [
        {name: value for name, value in group.items() if name != "params"} for group in groups
    ]
    header = json.dumps(
        {"format": FORMAT_VERSION, "param_groups": settings, "extra": extra}, default=float
    )
    arrays = {
        name: memory_of(x) if x.is_contiguous() else x.numpy()
        for name, x in _tensors(model, optimizer).items()
    }
    try:
        write_atomically(Path(path), safetensors.numpy.save(arrays, {_METADATA_KEY: header}))
    except OSError as error:
        raise FileError(f"cannot write the checkpoint {path}: {error.strerror}") from error


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if header["format"] > FORMAT_VERSION:
                raise FileError(
                    f"it has format {header['format']}, from a newer eingrad; upgrade to open it"
                )
            yield file, header
    except Error as error:
        raise FileError(f"cannot load the checkpoint {path}: {error.message}") from error
    except FileNotFoundError as error:
        raise FileError(f"there is no checkpoint at {path}") from error
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise FileError(f"{path} is damaged, or is not an eingrad checkpoint") from error


def read_extra(path: str | os.PathLike[str]) -> Any:
    with _opened(path) as (_, header):
        return header["extra"]


def load_checkpoint(
    path: str | os.PathLike[str], model: Module | None = None, optimizer: Optimizer | None = None
) -> Any:
    """Restore what is given, and the random state, and return `extra`.

    If anything is amiss, nothing changes.
    """
    own = _tensors(model, optimizer)
    wanted = {
        "random",
        *(["model"] if model is not None else []),
        *(["optimizer"] if optimizer else []),
    }
    with _opened(path) as (file, header):
        names = file.keys()
        stored = {name: file.get_tensor(name) for name in names if name.partition(".")[0] in wanted}
        require_same_keys(own, stored)
        if optimizer and len(header["param_groups"]) != len(optimizer.param_groups):
            raise FileError(
                f"it has {len(header['param_groups'])} parameter groups, not {len(optimizer.param_groups)}"
            )
        assign_all(own, stored)
    for group, settings in zip(
        optimizer.param_groups if optimizer else (), header["param_groups"], strict=False
    ):
        group.update({name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()})
    return header["extra"]
