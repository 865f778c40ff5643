"""A program for users of TVM: as an `IRModule`, as a library, and its records as a database."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, FileError, first_line
from ..base.files import write_atomically
from ..base.forks import delaying_forks
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.primitives import Array
from ..runtime.building import plan_for
from ..runtime.tensor_files import PathLike
from ..schedules.machine import Machine
from .calls.arguments import Arguments
from .calls.specialization import Specialization
from .running.overlaps import overlapping
from .saving import _Watcher


def _exportable(traced: Specialization, arguments: Arguments) -> Specialization:
    if traced.sizing or traced.computation.sizes:
        raise ArgumentError(
            "a TVM module has fixed shapes, and this program's have ranges; compile it without ranges="
        )
    traced, first = traced.self_contained(), len(arguments.backings)
    if any(overlapping(arguments.captured, [k - first for k in traced.runner.written])):
        raise ArgumentError(
            "this program assigns to memory that two of its tensors share through DLPack, "
            "which a TVM module's parameters may not; make one a view of the other"
        )
    return traced


def _floats(traced: Specialization, arguments: Arguments) -> dict[str, Array]:
    values = {}
    for k, evaluate in enumerate(traced.floats):
        given = _Watcher(arguments.supplied)
        value = np.array(evaluate(given), np.float64)
        name = f"float_argument{min(given.seen)}" if given.seen else f"float{k}"
        values[f"{name}_{k}" if name in values else name] = value
    return values


def captured_values(traced: Specialization, arguments: Arguments) -> dict[str, Array]:
    state = {f"state{k}": x.array.read().copy() for k, x in enumerate(arguments.captured)}
    return state | _floats(_exportable(traced, arguments), arguments)


@delaying_forks()
def ir_module(traced: Specialization, arguments: Arguments, machine: Machine) -> Any:
    from ..runtime import tvm_module

    traced = _exportable(traced, arguments)
    names = [
        *(f"argument{k}" for k in range(len(arguments.backings))),
        *(f"state{k}" for k in range(len(arguments.captured))),
        *_floats(traced, arguments),
        *(f"output{k}" for k in range(len(traced.computation.outputs))),
    ]
    return tvm_module.ir_module(plan_for(traced.computation, machine, {}), machine, names)


@delaying_forks()
def export_library(
    traced: Specialization, arguments: Arguments, machine: Machine, path: PathLike
) -> None:
    from ..runtime.tvm_module import packed_parameters, write_library

    path = Path(path)
    if path.suffix not in (".so", ".dylib"):
        raise ArgumentError(f"TVM knows a library by its suffix, so {path} must end in .so")
    module = ir_module(traced, arguments, machine)
    parameters = packed_parameters(captured_values(traced, arguments))
    try:
        # A process may have the old library mapped, so that one is replaced and not written over.
        with tempfile.TemporaryDirectory() as folder:
            write_library(module, machine, built := Path(folder, path.name))
            write_atomically(path, built.read_bytes())
        write_atomically(path.with_suffix(".params"), parameters)
    except FileError:
        raise
    except (OSError, RuntimeError) as error:
        raise FileError(f"cannot build and write {path}: {first_line(error)}") from error


@delaying_forks()
def export_database(
    kernels: Sequence[Kernel], machine: Machine, folder: PathLike
) -> dict[str, Any]:
    from ..runtime.tvm_database import write_database

    try:
        return write_database(kernels, machine, Path(folder))
    except OSError as error:
        raise FileError(f"cannot write a database in {folder}: {first_line(error)}") from error
