"""`eingrad info`."""

from __future__ import annotations

import platform
from importlib.metadata import version
from pathlib import Path

from ..base.errors import DeviceError
from ..base.settings import uses_tuning_logs
from ..codegen.sealed import kernel_directory
from ..runtime.cuda.device import cuda_device
from ..schedules import records
from ..schedules.machine import host


def info() -> None:
    """Show the hardware, threads, versions, kernel cache and tuning logs."""
    machine = host()
    kernels = [path.stat().st_size for path in kernel_directory().glob("*")]
    packages = ("eingrad", "apache-tvm", "apache-tvm-ffi", "numpy")
    versions = [f"{package} {version(package)}" for package in packages]
    bits, mebibytes = 8 * machine.vector_bytes, sum(kernels) / 2**20
    tuning = f"{len(records.winners(machine))} records apply here" if uses_tuning_logs() else "off"
    rows = [
        ("processor", f"{machine.name}, {machine.registers} registers of {bits} bits"),
        ("GPU", _gpu()),
        ("threads", str(machine.threads)),
        ("versions", ", ".join([*versions, f"Python {platform.python_version()}"])),
        ("kernel cache", f"{kernel_directory()} ({len(kernels)} kernels, {mebibytes:.1f} MiB)"),
        ("tuning", tuning),
        ("your log", _described(records.own_log())),
        *(("shipped log", _described(path)) for path in records.shipped_logs()),
    ]
    for name, value in rows:
        print(f"{name:<14}{value}")


def _described(log: Path) -> str:
    return f"{log} ({len({record.key for record in records.read_log(log)})} records)"


def _gpu() -> str:
    try:
        device = cuda_device(0)
    except DeviceError as error:
        return error.message
    return f"{device.model} ({device.machine})"
