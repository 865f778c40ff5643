"""The bridge to PyTorch, which is only imported when one of these is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..base.extras import require
from ..base.forks import delaying_forks
from ..nn import Module


def to_torch(operator: Callable[..., Any]) -> Any:
    """The operator as one of PyTorch's, with gradients of any order.

    A parameter is a tensor, unless its annotation or its default is a bool, int, float or str.
    """
    require("torch", "torch")
    with delaying_forks():
        from .exporting import exported

    return exported(operator)


def from_torch(
    module: Any,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    operators: Mapping[Any, Callable[..., Any]] | None = None,
) -> Module:
    """A PyTorch module, exported program or TorchScript module, or the path of one, as an `nn.Module`.

    `operators` supplies any that eingrad lacks, by names such as "aten.erfinv".
    """
    require("torch", "torch")
    with delaying_forks():
        from .importing import imported

    if isinstance(example_args, Mapping) and example_kwargs is None:
        example_args, example_kwargs = (), example_args
    args = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    return imported(module, args, dict(example_kwargs or {}), operators or {})
