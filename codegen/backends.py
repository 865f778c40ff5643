"""The table of back ends. Nothing else chooses between them."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

from ..base.errors import DeviceError
from ..base.forks import delaying_forks
from ..schedules.machine import Machine
from .backend import Backend, Json

# By TVM's name for the kind of target, which is also `Machine.kind`. Each is imported at first use.
BACKENDS = {
    "llvm": f"{__package__}.llvm.backend:LlvmBackend",
    "cuda": f"{__package__}.cuda.backend:CudaBackend",
}


@delaying_forks()
def _backend(kind: str) -> type[Backend[Any]]:
    backend: type[Backend[Any]] = resolve_name(BACKENDS[kind])
    return backend


def backend_for(machine: Machine) -> Backend[Any]:
    return _backend(machine.kind)(machine)


@delaying_forks()
def machine_for(target: Any) -> Machine:
    """The machine behind a TVM target: a tag, a dict or a `Target`."""
    if isinstance(target, Machine):
        return target
    import tvm

    try:
        target = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeviceError(f"{target!r} is not a TVM target") from error
    if (kind := target.kind.name) not in BACKENDS:
        raise DeviceError(f"only {' and '.join(BACKENDS)} targets are supported, not {kind}")
    return _backend(kind).machine_for(target)


def device_for(requirements: Json) -> str:
    """The name of the device that a saved program with these requirements runs on."""
    return next(
        backend.device for backend in map(_backend, BACKENDS) if backend.wrote(requirements)
    )


def load_compiler(kind: str) -> None:
    _backend(kind).load_compiler()
