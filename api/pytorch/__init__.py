"""The bridge to PyTorch, which is only imported when one of these is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..base.extras import require
from ..base.forks import delaying_forks
from ..nn import Module
from .reports import backend_report

__all__ = ["backend_report", "from_torch", "to_torch"]


def to_torch(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Make the operator one of PyTorch's, which shares its tensors and has gradients of any order.

    A parameter is a tensor, unless its annotation or its default is a bool, int, float or str.

    >>> import torch
    >>> @eg.to_torch
    ... def squares(x):
    ...     return eg.compute(lambda i: x[i] ** 2)
    >>> x = torch.tensor([1.0, 3.0], requires_grad=True)
    >>> squares(x).sum().backward()
    >>> x.grad
    tensor([2., 6.])
    """
    require("torch", "torch")
    with delaying_forks():
        from .exporting import TorchOperator

    return TorchOperator(operator)


def from_torch(
    module: Any,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    operators: Mapping[Any, Callable[..., Any]] | None = None,
) -> Module:
    """Make an `nn.Module` that computes what a PyTorch module does, with copies of its weights.

    `module` may also be an exported program, a TorchScript module, or the path of either. It is
    exported with the example arguments, and again once a size has changed, with that size left open.
    `operators` supplies any that eingrad lacks, by names such as "aten.erfinv".

    >>> import torch
    >>> ours = eg.from_torch(torch.nn.Linear(3, 2), torch.ones(1, 3))
    >>> ours(eg.ones(1, 3)).shape, list(ours.state_dict())
    ((1, 2), ['weight', 'bias'])
    """
    require("torch", "torch")
    with delaying_forks():
        from .importing import imported

    if isinstance(example_args, Mapping) and example_kwargs is None:
        example_args, example_kwargs = (), example_args
    args = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    return imported(module, args, dict(example_kwargs or {}), operators or {})
