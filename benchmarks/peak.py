"""Measures the machine's limits: its float32 multiply-add peak, and its bandwidth."""

import time
import timeit

import numpy as np

import eingrad as eg
from eingrad.codegen.llvm.binary import LlvmBinary
from eingrad.codegen.llvm.build import compile_loops
from eingrad.codegen.llvm.statements import prim_func
from eingrad.dsl.ir import affine
from eingrad.dsl.ir.algebra import apply
from eingrad.dsl.ir.dtypes import FLOAT32
from eingrad.dsl.ir.operations import Op
from eingrad.schedules.choices import Choices
from eingrad.schedules.cpu.builder import CpuBuilder
from eingrad.schedules.families import Schedule
from eingrad.schedules.loops import Assign, Buffer, Pointer, lane, loop
from eingrad.schedules.machine import host

STEPS = 2_000_000


def peak_flops():
    """From independent chains that never leave registers."""
    machine = host()
    builder, lanes = CpuBuilder(Choices(), machine, machine.threads), machine.lanes(FLOAT32)
    chains = [builder.local(FLOAT32, lanes) for _ in range(machine.registers * 3 // 4)]
    data = np.ones((machine.threads, len(chains), lanes), np.float32)
    memory, task, own = (
        Pointer(Buffer(FLOAT32, data.size, "argument")),
        builder.var(machine.threads),
        lane(lanes),
    )
    places = [
        affine.flat_index((task, affine.integer(k), own), data.shape) for k in range(len(chains))
    ]
    pairs = list(zip(chains, places, strict=True))
    step = Assign([chain.store(own, apply(Op.FMA, chain.load(own), 0.5, 0.25)) for chain in chains])
    body = [
        Assign([chain.store(own, memory.load(place)) for chain, place in pairs]),
        *loop(builder.var(STEPS), [step]),
        Assign([memory.store(place, chain.load(own)) for chain, place in pairs]),
    ]
    loops = Schedule(builder.on_all_threads(task, body), 1, 0, "peak")
    module = compile_loops(prim_func(loops, machine), machine)
    kernel, table = LlvmBinary(module, 0, "peak").function, np.array([data.ctypes.data, 0])
    seconds = []
    for _ in range(100):
        start = time.perf_counter()
        kernel(table.ctypes.data)
        seconds.append(time.perf_counter() - start)
    return 2 * data.size * STEPS / min(seconds)


def _least_seconds(f, *arguments):
    program = eg.jit(f)
    return min(timeit.repeat(lambda: program(*arguments), number=1, repeat=20))


def copy_bandwidth(nbytes):
    """Bytes read and written each second, in a copy that touches so many."""

    def copy(target, source):
        target.copy_(source)

    return nbytes / _least_seconds(copy, eg.ones(nbytes // 8), eg.ones(nbytes // 8))


def read_bandwidth():
    """Bytes read each second, from far more memory than any cache holds."""
    return (1 << 30) / _least_seconds(lambda x: x.amax(), eg.ones(1 << 28, dtype="int32"))
