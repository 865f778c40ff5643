"""One kind of call of a program on PyTorch's tensors, with all worked out that is the same each time."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch

from ..base.errors import DeviceError, GradientError
from ..dsl.ir.values import Value, topological
from ..runtime.cpu import borrow_threads
from ..runtime.device import DeviceArray
from ..tracing.calls.arguments import Arguments
from ..tracing.calls.specialization import Specialization
from ..tracing.running.halved import HalvedRunner
from ..tracing.running.ragged import Layouts, bytes_of, with_sizes
from ..tracing.running.runner import GraphRunner
from ..tracing.tape import Saved
from .memory import allocator, readable
from .private import EXTENSION
from .streams import in_stream_order, is_capturing

# Of PyTorch's stable interface for C.
_PARALLEL_FOR = ctypes.cast(ctypes.CDLL(EXTENSION).torch_parallel_for, ctypes.c_void_p).value


class _Pass(NamedTuple):
    runner: GraphRunner
    outputs: list[Callable[[], Any]]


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
        self._allocator = cache(partial(allocator, device=device))
        self.is_host, self._has_run = device.type == "cpu", False
        self._numbers: tuple[list[float], list[DeviceArray]] = [], []
        self._backwards: dict[tuple[bool, ...], _Pass] = {}

    def _pass(self, runner: GraphRunner, outputs: Sequence[Value]) -> _Pass:
        own = [
            allocator(shape, getattr(torch, t), self.device) for shape, t in self._sized(outputs)
        ]
        return _Pass(runner, own)

    def _sized(self, values: Sequence[Value]) -> Layouts:
        return with_sizes([(value.shape, value.dtype) for value in values], self._sizes)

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
        inputs = self._sized(self.traced.computation.inputs)
        return [self.halved.kept_offsets[-1], *(bytes_of([inputs[k]]) for k in self._read_later)]

    def _own_inputs(self) -> Inputs:
        traced, arguments = self.traced, self.arguments
        for backing in arguments.captured:
            backing.on(traced.device)
        floats = [evaluate(arguments.supplied) for evaluate in traced.floats]
        if (numbers := self._numbers)[0] != floats or 0 in floats:  # which equals -0.0
            numbers = self._numbers = floats, traced.runner.arrays_for((), floats)
        return Inputs([backing.save() for backing in arguments.captured], numbers[1])

    def _run(self, own: _Pass, inputs: Sequence[Any], further: Sequence[int] = ()) -> list[Any]:
        """Each input is a tensor, or an address with all the room that it needs."""
        runner, outputs, count = own.runner, [allocate() for allocate in own.outputs], len(inputs)
        arrays: list[Any] = [*inputs, *outputs, *further]
        copied = self._make_room(runner, arrays, count) if self._sizes else {}
        addresses = [x if type(x) is int else x.data_ptr() for x in arrays]
        for k, x in copied.items():
            if k < count:
                arrays[k].copy_(x)
        self._launch(runner, addresses[:count], addresses[count:])
        for k, x in copied.items():
            if k >= count or k in runner.written:
                x.data.copy_(arrays[k])
        return outputs

    def _make_room(self, runner: GraphRunner, arrays: list[Any], inputs: int) -> dict[int, Any]:
        """Replace each tensor that kernels may go past the end of, and return those by position."""
        room = runner.room_for(runner.executable, inputs)
        copied = {k: arrays[k] for k in room if type(arrays[k]) is not int}
        for k, x in copied.items():
            arrays[k] = self._allocator((room[k],), x.dtype)()[: x.numel()].view(x.shape)
        return copied

    def _launch(self, runner: GraphRunner, addresses: list[int], places: list[int]) -> None:
        if self.is_host:
            borrow_threads(_PARALLEL_FOR)
            try:
                runner.run_at(addresses, places)
            finally:
                borrow_threads(None)
        else:
            if is_capturing() and not self._has_run:
                raise DeviceError(
                    "call this once with such arguments before a CUDA graph captures it"
                )
            with in_stream_order(self.device):
                runner.run_at(addresses, places)
            self._has_run = True

    def forward(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any], Inputs | None]:
        """Return the results, and what `backward` needs. The tensors are `readable`."""
        inputs, own = [0 if x is None else x for x in tensors], None
        if self.traced.floats or self.arguments.captured:
            inputs += _addresses(own := self._own_inputs())
        if not self.halved:
            return self._run(self._forward, inputs), [], own
        allocate, offsets = self._kept
        start = (kept := allocate()).data_ptr()
        results = self._run(self._forward, inputs, [start + offset for offset in offsets])
        return results, [kept, *[tensors[k] for k in self._read_later]], own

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
        kept, *inputs = map(readable, saved)  # a hook may have moved them
        if [x.nbytes for x in saved] != self._saved_bytes:
            raise GradientError(
                "a tensor that was saved for the backward pass has another size or dtype now; a hook "
                "must unpack what it was given, and `.data` must not be replaced in between"
            )
        arrays: list[Any] = [0] * self._count
        for k, x in zip(self._read_later, inputs, strict=False):
            arrays[k] = x
        arrays += _addresses(own) if own else ()
        arrays += [0 if dy is None else dy for dy in dys]
        start = kept.data_ptr()
        arrays += [start + offset for offset in self._kept[1]]
        arrays = [arrays[k] for k in taken]
        if own and any(x is None for x in arrays):
            raise GradientError(
                "a gradient needs a tensor of eingrad's as it was in the forward pass, but it has been "
                "written in place since"
            )
        found: list[Any] = [None] * len(halved.halving.targets)
        for k, gradient in zip(targets, self._run(self._backwards[given], arrays), strict=True):
            found[k] = gradient
        return found


def _addresses(own: Inputs) -> list[Any]:
    """With None for a tensor that has been written since."""
    arrays = (*(saved.array for saved in own.captured), *own.numbers)
    return [array and array.address for array in arrays]
