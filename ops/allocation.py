"""Further ways to make a tensor, made of those in `creation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import DTypeError
from ..dsl.ir.dtypes import FLOAT32, FLOAT64, as_dtype
from ..tracing.function import op
from ..tracing.notation import TensorLike
from ..tracing.tensor import Tensor, from_dlpack, tensor
from ..tracing.trace import current_trace
from .axes import Sizes, sizes_of
from .creation import full, gpu_of, leaf_if, linspace, zeros, zeros_like


def empty(
    *size: Sizes, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor whose elements are yet to be written. Unlike in PyTorch, they start as zeros."""
    return leaf_if(requires_grad, zeros(*size, dtype=dtype, device=device))


def empty_like(
    input: TensorLike, *, dtype: object = None, device: object = None, requires_grad: bool = False
) -> Tensor:
    """Make an `empty` tensor with the shape, dtype and device of `input`."""
    return leaf_if(requires_grad, zeros_like(input, dtype=dtype, device=device))


def scalar_tensor(s: Any, *, dtype: object = None, device: object = None) -> Tensor:
    """Make a 0-d tensor, by default of float32."""
    return full((), s, dtype=dtype or FLOAT32, device=device)


def new_full(
    input: Tensor,
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor of `fill_value` with this one's dtype and device."""
    return leaf_if(
        requires_grad,
        full(size, fill_value, dtype=dtype or input.dtype, device=device or gpu_of(input)),
    )


def new_zeros(
    input: Tensor,
    *size: Sizes,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor of zeros with this one's dtype and device."""
    return leaf_if(requires_grad, new_full(input, sizes_of(size), 0, dtype=dtype, device=device))


def new_ones(
    input: Tensor,
    *size: Sizes,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor of ones with this one's dtype and device."""
    return leaf_if(requires_grad, new_full(input, sizes_of(size), 1, dtype=dtype, device=device))


def new_empty(
    input: Tensor,
    *size: Sizes,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make an `empty` tensor with this one's dtype and device."""
    return leaf_if(requires_grad, new_zeros(input, *size, dtype=dtype, device=device))


def new_tensor(
    input: Tensor,
    data: Any,
    *,
    dtype: object = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor with a copy of `data`, and with this one's dtype and device."""
    return leaf_if(
        requires_grad, tensor(data, dtype or input.dtype, device or input.device).detach()
    )


def from_numpy(ndarray: np.ndarray[Any, Any]) -> Tensor:
    """Make a tensor that shares a NumPy array's memory.

    It is a copy inside `jit`, and of an array that is not contiguous, aligned and writable.
    """
    if isinstance(ndarray, Tensor) and current_trace():  # an array that was passed to the function
        return ndarray
    if not isinstance(ndarray, np.ndarray):
        raise DTypeError(f"from_numpy takes a NumPy array, not a {type(ndarray).__name__}")
    can_share = ndarray.flags.carray and ndarray.dtype.kind in "biuf" and ndarray.dtype.isnative
    return from_dlpack(ndarray) if can_share and not current_trace() else tensor(ndarray)


def is_tensor(obj: object) -> bool:
    """Tell whether it is one of eingrad's tensors."""
    return isinstance(obj, Tensor)


@op
def logspace(
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    *,
    dtype: object = None,
    device: object = None,
) -> Tensor:
    """Raise `base` to `steps` evenly spaced powers, from `start` to `end`."""
    kind = as_dtype(dtype or FLOAT32)
    start, end = (x.double() if isinstance(x, Tensor) else x for x in (start, end))
    if kind.is_integer:  # as for `linspace`, PyTorch truncates the two ends first
        start, end = (x.trunc() if isinstance(x, Tensor) else int(x) for x in (start, end))
    powers = base ** linspace(start, end, steps, dtype=FLOAT64, device=device)
    return powers.to(kind)
