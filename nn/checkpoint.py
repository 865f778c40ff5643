"""Checkpoints: one safetensors file with weights, optimizer state and random state. Nothing is pickled."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from ..base.errors import FileError
from ..dsl.ir.primitives import Array
from ..runtime.tensor_files import Contents, Format, PathLike
from ..tracing.random import default_generator
from ..tracing.tensor import Tensor, as_tensor, memory_of
from .module import Module, assign_all, require_same_keys
from .optim import Optimizer
from .optim.optimizer import require_outside_jit
from .optim.state import flattened, nested

FORMAT_VERSION = 1
_FORMAT = Format("checkpoint", "eingrad", FORMAT_VERSION)


def _prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": x for name, x in named.items()}


def _tensors(model: Module | None) -> dict[str, Tensor]:
    weights = {} if model is None else _prefixed("model", model.state_dict())
    return weights | {"random.state": default_generator.state}


def _array(x: Tensor) -> Array:
    return memory_of(x) if x.is_contiguous() else x.numpy()


def save_checkpoint(
    path: PathLike,
    model: Module | None = None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Save weights, optimizer state and random state in one file, written whole or not at all.

    `extra` is anything else to keep that JSON can hold.

    >>> model = nn.Linear(2, 1)
    >>> eg.save_checkpoint("model.safetensors", model, extra={"epoch": 3})
    >>> eg.load_checkpoint("model.safetensors", model)
    {'epoch': 3}
    """
    write_checkpoint(path, model, optimizer, extra, best={})


def write_checkpoint(
    path: PathLike,
    model: Module | None,
    optimizer: Optimizer | None,
    extra: Any,
    best: Mapping[str, Array],
) -> None:
    """Save a checkpoint that also holds `best`, the weights that a training loop will end with."""
    saved = optimizer.state_dict() if optimizer else {"state": {}, "param_groups": []}
    sizes = [len(group.pop("params")) for group in saved["param_groups"]]
    tensors = _tensors(model) | _prefixed("optimizer", flattened(saved["state"]))
    _FORMAT.write(
        path,
        {
            "param_groups": saved["param_groups"],
            "group_sizes": sizes,
            "child_streams": default_generator.children,
            "extra": extra,
        },
        {name: _array(as_tensor(x)) for name, x in tensors.items()} | _prefixed("best", best),
    )


def _under(prefix: str, contents: Contents) -> dict[str, Array]:
    return {
        name.removeprefix(f"{prefix}."): contents.array(name)
        for name in contents.names
        if name.startswith(f"{prefix}.")
    }


def read_best(path: PathLike) -> dict[str, Array]:
    with _FORMAT.opened(path) as contents:
        return _under("best", contents)


def read_extra(path: PathLike) -> Any:
    with _FORMAT.opened(path) as contents:
        return contents.header["extra"]


def load_checkpoint(
    path: PathLike, model: Module | None = None, optimizer: Optimizer | None = None
) -> Any:
    """Restore the model and optimizer that are given, and the random state; return the file's `extra`.

    If the file is damaged, newer or for another model, this raises `FileError` and changes nothing.

    >>> trained, fresh = nn.Linear(2, 1), nn.Linear(2, 1)
    >>> eg.save_checkpoint("model.safetensors", trained)
    >>> eg.load_checkpoint("model.safetensors", fresh)
    >>> fresh.weight.tolist() == trained.weight.tolist()
    True
    """
    require_outside_jit("loading a checkpoint")
    own = _tensors(model)
    wanted = ("random.",) if model is None else ("random.", "model.")
    with _FORMAT.opened(path) as contents:
        stored = {name: contents.array(name) for name in contents.names if name.startswith(wanted)}
        require_same_keys(own, stored)
        load_optimizer = optimizer and optimizer.prepare_loading(_state_dict(contents, optimizer))
        assign_all(own, stored)
        default_generator.children = contents.header.get("child_streams", 0)
        if load_optimizer:
            load_optimizer()
        return contents.header["extra"]


def _state_dict(contents: Contents, optimizer: Optimizer) -> dict[str, Any]:
    groups, own = contents.header["param_groups"], optimizer.param_groups
    if len(groups) != len(own):
        raise FileError(f"it has {len(groups)} parameter groups, not {len(own)}")
    states = nested(_under("optimizer", contents))
    sizes = contents.header.get("group_sizes")
    if sizes is None:  # a file without them has a state for every parameter
        sizes = [len(group["params"]) for group in own]
        if len(states) != sum(sizes):
            raise FileError(f"its optimizer has {len(states)} parameters, not {sum(sizes)}")
    positions = itertools.count()
    return {
        "state": states,
        "param_groups": [
            group | {"params": list(itertools.islice(positions, size))}
            for group, size in zip(groups, sizes, strict=True)
        ],
    }
