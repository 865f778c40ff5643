"""Matrix products by cuBLASLt. Its matrices are in column order, so it computes each product's transpose."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from ...base.errors import DeviceError
from ...base.forks import delaying_forks
from ...base.integers import rounded_up
from ...codegen.cuda.nvrtc import INSTALL_HINT
from ...schedules.cuda.library import ALIGNMENT, LibraryCall, Matrix

# The values of the enumerations in cublasLt.h and the headers that it includes.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # neither allows TF32
_BATCH_COUNT, _BATCH_OFFSET = 5, 6
_TRANSPOSES, _EPILOGUE, _BIAS_POINTER, _EPILOGUE_BIAS = (3, 4), 7, 8, 4
_WORKSPACE_BYTES, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = (
    2  # the other ways to split the depth round each part to the output's type
)


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


@cache
@delaying_forks()
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(f"CUDA needs cuBLASLt, which is missing; {INSTALL_HINT}") from error
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        reason = _library().cublasLtGetStatusName(status).decode()
        raise DeviceError(f"cuBLASLt reports {reason} from cublasLt{name}")


def new_handle() -> c_void_p:
    """For the GPU whose context is current."""
    _call("Create", byref(handle := c_void_p()))
    return handle


class Descriptor:
    """One of the library's objects that have attributes."""

    def __init__(self, kind: str, *args: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()  # ctypes passes that in its place
        _call(f"{kind}Create", byref(self._as_parameter_), *args)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), size)


def _layout(matrix: Matrix, rows: int, columns: int, batch: int) -> Descriptor:
    sizes = map(c_uint64, (rows, columns) if matrix.is_transposed else (columns, rows))
    layout = Descriptor("MatrixLayout", _TYPES[matrix.dtype], *sizes, c_int64(matrix.pitch))
    layout.set(_BATCH_COUNT, c_int(batch))
    layout.set(_BATCH_OFFSET, c_int64(matrix.stride))
    return layout


class LibraryProduct:
    """A call that has been described to the library. One thread at a time may launch it."""

    def __init__(self, call: LibraryCall) -> None:
        self._call, is_double = call, call.output.dtype == "float64"
        scale = _TYPES["float64" if is_double else "float32"]
        self._operation = Descriptor(
            "MatmulDesc", _COMPUTE_64F if is_double else _COMPUTE_32F, scale
        )
        for attribute, matrix in zip(_TRANSPOSES, (call.right, call.left), strict=True):
            self._operation.set(attribute, c_int(matrix.is_transposed))
        if call.bias:
            self._operation.set(_EPILOGUE, c_uint32(_EPILOGUE_BIAS))
        output = _layout(call.output, call.rows, call.columns, call.batch)
        self._layouts = (
            _layout(call.right, call.depth, call.columns, call.batch),
            _layout(call.left, call.rows, call.depth, call.batch),
            output,  # what it adds to the product, times zero
            output,
        )
        self._one, self._zero = map(ctypes.c_double if is_double else ctypes.c_float, (1, 0))
        self._algorithms: dict[tuple[int, ...], _Heuristic] = {}

    def preference(self, alignments: Sequence[int]) -> Descriptor:
        preference = Descriptor("MatmulPreference")
        preference.set(_WORKSPACE_BYTES, c_uint64(self._call.workspace_bytes))
        preference.set(_REDUCTION_SCHEMES, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute, alignment in zip(_ALIGNMENTS, alignments, strict=True):
            preference.set(attribute, c_uint32(alignment))
        return preference

    def _algorithm(self, handle: c_void_p, alignments: tuple[int, ...]) -> _Heuristic:
        if alignments not in self._algorithms:
            found, count = _Heuristic(), c_int()
            query = self._operation, *self._layouts, self.preference(alignments[:4])
            _call("MatmulAlgoGetHeuristic", handle, *query, 1, byref(found), byref(count))
            if not count.value or found.status:
                raise DeviceError(f"cuBLASLt has no algorithm for {self._call}")
            self._algorithms[alignments] = found
        return self._algorithms[alignments]

    def launch(self, handle: c_void_p, entries: Sequence[int], stream: Any) -> None:
        call = self._call
        a, b, d, bias, workspace = (
            int(entries[x.entry]) + x.offset if x else 0
            for x in (call.right, call.left, call.output, call.bias, call.workspace)
        )
        if bias:
            self._operation.set(_BIAS_POINTER, c_void_p(bias))
        found = self._algorithm(handle, tuple(math.gcd(x, ALIGNMENT) for x in (a, b, d, d, bias)))
        (a_layout, b_layout, d_layout, _), output = self._layouts, c_void_p(d)
        _call(
            "Matmul",
            handle,
            self._operation,
            *(byref(self._one), c_void_p(a), a_layout, c_void_p(b), b_layout),
            *(byref(self._zero), output, d_layout, output, d_layout),
            byref(found.algorithm),
            c_void_p(rounded_up(workspace, ALIGNMENT)),
            c_size_t(self._call.workspace_bytes),
            c_void_p(int(stream)),
        )
