"""DLPack for what NumPy cannot share: GPU memory, in both directions, and bfloat16."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.errors import DTypeError
from ...dsl.ir import affine
from ...dsl.ir.dtypes import DType
from ...dsl.ir.values import Shape
from ...dsl.views import IndexMap
from ...schedules.cuda.builder import VECTOR_BYTES
from ..storage import DLPACK_CUDA, Cell
from .device import CudaDevice, cuda_device
from .driver import STREAM

_LEGACY_STREAM, _NO_WAITING = 1, -1  # as DLPack numbers them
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


def exported(cell: Cell, shape: Shape, offset: int, strides: Shape, stream: int | None) -> object:
    """A capsule for a strided view of the cell, ready for use on the consumer's stream."""
    device, size = cell.device, cell.dtype.itemsize
    if isinstance(device, CudaDevice):
        device.faults.raise_any()
        if stream not in (None, _LEGACY_STREAM, _NO_WAITING):
            device.hand_over(stream)
    # NumPy builds the capsule, and keeps our memory alive, without ever touching that.
    layout = {
        "version": 3,
        "typestr": f"<u{size}",
        "shape": shape,
        "strides": tuple(s * size for s in strides),
    }
    described = _Described(layout | {"data": (cell.address + offset * size, False)}, cell.memory)
    capsule = np.asarray(described).__dlpack__()
    contents = _contents(capsule)
    if isinstance(device, CudaDevice):
        contents.device_type, contents.device_id = DLPACK_CUDA, device.index
    contents.code, contents.bits = _type_code(cell.dtype)
    return capsule


def give_back(array: Any, device: CudaDevice) -> None:
    """Keep the array's library from changing or reusing its memory before our work on it is done."""
    if type(array).__module__.partition(".")[0] != "torch":
        device.call("cuStreamSynchronize", STREAM)  # DLPack does not tell which stream it uses
    elif stream := sys.modules["torch"].cuda.current_stream(device.index).cuda_stream:
        device.hand_over(stream)


def imported(array: Any) -> tuple[Cell, IndexMap | None]:
    """The array's own memory, with a view of that if kernels cannot take it as it is."""
    device = cuda_device(array.__dlpack_device__()[1])
    with device.current():  # PyTorch only exports from the current GPU
        capsule = (array.detach() if hasattr(array, "detach") else array).__dlpack__(
            stream=_LEGACY_STREAM
        )
    contents = _contents(capsule)
    dtype = next((d for d in DType if _type_code(d) == (contents.code, contents.bits)), None)
    if dtype is None or contents.lanes != 1:
        raise DTypeError(f"{getattr(array, 'dtype', 'this type')} is not a supported dtype")
    shape, address = tuple(contents.shape[: contents.ndim]), contents.data + contents.byte_offset
    strides = (
        tuple(contents.strides[: contents.ndim]) if contents.strides else affine.strides_of(shape)
    )
    axes = affine.variables(shape)
    position = affine.combine(*zip(strides, axes, strict=True))
    if 0 in shape or (position is affine.flat_index(axes, shape) and address % VECTOR_BYTES == 0):
        return Cell(shape, dtype, capsule, address, device, is_exported=True), None
    start = (address + position.lo * dtype.itemsize) // VECTOR_BYTES * VECTOR_BYTES
    position = affine.plus(position, (address - start) // dtype.itemsize)
    cell = Cell((position.hi + 1,), dtype, capsule, start, device, is_exported=True)
    return cell, IndexMap(shape, (position,), cell.shape)
