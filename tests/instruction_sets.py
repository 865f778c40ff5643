"""Runs ordinary calls on code for any instruction set that this processor can execute."""

import ctypes
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from unittest import mock

import eingrad as eg
from eingrad.codegen.backends import backend_for, machine_for
from eingrad.runtime import cpu as cpu_device
from eingrad.runtime.cpu import CPU
from eingrad.schedules import records
from eingrad.schedules.machine import host

# LLVM picks other instructions for each maker's processors.
X86 = {
    "x86-64-v2": ["x86-64-v2"],
    "avx2": ["haswell", "znver3"],
    "avx512": ["skylake-avx512", "znver4"],
}


def runnable(cpus):
    """The machines among these whose code runs here."""
    found = []
    for cpu in cpus if host().triple.startswith("x86") else ():
        machine = machine_for({"kind": "llvm", "mcpu": cpu})
        with suppress(eg.DeviceError):
            backend_for(host()).require(backend_for(machine).requirements())
            found.append(machine)
    return found


@cache
def instruction_sets():
    """The machines of each one, this one included."""
    sets = {name: found for name, cpus in X86.items() if (found := runnable(cpus))}
    sets = sets or {host().name: []}
    sets[list(sets)[-1]].append(host())
    return sets


def machines(seed=0, threads=(1, 2)):
    """One of each instruction set, for each number of threads."""
    return [
        replace(found[seed % len(found)], threads=count)
        for found in instruction_sets().values()
        for count in threads
    ]


def _spoiled_memory(shape, dtype, pooled=False):
    """An element that a kernel fails to write must not hold the last run's result."""
    array, address = type(CPU).allocate(CPU, shape, dtype, pooled)
    ctypes.memset(address, 0xFF, array.nbytes)
    return array, address


@contextmanager
def compiled_for(machine):
    """Inside, calls on the CPU keep their traces, but run kernels that are built for `machine`."""
    with (
        mock.patch.object(type(CPU), "machine", machine),
        # Or no kernel small enough for a test would use a second thread.
        mock.patch("eingrad.schedules.cpu._LEAST_PARALLEL_WORK", 0),
        mock.patch.object(CPU, "allocate", _spoiled_memory),
        mock.patch.object(cpu_device, "_arena", cpu_device._Arena()),
        records.pinned([]),  # makes every program build again
    ):
        try:
            yield
        except Exception as error:
            error.add_note(f"It was compiled for {machine}.")
            raise


def targets(device, seed=0):
    """A context for each way to compile for the device."""
    return list(map(compiled_for, machines(seed))) if device == "cpu" else [nullcontext()]
