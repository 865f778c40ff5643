"""Calls to the CUDA driver, with its failures as eingrad errors."""

from __future__ import annotations

from functools import cache
from typing import Any

from ...base.errors import DeviceError, OutOfMemoryError
from ...base.forks import delaying_forks
from ...codegen.cuda.nvrtc import INSTALL_HINT

# The legacy default stream, which PyTorch and CuPy use too unless they are told otherwise.
STREAM = 0


@cache
@delaying_forks()
def api() -> Any:
    """Load and start the driver's bindings."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"CUDA support is not installed; {INSTALL_HINT}") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise DeviceError("there is no CUDA GPU here: no NVIDIA driver was found") from error
    if status:
        raise DeviceError(f"there is no usable CUDA GPU here: the driver reports {status.name}")
    if driver.cuDriverGetVersion()[1] < 13000:
        raise DeviceError("the NVIDIA driver is too old: CUDA 13 needs release 580 or later")
    return driver


def call(name: str, *args: Any) -> Any:
    """Call a function of the driver by its name, and return its results without the status."""
    status, *results = getattr(api(), name)(*args)
    if status:
        kind = OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"the CUDA driver reports {status.name} from {name}")
    return results[0] if len(results) == 1 else results
