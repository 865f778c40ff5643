"""A plan as a TVM module. Its `main` does in TIR what `HostLauncher` does in Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import tvm
from tvm import tirx

from ..codegen.backends import backend_for
from ..codegen.shielding import shielded
from ..codegen.tir import Tir, index, pointer_type, sequence
from ..dsl.ir.values import Check
from ..graph.planning.memory import aligned
from ..graph.planning.plan import Plan
from ..schedules.machine import Machine
from .executable import POINTER
from .launch_list import LaunchList, ScanLaunches, requests_for

_HOST = (1, 0)  # DLPack's kind of device, and its number
_BYTES = (1, 8)  # DLPack's code and bits of uint8


def ir_module(plan: Plan, machine: Machine, names: Sequence[str]) -> Tir:
    """`names` has one for each input and each output, which are `main`'s parameters."""
    backend, requests = backend_for(machine), requests_for(plan, machine, {})
    callees: dict[str, Tir] = {}
    functions, workspaces = {}, {}
    for request in requests:
        if (key := request.key) not in callees:
            callees[key] = tvm.ir.GlobalVar(f"kernel{len(callees)}")
            function, workspaces[key] = backend.exported_function(
                request.code, dict(request.aliases)
            )
            functions[callees[key]] = function.with_attr("eingrad.name", request.kernel.name)
    launch_list = LaunchList.of(plan, [workspaces[request.key] for request in requests])
    computation = plan.computation
    parameters = [
        tirx.decl_buffer(tuple(map(index, value.shape)), str(value.dtype), name, layout=None)
        for name, value in zip(names, (*computation.inputs, *computation.outputs), strict=True)
    ]
    main = _Main(launch_list, [callees[request.key] for request in requests])
    body = main.body(parameters, computation.checks)
    entry = tirx.PrimFunc(parameters, shielded(body)).with_attr("global_symbol", "main")
    return tvm.IRModule({**functions, tvm.ir.GlobalVar("main"): entry})


def _address(pointer: Tir) -> Tir:
    """`memmove` returns its first argument. TVM's passes fail on a pointer's `reinterpret` as a number."""
    return tirx.call_extern("int64", "memmove", pointer, pointer, index(0))


def _pointer(address: Tir, dtype: str = "uint8") -> Tir:
    return tirx.call_intrin(pointer_type(dtype), "tirx.reinterpret", tirx.Cast("uint64", address))


def _copy(to: Tir, source: Tir, size: int) -> Tir:
    arguments = _pointer(to), _pointer(source), index(size)
    return tirx.Evaluate(tirx.call_extern("int64", "memmove", *arguments))


def _most_entries(launch_list: LaunchList) -> int:
    counts = (
        count if isinstance(task, int) else _most_entries(task.body)
        for _, count, task in launch_list.jobs
    )
    return max(counts, default=1)


class _Main:
    """One allocation holds the arena, and after it the table for the kernel that runs next."""

    def __init__(self, launch_list: LaunchList, kernels: Sequence[Tir]) -> None:
        self._launch_list, self._kernels = launch_list, kernels
        self._memory = tirx.Var("memory", pointer_type("uint8"))
        self._arena, self._entries = tirx.Var("arena", "int64"), _most_entries(launch_list)
        self._table = tirx.decl_buffer((index(self._entries),), "int64", "table", layout=None)
        self._table_address = self._arena + index(aligned(launch_list.arena_bytes))

    def body(self, parameters: Sequence[Tir], checks: Sequence[Check]) -> Tir:
        size = aligned(self._launch_list.arena_bytes) + POINTER * self._entries
        allocation = tirx.call_intrin(
            self._memory.ty,
            "tirx.TVMBackendAllocWorkspace",
            *_HOST,
            tirx.IntImm("uint64", size),
            *_BYTES,
        )
        arrays = [*(tirx.Var(f"{x.name}_address", "int64") for x in parameters), self._arena]
        pointers = [*(x.data for x in parameters), self._memory]
        return sequence(
            [
                tirx.Bind(self._memory, allocation),
                *map(tirx.Bind, arrays, map(_address, pointers)),
                _assertion(self._arena != index(0), "MemoryError", f"cannot allocate {size} bytes"),
                tirx.DeclBuffer(self._table, data=_pointer(self._table_address, "int64")),
                *self._run(self._launch_list, arrays, checks),
                self._release(),
            ]
        )

    def _release(self) -> Tir:
        return tirx.Evaluate(tirx.TVMBackendFreeWorkspace(*_HOST, self._memory))

    def _run(
        self, launches: LaunchList, arrays: Sequence[Tir], checks: Sequence[Check]
    ) -> list[Tir]:
        table = [arrays[array] + index(offset) for array, offset in launches.entries]
        jobs = [
            self._launch(task, table[first : first + count])
            if isinstance(task, int)
            else self._scan(task, table[first : first + count])
            for first, count, task in launches.jobs
        ]
        tests = [self._test(table[k], c) for k, c in zip(launches.flags, checks, strict=True)]
        copies = [_copy(table[k], table[k + 1], size) for k, size in launches.copies]
        return [*jobs[: launches.checked_after], *tests, *jobs[launches.checked_after :], *copies]

    def _launch(self, kernel: int, entries: Sequence[Tir]) -> Tir:
        stores = [tirx.BufferStore(self._table, x, [index(k)]) for k, x in enumerate(entries)]
        call = tirx.call_intrin("int32", self._kernels[kernel], self._table_address)
        status = tirx.Var("status", "int32")
        test = self._fail_if(status != 0, "RuntimeError", "a kernel's parallel loop failed")
        return sequence([*stores, tirx.Bind(status, call), test])

    def _fail_if(self, condition: Tir, kind: str, message: str) -> Tir:
        failure = [self._release(), _assertion(tirx.const(False), kind, message)]
        return tirx.IfThenElse(condition, sequence(failure), None)

    def _test(self, address: Tir, check: Check) -> Tir:
        flag = tirx.decl_buffer((index(1),), "uint8", "flag", layout=None)
        has_failed = tirx.NE(tirx.BufferLoad(flag, [index(0)]), tirx.IntImm("uint8", 0))
        # TVM's callers know errors by the names of Python's own.
        kind = next(c for c in check.error.__mro__ if c.__module__ == "builtins")
        test = self._fail_if(has_failed, kind.__name__, check.message)
        return sequence([tirx.DeclBuffer(flag, data=_pointer(address)), test])

    def _scan(self, scan: ScanLaunches, entries: Sequence[Tir]) -> Tir:
        """The carries go back and forth between two buffers."""
        workspace, count = entries[-1], len(scan.carry_bytes)
        *starts, _ = accumulate(scan.carry_bytes, initial=scan.body.arena_bytes)

        def written_by(turn: Tir) -> list[Tir]:
            side = tirx.truncmod(turn, index(2)) * index(sum(scan.carry_bytes))
            return [workspace + side + index(start) for start in starts]

        def read_by(turn: Tir) -> list[Tir]:
            pairs = zip(entries[:count], written_by(turn + index(1)), strict=True)
            return [tirx.Select(tirx.EQ(turn, index(0)), *pair) for pair in pairs]

        turn = tirx.Var("turn", "int64")
        step = index(scan.length - 1) - turn if scan.reverse else turn
        slices = [entries[k] + step * index(size) for k, size in enumerate(scan.slice_bytes, count)]
        shared = entries[count + len(slices) : scan.inputs]
        rows = [entries[k] + step * index(size) for k, size in scan.stacks]
        arrays = [*read_by(turn), *slices, *shared, *written_by(turn), *rows, workspace]
        body = sequence(self._run(scan.body, arrays, ()))
        loop = tirx.For(turn, index(0), index(scan.length), tirx.ForKind.SERIAL, body)
        last = read_by(index(scan.length))
        return sequence([loop, *(_copy(entries[k], last[c], size) for c, k, size in scan.last)])


def _assertion(condition: Tir, kind: str, message: str) -> Tir:
    # The condition comes first, though the signature in Python says otherwise.
    return tirx.AssertStmt(condition, tvm.ir.StringImm(kind), [tvm.ir.StringImm(message)])


def write_library(module: Tir, machine: Machine, path: Path) -> None:
    tvm.compile(module, backend_for(machine).exported_target()).export_library(str(path))


def packed_parameters(arrays: Mapping[str, Tir]) -> bytes:
    """In TVM's own format, which its runtime reads."""
    return bytes(tvm.runtime.save_param_dict(dict(arrays)))
