"""`Program`: a function compiled for one signature, open to inspection."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx

from ..base.errors import ArgumentError, DeviceError, ShapeError
from ..base.origin import Origin
from ..codegen.backend import Binary
from ..codegen.backends import backend_for, machine_for
from ..codegen.cache import Request, as_built, compiled
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.lengths import SizeNeeded
from ..dsl.ir.printing import Printer
from ..dsl.ir.values import Computed
from ..graph.drawing import draw
from ..graph.planning.plan import Plan
from ..runtime.building import compile_plan, plan_for
from ..runtime.executable import Executable
from ..runtime.launch_list import requests_for
from ..runtime.pins import schedule_of
from ..schedules import records
from ..schedules.machine import Machine
from ..schedules.pinning import Schedule
from ..schedules.records import DEFAULT, winners
from . import saving, tvm_export
from .autocast import half_type
from .calls.arguments import Arguments
from .calls.specialization import Specialization


@dataclass(frozen=True)
class CompiledKernel:
    """Describes one launch of a program. Launches with equal keys run the same code.

    >>> (kernel,) = eg.jit(lambda x: x * 2).compile(eg.ones(3)).kernels
    >>> kernel.name, kernel.family, kernel.tuned
    ('mul', 'elementwise', False)
    """

    request: Request
    binary: Binary

    @property
    def kernel(self) -> Kernel:
        return self.request.kernel

    @property
    def tuned(self) -> bool:
        """Whether a tuning record chose its schedule."""
        return self.request.variant != DEFAULT and not self.request.is_pinned

    @property
    def schedule(self) -> Schedule:
        """Its decisions, to print, or to change and pin."""
        return schedule_of(self.request)

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def key(self) -> str:
        return self.kernel.key

    @property
    def family(self) -> str:
        return self.binary.family

    @property
    def origin(self) -> Origin:
        return self.kernel.origin

    @property
    def stages(self) -> tuple[Computed, ...]:
        return self.kernel.stages

    def source(self) -> str:
        """Give its LLVM IR, or its CUDA source."""
        return self._with_source().source()

    def _with_source(self) -> Binary:
        return self.binary if self.binary.has_source else compiled(self.request)

    def __repr__(self) -> str:
        shapes = ", ".join(str(list(output.shape)) for output in self.kernel.outputs)
        return f"<{self.family} kernel {self.name} -> {shapes}>"


class _Build:
    """A program's kernels, under the tuning records of one moment."""

    def __init__(self, traced: Specialization, machine: Machine) -> None:
        self._device, self.moment, variants = traced.device, records.changes(), winners(machine)
        try:
            self.plan = plan_for(traced.computation, machine, variants)
        except SizeNeeded as needed:
            raise ShapeError(
                "this program can only be compiled for exact sizes, with no ranges"
            ) from needed
        self.compiled = compile_plan(self.plan, machine, variants)
        requests = map(as_built, requests_for(self.plan, machine, variants))
        self.kernels = list(map(CompiledKernel, requests, self.compiled.binaries))

    @cached_property
    def executable(self) -> Executable:
        return self._device.load(self.compiled)

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        printer = Printer(self.plan.computation.inputs)
        kernel_of = {stage: k for k, kernel in enumerate(self.kernels) for stage in kernel.stages}
        graph: nx.DiGraph[str] = nx.DiGraph()
        for value in self.plan.graph:
            graph.add_node(
                printer.name(value),
                shape=value.shape,
                dtype=str(value.dtype),
                equation="\n".join(printer.lines([value])),
                operator=value.origin.label,
                kernel=kernel_of.get(value) if isinstance(value, Computed) else None,
            )
        graph.add_edges_from((printer.name(a), printer.name(b)) for a, b in self.plan.graph.edges)
        return graph


class Program:
    """A function that `f.compile(*args)` has compiled, to call with such arguments or to look into.

    What it runs, shows and saves is the same code. After tuning, that is the new code.

    >>> program = eg.jit(lambda x: x * 2).compile(eg.ones(3))
    >>> program(eg.tensor([1.0, 2.0, 3.0])).tolist()
    [2.0, 4.0, 6.0]
    >>> program.kernels
    [<elementwise kernel mul -> [3]>]
    """

    def __init__(self, traced: Specialization, arguments: Arguments, target: Any = None) -> None:
        self._traced, self._arguments = traced, arguments
        self.machine = traced.device.machine if target is None else machine_for(target)
        self._autocast = half_type.get()
        self._latest = _Build(traced, self.machine)

    @property
    def _build(self) -> _Build:
        if self._latest.moment != records.changes():
            self._latest = _Build(self._traced, self.machine)
        return self._latest

    @property
    def plan(self) -> Plan:
        """The order of its kernels, and where each value is kept."""
        return self._build.plan

    @property
    def kernels(self) -> list[CompiledKernel]:
        """Its launches in order. Those inside a scan appear once."""
        return self._build.kernels

    @property
    def memory_bytes(self) -> int:
        """The memory that a call needs besides its inputs and outputs."""
        return self._build.compiled.launch_list.arena_bytes

    @property
    def graph(self) -> nx.DiGraph[str]:
        """The stages after simplification, by name, with an edge from each operand to its reader.

        A node has the attributes `shape`, `dtype`, `equation`, `operator` and `kernel` (its place
        in `kernels`, or None).

        >>> program = eg.jit(lambda x: x * 2).compile(eg.ones(3))
        >>> [kernel for _, kernel in program.graph.nodes(data="kernel")]
        [None, 0]
        """
        return self._build.graph

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of `graph`, as PNG, SVG or PDF.

        >>> eg.jit(lambda x: x * 2).compile(eg.ones(3)).draw("graph.svg")
        """
        draw(self.graph, path)

    def source(self) -> str:
        """Give each distinct kernel as LLVM IR, or for a GPU as one file that nvcc compiles as it is.

        >>> program = eg.jit(lambda x: x * 2).compile(eg.ones(3))
        >>> "fmul" in program.source()
        True
        """
        distinct = {kernel.binary: kernel for kernel in self.kernels}.values()
        return backend_for(self.machine).listing([(k.name, k._with_source()) for k in distinct])

    def save(self, path: str | os.PathLike[str], model: Any = None) -> None:
        """Write its code, and the present values of all the state that it uses, for `eg.load`.

        Given the model, the loaded program has a `state_dict` with that one's names.

        >>> eg.jit(lambda x: x * 2).compile(eg.ones(3)).save("double.safetensors")
        """
        self._require_current(self._arguments)
        traced = self._traced.self_contained()
        build = self._build if traced is self._traced else _Build(traced, self.machine)
        named = {} if model is None else model.state_dict(keep_vars=True)
        saving.save(
            path, traced, self._arguments, build.compiled, self.machine, named, self._autocast
        )

    def _require_current(self, arguments: Arguments) -> None:
        traced = self._traced
        if not traced.effects.is_repeatable:
            raise ArgumentError(
                "this function stores or returns a new Python object at each call, which only a trace can "
                "make; call the function itself"
            )
        if not traced.fits(arguments):
            raise ArgumentError(
                "a module, variable or float that selected this program has changed, or its "
                "arguments share memory in another way; compile it again"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.machine != self._traced.device.machine:
            raise DeviceError(
                f"this program is for {self.machine.name}, and its tensors are on "
                f"{self._traced.device.machine.name}; it can only be inspected"
            )
        arguments = Arguments(args, kwargs)
        sizing, given = self._traced.sizing, self._arguments
        if not (
            arguments.form == given.form and sizing.values_for(arguments.numbers)
            if sizing
            else arguments.signature == given.signature
        ):
            raise ArgumentError(
                "these arguments differ in shape or type from those that the program was compiled for"
            )
        self._require_current(arguments)
        self._traced.runner.executable = self._build.executable
        return self._traced(arguments)

    def __repr__(self) -> str:
        distinct = len({kernel.key for kernel in self.kernels})
        return (
            f"<Program for {self.machine.name}: {len(self.kernels)} kernels, {distinct} distinct>"
        )

    def ir_module(self) -> Any:
        """Give its kernels as a `tvm.IRModule`, with a function `main` that runs them.

        `main` takes TVM tensors: the array arguments, the `captured_values`, and then the outputs.

        >>> import tvm
        >>> program = eg.jit(lambda x: x * 2).compile(eg.ones(3))
        >>> main = tvm.compile(program.ir_module(), program.machine.tvm_target())["main"]
        >>> main(tvm.runtime.tensor(eg.ones(3).numpy()), y := tvm.runtime.empty((3,)))
        >>> y.numpy().tolist()
        [2.0, 2.0, 2.0]
        """
        self._require_current(self._arguments)
        return tvm_export.ir_module(self._traced, self._arguments, self.machine)

    def captured_values(self) -> dict[str, Any]:
        """Copy what `main` takes after the arguments, by name and in order: state, and then floats.

        >>> w = eg.ones(2)
        >>> eg.jit(lambda x, scale: x * w * scale).compile(eg.ones(2), 0.5).captured_values()
        {'state0': array([1., 1.], dtype=float32), 'float_argument0': array(0.5)}
        """
        self._require_current(self._arguments)
        return tvm_export.captured_values(self._traced, self._arguments)

    def export_library(self, path: str | os.PathLike[str]) -> None:
        """Write `ir_module` as a shared library for TVM's runtime. Linking needs a C++ compiler.

        The `captured_values` go beside it, in a file with the suffix `.params`.

        >>> eg.jit(lambda x: x * 2).compile(eg.ones(3)).export_library("double.so")
        """
        self._require_current(self._arguments)
        tvm_export.export_library(self._traced, self._arguments, self.machine, path)

    def export_database(self, folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Add its kernels' records from the stock space to a `JSONDatabase` of MetaSchedule's.

        Returns the workload to query for each kernel that has such records, by the kernel's `key`.

        >>> eg.jit(lambda x: x * 2).compile(eg.ones(3)).export_database("database")  # never tuned
        {}
        """
        return tvm_export.export_database([k.kernel for k in self.kernels], self.machine, folder)
