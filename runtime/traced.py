"""A function that has been traced: how to tell whether it fits a call, and how to make that call."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..dsl.dtypes import FLOAT64
from ..dsl.errors import ArgumentError, DeviceError
from ..dsl.expr import collector_paused
from ..dsl.interpreter import interpret
from ..dsl.scalar import Scalar
from ..dsl.values import Input, Value, topological
from ..graph.plan import Computation
from ..schedules import records
from .arguments import Arguments
from .building import Loaded, executable_for
from .cuda.device import CudaDevice
from .devices import CPU, Device
from .executable import Observer
from .floats import Evaluate, RuntimeFloat
from .guards import Guards, is_built_in, same
from .storage import Cell, moving
from .tensor import Tensor, tensor, value_of
from .trace import Trace, escaped, tracing
from .trees import flatten, leaves_of, unflatten

_interpreting: ContextVar[bool] = ContextVar("interpreting", default=False)


@contextmanager
def interpreted() -> Iterator[None]:
    """Run everything on the NumPy interpreter: slow, but with no compiler to wait for or to doubt."""
    token = _interpreting.set(True)
    try:
        yield
    finally:
        _interpreting.reset(token)


@dataclass(eq=False)
class Traced:
    """The computation's inputs are the array arguments, then `captured`, then the floats."""

    computation: Computation
    device: Device
    captured: list[Cell]
    floats: list[Evaluate]
    assumptions: list[tuple[Evaluate, Any]]
    guards: Guards
    result_structure: Any
    result_leaves: list[Any]  # `Tensor`, the class, stands for the next output

    _built: tuple[int, Loaded] | None = field(default=None, init=False)

    @property
    def executable(self) -> Loaded:
        if self._built is None or self._built[0] != records.changes():
            self._built = records.changes(), executable_for(self.computation, self.device)
        return self._built[1]

    @cached_property
    def written(self) -> list[int]:
        """The positions of the inputs that it assigns to."""
        return [
            k
            for k, value in enumerate(self.computation.inputs)
            if value in self.computation.updates
        ]

    def fits(self, arguments: Arguments) -> bool:
        for evaluate, outcome in self.assumptions:
            if not same(evaluate(arguments.floats), outcome):
                return False
        return self.guards.hold()

    def writes_shared_memory(self, arguments: Arguments) -> bool:
        """Whether an argument shares its memory with another input, and either is assigned to."""
        if not self.written:
            return False
        owners = [
            x.cell if isinstance(x, Tensor) else None for x in arguments.arrays
        ] + self.captured
        shared = {
            cell for cell in owners[: len(arguments.arrays)] if cell and owners.count(cell) > 1
        }
        return bool(shared) and any(owners[k] in shared for k in self.written)

    def input_cells(self, arguments: Arguments) -> list[Cell]:
        """All on the program's device."""
        device = self.device
        cells = [
            cell if cell.device is device else cell.on(device)
            for cell in (*arguments.cells, *self.captured)
        ]
        if self.floats:
            numbers = np.array([evaluate(arguments.floats) for evaluate in self.floats], np.float64)
            whole = Cell.holding(numbers, device)
            for k in range(len(numbers)):
                memory = whole.memory[k, ...] if device is CPU else whole.memory
                cells.append(
                    Cell((), FLOAT64, memory, whole.address + k * FLOAT64.itemsize, device)
                )
        return cells

    def rehearsal_cells(self, arguments: Arguments) -> list[Cell]:
        """The inputs, with copies in place of those that a run would change."""
        cells = self.input_cells(arguments)
        for k in self.written:
            cells[k] = cells[k].copy()
        return cells

    @cached_property
    def _assigns_portable(self) -> bool:
        return any(cell.is_portable for cell in self.captured) and bool(self.written)

    def __call__(self, arguments: Arguments) -> Any:
        with moving if self._assigns_portable else nullcontext():
            return self._call(arguments)

    def _call(self, arguments: Arguments) -> Any:
        assigned = [k for k in self.written if k < len(arguments.arrays)]
        for k in assigned:
            if not isinstance(arguments.arrays[k], Tensor):
                raise ArgumentError(
                    f"the function assigns to an argument of type {type(arguments.arrays[k]).__name__}; "
                    "only an eg.Tensor can be changed in place, so pass eg.tensor(data)"
                )
            if arguments.arrays[k].view_:
                arguments.cells[k] = arguments.cells[k].copy()
        cells = self.input_cells(arguments)
        if any(cells[k].is_exported for k in self.written):
            for k, array in enumerate(arguments.arrays):
                cells[k] = cells[k] if isinstance(array, Tensor) else cells[k].copy()
        outputs = iter(self.run(cells))
        for k in assigned:
            if arguments.arrays[k].view_:
                arguments.arrays[k].assign(Tensor(arguments.cells[k]))
        leaves = (Tensor(next(outputs)) if leaf is Tensor else leaf for leaf in self.result_leaves)
        return unflatten(self.result_structure, leaves)

    def run(self, inputs: Sequence[Cell]) -> list[Cell]:
        outputs = [
            Cell.empty(v.shape, v.dtype, self.device, pooled=True) for v in self.computation.outputs
        ]
        if _interpreting.get():
            self._raise_for(_interpret(self.computation, inputs, outputs))
        else:
            self.launch(self.executable, inputs, outputs)
        return outputs

    def launch(
        self,
        executable: Loaded,
        inputs: Sequence[Cell],
        outputs: Sequence[Cell],
        observer: Observer | None = None,
    ) -> None:
        device, checks = self.device, self.computation.checks
        faults = device.faults if checks and isinstance(device, CudaDevice) else None
        if faults:
            inputs = [*inputs, faults.ticket(checks), faults.word]
        self._raise_for(
            executable.run([cell.address for cell in (*inputs, *outputs)], None, observer)
        )
        if faults:
            faults.may_be_set = True

    def _raise_for(self, failed_check: int | None) -> None:
        if failed_check is not None:
            check = self.computation.checks[failed_check]
            raise check.error(check.message, check.origin)


def _interpret(
    computation: Computation, inputs: Sequence[Cell], outputs: Sequence[Cell]
) -> int | None:
    cells = dict(zip(computation.inputs, inputs, strict=True))
    arrays = {value: cell.read() for value, cell in cells.items()}
    results = [result.copy() for result in interpret(computation.roots, arrays)]
    targets = [*outputs, *(cells[old] for old in computation.updates)]
    for number, flag in enumerate(results[len(targets) :]):
        if flag:
            return number
    for target, result in zip(targets, results, strict=False):
        target.write(result)
    return None


@collector_paused()
def trace_call(f: Callable[..., Any], arguments: Arguments) -> Traced:
    """Run `f` on stand-ins for its arguments, and record what it does."""
    trace = Trace(arguments.floats)
    cells = [
        Cell(c.shape, c.dtype, device=c.device, is_portable=c.is_portable) for c in arguments.cells
    ]
    with tracing(trace):
        args, kwargs = unflatten(arguments.structure, _stand_ins(trace, arguments, cells))
        given = [trace.initial[cell] for cell in cells]
        name_arguments(f, args, kwargs)
        for function in (f, *arguments.leaves):
            trace.guards.watch_function(function)
        leaves: list[Any] = []
        structure = flatten(f(*args, **kwargs), leaves)
        leaves = [tensor(leaf) if type(leaf) is RuntimeFloat else leaf for leaf in leaves]
        outputs = [value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        for finish in list(trace.finishers.values()):
            finish()
        if any(isinstance(leaf, Scalar) for leaf in leaves):
            raise escaped("index")
    trace.guards.seal()

    updates: dict[Value, Value] = {
        old: new for cell, old in trace.initial.items() if (new := trace.latest[cell]) is not old
    }
    computation = Computation((), outputs, updates, trace.checks)
    needed = {value for value in topological(computation.roots) if isinstance(value, Input)} | set(
        updates
    )
    captured = {
        cell: value
        for cell, value in trace.initial.items()
        if value in needed and cell.memory is not None
    }
    floats = {value: evaluate for value, evaluate in trace.float_inputs.values() if value in needed}
    inputs = [*given, *captured.values(), *floats]
    if not needed.issubset(inputs):
        raise escaped("tensor")
    _require_one_device(trace, needed)
    return Traced(
        Computation(inputs, outputs, updates, trace.checks),
        trace.device,
        list(captured),
        list(floats.values()),
        trace.assumptions,
        trace.guards,
        structure,
        [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves],
    )


def _require_one_device(trace: Trace, needed: set[Value]) -> None:
    for cell, value in trace.initial.items():
        # As in PyTorch, a single number on the CPU may be read anywhere.
        is_number = cell.device is CPU and not cell.shape and trace.latest[cell] is value
        if (
            value in needed
            and cell.device is not trace.device
            and not (cell.is_portable or is_number)
        ):
            what = repr(value.name) if value.name else "a tensor"
            raise DeviceError(
                f"{what} of shape {cell.shape} is on {cell.device.name}, but the rest of this program is on "
                f"{trace.device.name}; move it with .to({trace.device.name!r}), and move a model "
                "before you make its optimizer",
                value.origin,
            )


def _stand_ins(trace: Trace, arguments: Arguments, cells: Sequence[Cell]) -> Iterator[Any]:
    remaining, floats = iter(cells), 0
    for leaf, kind in zip(arguments.leaves, arguments.kinds, strict=True):
        if kind is float:
            yield trace.float_from(floats, operator.itemgetter(floats))
            floats += 1
        elif isinstance(kind, tuple) and kind[0] is Tensor:
            trace.read(cell := next(remaining))
            yield Tensor(cell)
        else:
            yield leaf


def name_arguments(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Give the values of arguments the names of their parameters, for messages and printouts."""
    code = getattr(inspect.unwrap(f), "__code__", None)
    names = code.co_varnames[inspect.ismethod(f) : code.co_argcount] if code else ()
    for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
        for leaf in leaves_of(argument):
            value = None
            if isinstance(leaf, Tensor):
                value = value_of(leaf)
            elif type(leaf) is RuntimeFloat and leaf.as_element().expr.op == "read":
                value = leaf.as_element().expr.value
            # Our own operators call everything "input", which says nothing about an intermediate.
            if value and not value.name and (isinstance(value, Input) or not is_built_in(f)):
                value.name = name


def run_at_once(f: Callable[[], Any]) -> Any:
    """Trace `f`, compile it unless its graph has been seen before, and run it."""
    arguments = Arguments((), {})
    return trace_call(f, arguments)(arguments)
