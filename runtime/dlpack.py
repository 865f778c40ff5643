"""Reads and writes DLPack capsules for what NumPy cannot share: a GPU's memory, and bfloat16."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.errors import DTypeError
from ..dsl.ir import affine
from ..dsl.ir.dtypes import DType
from ..dsl.ir.values import Shape
from ..dsl.views import IndexMap
from .device import Device, DeviceArray

_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def _type_code(dtype: DType) -> tuple[int, int]:
    return _KIND_CODES[dtype.rstrip("0123456789")], 8 * dtype.itemsize


@dataclass
class _Described:
    __array_interface__: dict[str, Any]
    owner: object


def exported(array: DeviceArray, shape: Shape, offset: int, strides: Shape) -> object:
    """Make a capsule for a strided view of the array."""
    size = array.dtype.itemsize
    # NumPy builds the capsule, and keeps our memory alive, without ever touching that.
    layout = {
        "version": 3,
        "typestr": f"<u{size}",
        "shape": shape,
        "strides": tuple(s * size for s in strides),
    }
    described = _Described(layout | {"data": (array.address + offset * size, False)}, array.owner)
    capsule = np.asarray(described).__dlpack__()
    contents = _contents(capsule)
    contents.device_type, contents.device_id = array.device.dlpack_id
    contents.code, contents.bits = _type_code(array.dtype)
    return capsule


def imported(
    foreign: Any, device: Device, stream: int, alignment: int
) -> tuple[DeviceArray, IndexMap | None]:
    """Return an array's own memory, with a view of that unless it is contiguous and aligned."""
    capsule = (foreign.detach() if hasattr(foreign, "detach") else foreign).__dlpack__(
        stream=stream
    )
    contents = _contents(capsule)
    dtype = next((d for d in DType if _type_code(d) == (contents.code, contents.bits)), None)
    if dtype is None or contents.lanes != 1:
        raise DTypeError(f"{getattr(foreign, 'dtype', 'this type')} is not a supported dtype")
    shape, address = tuple(contents.shape[: contents.ndim]), contents.data + contents.byte_offset
    strides = (
        tuple(contents.strides[: contents.ndim]) if contents.strides else affine.strides_of(shape)
    )
    axes = affine.variables(shape)
    position = affine.combine(*zip(strides, axes, strict=True))
    if 0 in shape or (position is affine.flat_index(axes, shape) and address % alignment == 0):
        return DeviceArray(shape, dtype, capsule, address, device), None
    start = (address + position.lo * dtype.itemsize) // alignment * alignment
    position = affine.plus(position, (address - start) // dtype.itemsize)
    array = DeviceArray((position.hi + 1,), dtype, capsule, start, device)
    return array, IndexMap(shape, (position,), array.shape)
