"""Recognises the arrays of other libraries, and lets NumPy see those that are on the host."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..base.errors import DTypeError
from ..dsl.ir.dtypes import DType, as_dtype
from ..dsl.ir.primitives import Array

DLPACK_CPU, DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3
DLPACK_HOST_TYPES = DLPACK_CPU, _DLPACK_PINNED


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or hasattr(x, "__dlpack__")


def is_on_host(x: object) -> bool:
    """Say whether NumPy could reach it. That is so for anything but an array on another device."""
    return not hasattr(x, "__dlpack_device__") or x.__dlpack_device__()[0] in DLPACK_HOST_TYPES


def pytorch_of(x: object) -> Any:
    """Return the module `torch` if this is one of its arrays, and otherwise None."""
    return sys.modules["torch"] if type(x).__module__.partition(".")[0] == "torch" else None


def as_array(x: Any) -> Array:
    """Return a NumPy view of a NumPy, PyTorch or other DLPack array on the host."""
    if isinstance(x, np.ndarray):
        if isinstance(x, np.ma.MaskedArray):
            raise DTypeError("a masked array would lose its mask; pass x.filled(value) instead")
        return np.asarray(
            x, as_dtype(x.dtype.newbyteorder("=") if x.dtype.byteorder in "<>" else x.dtype).numpy
        )
    if torch := pytorch_of(x):
        dtype = as_dtype(x.dtype)
        # NumPy cannot receive bfloat16, but it can receive its bits.
        x = x.detach().view(torch.int16) if dtype is DType.bfloat16 else x.detach()
        return np.from_dlpack(x).view(dtype.numpy)
    return np.from_dlpack(x)
