"""PyTorch's tensors as the memory that a program runs on."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import as_dtype
from ..graph.planning.memory import ALIGNMENT
from ..runtime.device import Device, DeviceArray
from ..runtime.executable import writable_address
from ..runtime.pool import LEAST_POOLED_BYTES, Pool
from ..tracing.backing import Backing
from ..tracing.tensor import Tensor
from .private import is_symbolic_zero
from .symbols import example_of

_pools: weakref.WeakValueDictionary[None, Pool] = weakref.WeakValueDictionary()


def allocator(shape: Sequence[int], dtype: Any, device: Any) -> Callable[[], Any]:
    """Make a function for new tensors. Large ones share a pool, which goes with the last such function."""
    if device.type != "cpu" or math.prod(shape) * dtype.itemsize < LEAST_POOLED_BYTES:
        return partial(torch.empty, shape, dtype=dtype, device=device)
    return partial(_pooled, _pools.setdefault(None, Pool()), math.prod(shape), shape, dtype)


def _pooled(pool: Pool, count: int, shape: Sequence[int], dtype: Any) -> Any:
    block = pool.take(count * dtype.itemsize + ALIGNMENT)
    skipped = -writable_address(block) % ALIGNMENT
    # Not `view`: autograd forbids writes to a view that a Function returns.
    return torch.frombuffer(block, dtype=dtype, count=count, offset=skipped).resize_(shape)


def readable(x: Any, may_be_sparse: bool = False) -> Any:
    """The tensor, or a copy if a kernel could not find its elements from its address."""
    if x.layout is not torch.strided:
        if may_be_sparse:
            return readable(x.to_dense())
        raise ArgumentError(f"a tensor of layout {x.layout} is not supported; use .to_dense()")
    if not (address := x.data_ptr()) and x.numel() and not is_symbolic_zero(x):
        raise ArgumentError("a tensor's storage has been freed")
    is_aligned = address and not (x.is_cuda and address % ALIGNMENT)
    if x.is_contiguous() and is_aligned and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)


def stand_in(x: Any, device: Device, address: int = 0) -> Tensor:
    """A tensor of ours with the shape and the type of one of PyTorch's, to trace with."""
    shape = tuple(map(example_of, x.shape))
    return Tensor(Backing.of(DeviceArray(shape, as_dtype(x.dtype), None, address, device)))
