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
    """Write the file whole or not at all. `extra` is anything that JSON can hold."""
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
        {name: _array(as_tensor(x)) for name, x in tensors.items()},
    )


def read_extra(path: PathLike) -> Any:
    with _FORMAT.opened(path) as contents:
        return contents.header["extra"]


def load_checkpoint(
    path: PathLike, model: Module | None = None, optimizer: Optimizer | None = None
) -> Any:
    """Restore what is given, and the random state, and return `extra`.

    If anything is amiss, nothing changes.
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
    states = nested(
        {
            name.removeprefix("optimizer."): contents.array(name)
            for name in contents.names
            if name.startswith("optimizer.")
        }
    )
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
