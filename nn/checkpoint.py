"""Checkpoints: one safetensors file with weights, optimizer state and random state. Nothing is pickled."""

from __future__ import annotations

from typing import Any

from ..dsl.errors import FileError
from ..runtime.random import default_generator
from ..runtime.tensor import Tensor, memory_of
from ..runtime.tensor_files import Format, PathLike
from .module import Module, assign_all, require_same_keys
from .optim import Optimizer

FORMAT_VERSION = 1
_FORMAT = Format("checkpoint", "eingrad", FORMAT_VERSION)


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
    path: PathLike,
    model: Module | None = None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Write the file whole or not at all. `extra` is anything that JSON can hold."""
    groups = optimizer.param_groups if optimizer else ()
    settings = [
        {name: value for name, value in group.items() if name != "params"} for group in groups
    ]
    arrays = {
        name: memory_of(x) if x.is_contiguous() else x.numpy()
        for name, x in _tensors(model, optimizer).items()
    }
    _FORMAT.write(path, {"param_groups": settings, "extra": extra}, arrays)


def read_extra(path: PathLike) -> Any:
    with _FORMAT.opened(path) as contents:
        return contents.header["extra"]


def load_checkpoint(
    path: PathLike, model: Module | None = None, optimizer: Optimizer | None = None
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
    with _FORMAT.opened(path) as contents:
        header = contents.header
        stored = {
            name: contents.array(name)
            for name in contents.names
            if name.partition(".")[0] in wanted
        }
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
