"""Runs a program on the memory behind tensors: compiled, interpreted, or on the lookout for NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from ...base.contexts import set_to
from ...base.errors import NotFiniteError, OutOfMemoryError
from ...dsl.ir.dtypes import DType
from ...dsl.ir.interpreter import interpret
from ...dsl.ir.lengths import capacities
from ...dsl.ir.values import Check, Shape
from ...graph.computation import Computation
from ...runtime.building import executable_for, plan_for
from ...runtime.device import Device, DeviceArray
from ...runtime.executable import Executable, Observer
from ...schedules import records
from ..backing import Backing, moving
from . import first_calls, nan, overlaps
from .memory_report import largest_tensors
from .overlaps import Access
from .ragged import Sized, bytes_of, ragged_among, with_room

_follows_program, _is_exported = attrgetter("follows_program"), attrgetter("is_exported")
_is_saved = attrgetter("saved")
_interpreting: ContextVar[bool] = ContextVar("interpreting", default=False)


def is_compiled_only() -> bool:
    """Whether a run is nothing but compiled code, and so has no use for exact shapes."""
    return not (_interpreting.get() or nan.is_detecting.get())


@contextmanager
def interpreted() -> Iterator[None]:
    """Inside, run everything on the NumPy interpreter: slow, but with no compiler to wait for or to doubt.

    >>> with eg.interpreted():
    ...     eg.arange(4.0).sum()
    tensor(6.)
    """
    with set_to(_interpreting, True):
        yield


@dataclass(eq=False)
class Runner:
    """Runs compiled code whose inputs are some arrays, and then some Python floats."""

    device: Device
    written: list[int]  # the positions of the inputs that it assigns to, in order
    outputs: list[tuple[Shape, DType]]
    checks: Sequence[Check]
    accesses: Sequence[Access]  # for each array among the inputs
    symbols: int = 0  # how many sizes follow the floats. They become one more input.
    ragged: Mapping[int, int] = field(default_factory=dict)  # those inputs' room, by position

    @property
    def executable(self) -> Executable:
        raise NotImplementedError

    def arrays_for(self, inputs: Sequence[Backing], floats: Sequence[Any]) -> list[DeviceArray]:
        """Bring all the inputs to the program's device."""
        device = self.device
        arrays = [a if (a := x.memory) and a.device is device else x.on(device) for x in inputs]
        if count := len(floats) - self.symbols:
            whole = DeviceArray.holding(np.array(floats[:count], np.float64), device)
            arrays += [whole.part(k, ()) for k in range(count)]
        if self.symbols:
            arrays.append(self._sized(tuple(floats[count:])).sizes)
        return arrays

    def call(
        self, inputs: Sequence[Backing], floats: Sequence[float], sources: Sequence[Any]
    ) -> list[DeviceArray]:
        """Run on tensors' memory, minding those that it writes, which may move or be shared.

        An input may be a copy, so `sources` has the backing or foreign array that each came from.
        """
        if not self.written:
            return self._run_sized(self.arrays_for(inputs, floats), floats)
        written = [sources[k] for k in self.written]
        for backing in filter(_is_saved, written):
            backing.take_back()
        with moving if any(map(_follows_program, written)) else nullcontext():
            arrays = self.arrays_for(inputs, floats)
            if any(map(_is_exported, written)):
                for k in overlaps.to_copy(sources, self.written, self.accesses):
                    arrays[k] = arrays[k].copy()
            outputs = self._run_sized(arrays, floats)
        for backing in written:
            backing.is_unreached = False
        return outputs

    def _run_sized(self, inputs: list[DeviceArray], floats: Sequence[Any]) -> list[DeviceArray]:
        if not self.symbols:
            return self.run(inputs)
        executable, device = self.executable, self.device
        _, layouts, nbytes = self._sized(tuple(floats[-self.symbols :]))
        device.require_room(executable, nbytes)
        outputs = [DeviceArray.empty(shape, dtype, device, True) for shape, dtype in layouts]
        room = self.room_for(executable, count := len(inputs))
        arrays, roomy = [*inputs, *outputs], [*inputs, *outputs]
        for k, elements in room.items():
            roomy[k] = with_room(arrays[k], elements)
            if k < count:
                roomy[k].copy_from(arrays[k])
        self.launch(executable, roomy[:count], roomy[count:])
        for k in room:
            if k >= count or k in self.written:
                arrays[k].copy_from(roomy[k])
        return outputs

    def room_for(self, executable: Executable, inputs: int) -> dict[int, int]:
        """The elements that kernels may touch of each array, where that is more than it has.

        The arrays are numbered with so many inputs first, and then the outputs.
        """
        launches = executable.compiled.launch_list
        if len(launches.fitted) == len(self.ragged) + len(self._ragged_outputs):
            return {}
        ragged = (*self.ragged.items(), *((inputs + k, n) for k, n in self._ragged_outputs.items()))
        return {k: elements for k, elements in ragged if k not in launches.fitted}

    @cached_property
    def _ragged_outputs(self) -> Mapping[int, int]:
        return ragged_among([shape for shape, _ in self.outputs])

    @cached_property
    def _sized(self) -> Callable[[tuple[int, ...]], Sized]:
        return lru_cache(maxsize=1024)(partial(Sized.of, self.outputs, self.device))

    def with_state_copied(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Return the inputs, with copies in place of those that a run would change."""
        arrays = list(inputs)
        for k in self.written:
            arrays[k] = arrays[k].copy()
        return arrays

    def new_outputs(self) -> list[DeviceArray]:
        device = self.device
        return [DeviceArray.empty(shape, dtype, device, True) for shape, dtype in self.outputs]

    def run(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Run on arrays that are on the device, and return new outputs."""
        if not nan.is_detecting.get():
            return self._compute(inputs)
        # On copies of the state, which take its place only if all is well.
        copies = self.with_state_copied(inputs)
        outputs = self._compute(copies)
        if any(nan.has_nan(x.read()) for x in (*outputs, *(copies[k] for k in self.written))):
            raise self._nan_error(inputs)
        for k in self.written:
            inputs[k].copy_from(copies[k])
        return outputs

    def _nan_error(self, inputs: Sequence[DeviceArray]) -> NotFiniteError:
        return NotFiniteError(
            "this program made a NaN; run its source to find out which operator did"
        )

    @cached_property
    def _output_bytes(self) -> int:
        return bytes_of([(capacities(shape), dtype) for shape, dtype in self.outputs])

    def _compute(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        executable = self.executable
        self.device.require_room(executable, self._output_bytes)
        outputs = self.new_outputs()
        self.launch(executable, inputs, outputs)
        return outputs

    def launch(
        self,
        executable: Executable,
        inputs: Sequence[DeviceArray],
        outputs: Sequence[DeviceArray],
        observer: Observer | None = None,
    ) -> None:
        """Run some build of this program, into outputs that exist already."""
        given, made = ([array.address for array in arrays] for arrays in (inputs, outputs))
        self._raise_for(self.device.launch(executable, given, made, self.checks, observer))

    def _raise_for(self, failed: int | None) -> None:
        if failed is not None:
            raise _error_of(self.checks[failed])


class GraphRunner(Runner):
    """A runner that has the program's graph, which it compiles at the first run, or interprets."""

    starts_interpreted = False  # if it is small

    def __init__(
        self, computation: Computation, device: Device, accesses: Sequence[Access]
    ) -> None:
        written = [k for k, value in enumerate(computation.inputs) if value in computation.updates]
        outputs = [(value.shape, value.dtype) for value in computation.outputs]
        super().__init__(device, written, outputs, computation.checks, accesses)
        if sizes := computation.sizes:
            self.symbols = len(sizes.symbols)
            self.ragged = ragged_among([value.shape for value in computation.inputs])
        self.computation = computation
        self._built: tuple[int, Executable] | None = None

    @property
    def executable(self) -> Executable:
        """The code, which is built again when the tuning records change."""
        if self._built is None or self._built[0] != records.changes():
            self._built = records.changes(), executable_for(self.computation, self.device)
        return self._built[1]

    @executable.setter
    def executable(self, executable: Executable) -> None:
        self._built = records.changes(), executable

    @property
    def arena_bytes(self) -> int:
        """Zero until it has been compiled."""
        return self._built[1].compiled.launch_list.arena_bytes if self._built else 0

    @property
    def array_bytes(self) -> int:
        """The most that its results take, and the inputs whose sizes change."""
        inputs = self.computation.inputs
        return self._output_bytes + sum(inputs[k].nbytes for k in self.ragged)

    @cached_property
    def kernel_count(self) -> int:
        return len(set(map(id, self.executable.compiled.binaries)))

    def run_at(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Run on memory that is another library's, given by its addresses, or 0 for an unused input."""
        device = self.device
        if self.symbols or is_compiled_only():
            self._raise_for(device.launch(self.executable, inputs, outputs, self.checks, None))
            return
        copies = [DeviceArray.empty(x.shape, x.dtype, device) for x in self.computation.inputs]
        for at, copy in zip(inputs, copies, strict=True):
            device.copy(copy.address, at, copy.nbytes if at else 0)
        results = [*self.run(copies), *(copies[k] for k in self.written)]
        for at, result in zip((*outputs, *(inputs[k] for k in self.written)), results, strict=True):
            device.copy(at, result.address, result.nbytes)

    def _nan_error(self, inputs: Sequence[DeviceArray]) -> NotFiniteError:
        return nan.error_for(self.computation, [array.read() for array in inputs])

    def _is_early(self) -> bool:
        self.starts_interpreted = self.device.is_host and first_calls.is_early(self.computation)
        return self.starts_interpreted

    def _compute(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        is_early = self.starts_interpreted and self._is_early()
        if not (is_early or _interpreting.get()):
            try:
                return super()._compute(inputs)
            except OutOfMemoryError as error:
                plan = plan_for(self.computation, self.device.machine, {})
                advice = "eg.checkpoint keeps fewer of them for the backward pass"
                is_training = any(value.may_recompute for value in plan.storage)
                lines = [error.message, largest_tensors(plan), *[advice] * is_training]
                raise OutOfMemoryError("\n".join(lines), error.origin) from None
        computation, outputs = self.computation, self.new_outputs()
        arrays = dict(zip(computation.inputs, inputs, strict=True))
        given = {value: array.read() for value, array in arrays.items()}
        results = [result.copy() for result in interpret(computation.roots, given)]
        targets = [*outputs, *(arrays[old] for old in computation.updates)]
        for check, has_failed in zip(self.checks, results[len(targets) :], strict=True):
            if has_failed:
                raise _error_of(check)
        for target, result in zip(targets, results, strict=False):
            target.write(result)
        return outputs


def _error_of(check: Check) -> Exception:
    return check.error(check.message, check.origin)
