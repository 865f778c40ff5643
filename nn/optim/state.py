"""What an optimizer keeps for each parameter: its types, and its names in a file."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from ... import ops
from ...base.errors import ArgumentError, ShapeError
from ...dsl.ir.dtypes import INT64
from ...tracing.tensor import Tensor, tensor
from ...tracing.trace import untraced
from ...tracing.watched import assume


def fitted(name: str, value: Any, param: Tensor) -> Tensor:
    """The entry `name` of a parameter's state, as the update needs it. None becomes zeros."""
    shape, dtype = ((), INT64) if name == "step" else (param.shape, param.dtype.working)
    if isinstance(value, Tensor) and value.is_traced:
        return value
    with untraced():
        if value is None:
            return ops.zeros(shape, dtype=dtype, device=param.device)
        if not (isinstance(value, Tensor) and (value.dtype, value.device) == (dtype, param.device)):
            value = tensor(value, dtype, param.device)
    if value.shape != shape:
        raise ShapeError(f"the state does not fit: {name} has shape {value.shape}, not {shape}")
    return value  # type: ignore[no-any-return]


def assume_same_objects(read: Callable[[], list[Any]]) -> None:
    """In a trace, the objects that `read` lists now select the trace."""
    objects = read()
    assume(lambda: len(now := read()) == len(objects) and all(map(operator.is_, now, objects)))


def flattened(states: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """Each entry under its parameter's position and its name."""
    return {
        f"{position}.{name}": value
        for position, state in states.items()
        for name, value in state.items()
        if value is not None
    }


def nested(entries: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    states: dict[int, dict[str, Any]] = {}
    for key, value in entries.items():
        position, _, name = str(key).partition(".")
        if not (position.isdecimal() and name):
            raise ArgumentError(f"this is not the state of an optimizer: it has the key {key!r}")
        states.setdefault(int(position), {})[name] = value
    return states
