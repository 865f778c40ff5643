"""One kind of call of a program on PyTorch's tensors, with all worked out that is the same each time."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..base.errors import DeviceError, GradientError
from ..dsl.ir.lengths import capacities, evaluated, is_ragged
from ..dsl.ir.values import Value, topological
from ..runtime.cpu import borrow_threads
from ..runtime.device import DeviceArray
from ..tracing.calls.arguments import Arguments
from ..tracing.calls.specialization import Specialization
from ..tracing.running.halved import HalvedRunner
from ..tracing.running.runner import GraphRunner
from ..tracing.tape import Saved
from .memory import allocator, readable, trimmed, with_room
from .private import EXTENSION
from .streams import in_stream_order, is_capturing

# Of PyTorch's stable interface for C.
_PARALLEL_FOR = ctypes.cast(ctypes.CDLL(EXTENSION).torch_parallel_for, ctypes.c_void_p).value


class _Room(NamedTuple):
    """A tensor whose size changes has the first elements of a vector from `allocate`."""

    position: int
    allocate: Callable[[], Any]
    shape: tuple[int, ...]


class _Pass(NamedTuple):
    runner: GraphRunner
    outputs: list[Callable[[], Any]]
    ragged: list[_Room]  # among those


class Inputs(NamedTuple):
    """What a run has read besides PyTorch's tensors: captured tensors of ours, floats and sizes."""

    captured: Sequence[Saved]
    numbers: Sequence[DeviceArray]


def draws(traced: Specialization) -> bool:
    """Whether it uses its seed."""
    return traced.computation.inputs[0] in set(topological(traced.computation.roots))


class Call:
    """Its tensors are a seed, and then the arguments. They are the first inputs of the program."""

    def __init__(self, traced: Specialization, arguments: Arguments, device: Any) -> None:
        self.traced, self.arguments, self.device = traced, arguments, device
        self._sizes = list(arguments.sizes) if traced.sizing else []
        self._count = len(arguments.arrays)
        runner, computation = traced.runner, traced.computation
        self.halved = runner if isinstance(runner, HalvedRunner) else None
        self.written = runner.written
        self.draws = draws(traced)
        self.results = computation.outputs[: self.halved.halving.results if self.halved else None]
        smooth = self.halved.halving.smooth if self.halved else ()
        self.flat = [k for k in range(len(self.results)) if k not in smooth]
        self._rooms = self._rooms_for(computation.inputs[: self._count])
        self.is_host, self._has_run = device.type == "cpu", False
        self._numbers: tuple[list[float], list[DeviceArray]] = [], []
        self._backwards: dict[tuple[bool, ...], _Pass] = {}

    def _allocator(self, value: Value) -> Callable[[], Any]:
        shape = (value.size,) if any(map(is_ragged, value.shape)) else capacities(value.shape)
        return allocator(shape, getattr(torch, value.dtype), self.device)

    def _rooms_for(self, values: Sequence[Value]) -> list[_Room]:
        return [
            _Room(k, self._allocator(x), tuple(evaluated(n, self._sizes) for n in x.shape))
            for k, x in enumerate(values)
            if any(map(is_ragged, x.shape))
        ]

    def _pass(self, runner: GraphRunner, outputs: Sequence[Value]) -> _Pass:
        return _Pass(runner, list(map(self._allocator, outputs)), self._rooms_for(outputs))

    @cached_property
    def _forward(self) -> _Pass:
        return self._pass(self.halved.forward if self.halved else self.traced.runner, self.results)

    @cached_property
    def _kept(self) -> tuple[Callable[[], Any], list[int]]:
        assert self.halved
        *offsets, end = self.halved.kept_offsets
        return allocator((end,), torch.uint8, self.device), offsets

    @cached_property
    def _read_later(self) -> list[int]:
        assert self.halved
        return [k for k in self.halved.inputs_read_later if k < self._count]

    @cached_property
    def _saved_bytes(self) -> list[int]:
        assert self.halved
        inputs = self.traced.computation.inputs
        return [self.halved.kept_offsets[-1], *(inputs[k].nbytes for k in self._read_later)]

    @cached_property
    def _cotangent_rooms(self) -> list[_Room]:
        assert self.halved
        return self._rooms_for(self.halved.halving.cotangents)

    def _own_inputs(self) -> Inputs:
        traced, arguments = self.traced, self.arguments
        for backing in arguments.captured:
            backing.on(traced.device)
        floats = [evaluate(arguments.supplied) for evaluate in traced.floats]
        if (numbers := self._numbers)[0] != floats or 0 in floats:  # which equals -0.0
            numbers = self._numbers = floats, traced.runner.arrays_for((), floats)
        return Inputs([backing.save() for backing in arguments.captured], numbers[1])

    def _run(self, own: _Pass, addresses: list[int], further: Sequence[int] = ()) -> list[Any]:
        outputs = [allocate() for allocate in own.outputs]
        places = [*[y.data_ptr() for y in outputs], *further]
        if self.is_host:
            borrow_threads(_PARALLEL_FOR)
            try:
                own.runner.run_at(addresses, places)
            finally:
                borrow_threads(None)
        else:
            if is_capturing() and not self._has_run:
                raise DeviceError(
                    "call this once with such arguments before a CUDA graph captures it"
                )
            with in_stream_order(self.device):
                own.runner.run_at(addresses, places)
            self._has_run = True
        for k, _, shape in own.ragged:
            exact = allocator(shape, outputs[k].dtype, self.device)()
            outputs[k] = exact.copy_(trimmed(outputs[k], shape))
        return outputs

    def forward(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any], Inputs | None]:
        """Return the results, and what `backward` needs. The tensors are `readable`."""
        inputs = list(tensors) if self._rooms else tensors
        for k, allocate, _ in self._rooms:
            inputs[k] = with_room(tensors[k], allocate)  # type: ignore[index]
        addresses, own = [0 if x is None else x.data_ptr() for x in inputs], None
        if self.traced.floats or self.arguments.captured:
            addresses += _addresses(own := self._own_inputs())
        if self.halved:
            allocate, offsets = self._kept
            start = (kept := allocate()).data_ptr()
            results = self._run(self._forward, addresses, [start + offset for offset in offsets])
            saved = [kept, *[inputs[k] for k in self._read_later]]
        else:
            results, saved = self._run(self._forward, addresses), []
        for k, _, shape in self._rooms if self.written else ():
            if k in self.written:
                tensors[k].data.copy_(trimmed(inputs[k], shape))
        return results, saved, own

    def backward(self, saved: Sequence[Any], own: Inputs | None, dys: Sequence[Any]) -> list[Any]:
        """From a cotangent, or None, for each result to a gradient, or None, for each target."""
        halved = self.halved
        assert halved
        dys = [dy if (dy := dys[k]) is None else readable(dy, True) for k in halved.halving.smooth]
        given = tuple([dy is not None for dy in dys])
        runner, taken, targets = halved.backward(given)
        if given not in self._backwards:
            gradients = halved.computation.outputs[len(self.results) :]
            self._backwards[given] = self._pass(runner, [gradients[k] for k in targets])
        for k, allocate, _ in self._cotangent_rooms:
            dys[k] = dys[k] if dys[k] is None else with_room(dys[k], allocate)
        kept, *inputs = map(readable, saved)  # a hook may have moved them
        if [x.nbytes for x in saved] != self._saved_bytes:
            raise GradientError(
                "a tensor that was saved for the backward pass has another size or dtype now; a hook "
                "must unpack what it was given, and `.data` must not be replaced in between"
            )
        addresses: list[Any] = [0] * self._count
        for k, x in zip(self._read_later, inputs, strict=False):
            addresses[k] = x.data_ptr()
        addresses += _addresses(own) if own else ()
        addresses += [0 if dy is None else dy.data_ptr() for dy in dys]
        start = kept.data_ptr()
        addresses += [start + offset for offset in self._kept[1]]
        if None in (addresses := [addresses[k] for k in taken]):
            raise GradientError(
                "a gradient needs a tensor of eingrad's as it was in the forward pass, but it has been "
                "written in place since"
            )
        found: list[Any] = [None] * len(halved.halving.targets)
        for k, gradient in zip(targets, self._run(self._backwards[given], addresses), strict=True):
            found[k] = gradient
        return found


def _addresses(own: Inputs) -> list[Any]:
    """With None for a tensor that has been written since."""
    arrays = (*(saved.array for saved in own.captured), *own.numbers)
    return [array and array.address for array in arrays]
