"""What a checkpoint says of a run besides its tensors: how far it came, and which run it is."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, FileError
from ..dsl.ir.primitives import Array
from ..runtime.tensor_files import PathLike
from ..tracing.tensor import tensor
from .checkpoint import read_extra

BEST = "choice of best weights"  # a part of a run's identity


@dataclass
class Progress:
    """How far a training loop has come. A checkpoint's `extra` has the fields that are not None."""

    step: int = 0  # the number of steps taken, which is also the place in the data
    scaler: dict[str, float] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # of the steps since the last row of metrics
    best: int | None = None  # the row of metrics whose weights are kept
    scheduler: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: PathLike) -> Progress:
        extra = read_extra(path)
        if not (isinstance(extra, dict) and {"step", "metrics"} <= extra.keys()):
            raise FileError(f"{path} was not written by a training loop, so it cannot be resumed")
        return cls(**{f.name: extra[f.name] for f in fields(cls) if f.name in extra})


def as_numpy(data: Any) -> Array:
    return data if isinstance(data, np.ndarray) else tensor(data).numpy()


def digest(*arrays: Any) -> str:
    """Hash the types, shapes and elements of some arrays."""
    hashed = hashlib.sha256()
    for data in arrays:
        array = as_numpy(data if hasattr(data, "shape") else np.str_(data).reshape(1))
        hashed.update(f"{array.dtype}{array.shape}".encode())
        hashed.update(array.ravel().view(np.uint8).data)
    return hashed.hexdigest()


def as_stored(identity: Mapping[str, Any]) -> Any:
    """The values as a checkpoint gives them back, where a tuple is a list, and a path is text."""
    return json.loads(
        json.dumps(identity, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    )


def require_same_run(path: PathLike, identity: Mapping[str, Any], steps: int) -> None:
    """Raise unless the checkpoint is from a run of this identity, and has not passed `steps`."""
    progress, saved = Progress.read(path), read_extra(path).get("identity")
    if saved is None:
        raise FileError(f"{path} does not say which run it is from; call the loop's load() on it")
    names = [name for name in {**identity, **saved} if name != BEST or progress.metrics]
    if changed := [name for name in names if identity.get(name) != saved.get(name)]:
        raise FileError(
            f"{path} is from a run with a different {changed[0]}; to start a new run, delete it "
            "or name another checkpoint"
        )
    if steps < (done := progress.step):
        raise ArgumentError(f"{path} has done {done} steps already, which is more than {steps}")
