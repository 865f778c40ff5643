"""Makes a call of a compiled program: from arguments to addresses, and from outputs to results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...base.errors import ArgumentError, NotFiniteError
from ...base.resources import require_memory
from ...dsl.ir.dtypes import FLOAT64, DType
from ...dsl.ir.values import Check, Shape
from ...runtime.cuda import dlpack
from ...runtime.cuda.device import CudaDevice
from ...runtime.devices import CPU, Device, arena_growth
from ...runtime.executable import Executable, Observer
from ...runtime.storage import Cell, is_on_gpu, moving
from ..floats import Evaluate
from ..running import nan, overlaps
from ..tensor import Tensor
from ..trees import unflatten
from .arguments import Arguments


@dataclass(eq=False)
class EntryPoint:
    """The program's inputs are the array arguments, then `captured`, then the floats."""

    device: Device
    captured: list[Cell]
    floats: list[Evaluate]
    written: list[int] = field(init=False)  # the positions of the inputs that it assigns to
    outputs: list[tuple[Shape, DType]] = field(init=False)
    checks: Sequence[Check] = field(init=False)
    result_structure: Any
    result_leaves: list[Any]  # `Tensor`, the class, stands for the next output
    _: KW_ONLY
    # For each array input, when it is first written and when it is last read, if ever.
    accesses: Sequence[tuple[int | None, int | None]] = ()
    differentiated: Sequence[int] = ()  # the inputs that a gradient is taken for
    unreached: Sequence[int] = ()  # the outputs that are gradients of what the loss did not use

    @property
    def executable(self) -> Executable:
        raise NotImplementedError

    def input_backings(self, arguments: Arguments) -> list[Cell]:
        """All on the program's device."""
        device = self.device
        backings = [
            backing if backing.device is device else backing.on(device)
            for backing in (*arguments.backings, *(arguments.captured or self.captured))
        ]
        if self.floats:
            numbers = np.array([evaluate(arguments.floats) for evaluate in self.floats], np.float64)
            whole = Cell.holding(numbers, device)
            for k in range(len(numbers)):
                memory = whole.memory[k, ...] if device is CPU else whole.memory
                backings.append(
                    Cell((), FLOAT64, memory, whole.address + k * FLOAT64.itemsize, device)
                )
        return backings

    def with_state_copied(self, inputs: Sequence[Cell]) -> list[Cell]:
        """The inputs, with copies in place of those that a run would change."""
        backings = list(inputs)
        for k in self.written:
            backings[k] = backings[k].copy()
        return backings

    @cached_property
    def _assigns_portable(self) -> bool:
        return any(backing.follows_program for backing in self.captured) and bool(self.written)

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
                arguments.backings[k] = arguments.backings[k].copy()
        backings = self.input_backings(arguments)
        owners: list[Any] = (
            [*arguments.arrays, *backings[len(arguments.arrays) :]] if self.written else []
        )
        written = [owners[k].backing if k in assigned else owners[k] for k in self.written]
        if any(backing.is_exported for backing in written):
            for k in overlaps.to_copy(owners, self.written, self.accesses):
                backings[k] = backings[k].copy()
        outputs = self.run(backings)
        if isinstance(self.device, CudaDevice):
            for array in arguments.arrays:
                if not isinstance(array, Tensor) and is_on_gpu(array):
                    dlpack.give_back(array, self.device)
        for backing in written:
            backing.is_unreached = False
        for k in self.unreached:
            outputs[k].is_unreached = True
        for k in assigned:
            if arguments.arrays[k].view_:
                arguments.arrays[k].assign(Tensor(arguments.backings[k]))
        results, leaves = iter(outputs), self._finish(arguments, outputs)
        return unflatten(
            self.result_structure, (Tensor(next(results)) if x is Tensor else x for x in leaves)
        )

    def _finish(self, arguments: Arguments, outputs: list[Cell]) -> Iterable[Any]:
        """Do whatever else a call does once the program has run, and give its `result_leaves`."""
        return self.result_leaves

    def new_outputs(self) -> list[Cell]:
        return [Cell.empty(shape, dtype, self.device, pooled=True) for shape, dtype in self.outputs]

    @cached_property
    def _output_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.outputs)

    def run(self, inputs: Sequence[Cell]) -> list[Cell]:
        if not nan.is_detecting.get():
            return self._compute(inputs)
        # On copies of the state, which take its place only if all is well.
        copies = self.with_state_copied(inputs)
        outputs = self._compute(copies)
        if any(
            nan.has_nan(backing.read())
            for backing in (*outputs, *(copies[k] for k in self.written))
        ):
            raise self._nan_error(inputs)
        for k in self.written:
            self.device.copy(inputs[k].address, copies[k].address, copies[k].nbytes)
        return outputs

    def _nan_error(self, inputs: Sequence[Cell]) -> NotFiniteError:
        return NotFiniteError(
            "this program made a NaN; run its source to find out which operator did"
        )

    def _compute(self, inputs: Sequence[Cell]) -> list[Cell]:
        executable = self.executable
        if self.device is CPU:
            require_memory(
                self._output_bytes + arena_growth(executable.compiled.launch_list.arena_bytes),
                "this program",
            )
        outputs = self.new_outputs()
        self.launch(executable, inputs, outputs)
        return outputs

    def launch(
        self,
        executable: Executable,
        inputs: Sequence[Cell],
        outputs: Sequence[Cell],
        observer: Observer | None = None,
    ) -> None:
        device, checks = self.device, self.checks
        faults = device.faults if checks and isinstance(device, CudaDevice) else None
        if faults:
            inputs = [*inputs, faults.ticket(checks), faults.word]
        self._raise_for(
            executable.run([backing.address for backing in (*inputs, *outputs)], None, observer)
        )
        if faults:
            faults.may_be_set = True

    def _raise_for(self, failed_check: int | None) -> None:
        if failed_check is not None:
            check = self.checks[failed_check]
            raise check.error(check.message, check.origin)
