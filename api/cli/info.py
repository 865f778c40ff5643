"""`eingrad info`."""

from __future__ import annotations

import platform
from importlib.metadata import version
from pathlib import Path

from ..base.errors import DeviceError
from ..base.settings import uses_tuning_logs
from ..codegen.sealed import kernel_directory
from ..runtime.cuda.device import cuda_device
from ..runtime.cuda.driver import call
from ..schedules import records
from ..schedules.machine import host


def info() -> None:
    """Show the hardware, threads, versions, kernel cache and tuning logs."""
    kernels = [path.stat().st_size for path in kernel_directory().glob("*")]
    mebibytes = sum(kernels) / 2**20
    show_system(
        ("kernel cache", f"{kernel_directory()} ({len(kernels)} kernels, {mebibytes:.1f} MiB)"),
        ("your log", _described(records.own_log())),
        *(("shipped log", _described(path)) for path in records.shipped_logs()),
    )


def show_system(*more: tuple[str, str]) -> None:
    """Print what a bug report needs, which names no file, and then these rows."""
    machine, packages = host(), ("eingrad", "apache-tvm", "apache-tvm-ffi", "numpy")
    versions = [f"{package} {version(package)}" for package in packages]
    bits = 8 * machine.vector_bytes
    tuning = f"{len(records.winners(machine))} records apply here" if uses_tuning_logs() else "off"
    rows = [
        ("processor", f"{machine.name}, {machine.registers} registers of {bits} bits"),
        ("GPU", _gpu()),
        ("threads", str(machine.threads)),
        ("versions", ", ".join([*versions, f"Python {platform.python_version()}"])),
        ("tuning", tuning),
    ]
    for name, value in (*rows, *more):
        print(f"{name:<14}{value}")


def _described(log: Path) -> str:
    return f"{log} ({len({record.key for record in records.read_log(log)})} records)"


def _gpu() -> str:
    try:
        device = cuda_device(0)
    except DeviceError as error:
        return error.message
    driver = call("cuDriverGetVersion")
    return f"{device.model} ({device.machine}), CUDA {driver // 1000}.{driver % 1000 // 10}"
