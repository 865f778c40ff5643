"""Finds the device that a name stands for, or that another library's array is on."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ..base.errors import DeviceError
from ..base.forks import delaying_forks
from .cpu import CPU
from .device import Device
from .foreign import DLPACK_CUDA, DLPACK_HOST_TYPES


class _Kind(NamedTuple):
    names: str  # a pattern, whose group has the index
    dlpack_types: tuple[int, ...]
    open: Callable[[int], Device]  # from an index


@delaying_forks()
def _cuda_device(index: int) -> Device:
    from .cuda.device import cuda_device  # a tenth of the time to import eingrad

    return cuda_device(index)


_KINDS = (
    _Kind("cpu()", DLPACK_HOST_TYPES, lambda _: CPU),
    _Kind("cuda(?::([0-9]{1,3}))?", (DLPACK_CUDA,), _cuda_device),
)


def names_device(spec: object) -> bool:
    """Tell a device from a dtype, where an argument can be either."""
    return isinstance(spec, Device) or str(spec).partition(":")[0] in ("cpu", "cuda", "mps")


def as_device(spec: object) -> Device:
    """Find the device for "cpu", "cuda", "cuda:1", or PyTorch's object for one of those."""
    if isinstance(spec, Device):
        return spec
    for kind in _KINDS:
        if match := re.fullmatch(kind.names, str(spec)):
            return kind.open(int(match[1] or 0))
    raise DeviceError(f"device {str(spec)!r} is not supported; use 'cpu' or 'cuda'")


def device_of(foreign: Any) -> Device:
    """Find the device that another library's array is on."""
    dlpack_type, index = foreign.__dlpack_device__()
    for kind in _KINDS:
        if dlpack_type in kind.dlpack_types:
            return kind.open(index)
    raise DeviceError(
        "this array is neither on the CPU nor on a CUDA GPU; copy it to one of them first"
    )
