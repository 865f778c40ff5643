"""Calls a program from Python: arguments become its inputs, and its outputs become the result."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...base.errors import ArgumentError
from ...runtime.device import Device, DeviceArray
from ..backing import Backing
from ..grad_mode import no_grad
from ..running.runner import Runner
from ..tensor import Tensor
from ..trace import Evaluate
from ..trees import unflatten
from .arguments import Arguments
from .taping import Taping


@dataclass(eq=False)
class EntryPoint:
    """The program's inputs are the array arguments, then the state that it captured, then `floats`."""

    runner: Runner
    floats: list[Evaluate]
    result_structure: Any
    result_leaves: list[Any]  # `Tensor`, the class, stands for the next output
    _: KW_ONLY
    differentiated: Sequence[int] = ()  # the inputs that a gradient is taken for
    unreached: Sequence[int] = ()  # the outputs that are gradients of what the loss did not use
    taping: Taping

    @property
    def device(self) -> Device:
        return self.runner.device

    def _inputs(self, arguments: Arguments) -> tuple[list[Backing], list[float]]:
        supplied = arguments.supplied
        floats = [evaluate(supplied) for evaluate in self.floats]
        return [*arguments.backings, *arguments.captured], floats

    def input_arrays(self, arguments: Arguments) -> list[DeviceArray]:
        """Return the inputs of this call, for those who use the runner themselves."""
        return self.runner.arrays_for(*self._inputs(arguments))

    def __call__(self, arguments: Arguments) -> Any:
        inputs, floats = self._inputs(arguments)
        finish = self.taping.begin(arguments, floats)
        outputs = list(map(Backing.of, self._run(arguments, inputs, floats)))
        if finish:
            finish(outputs)
        for k in self.unreached:
            outputs[k].is_unreached = True
        results, leaves = iter(outputs), self._finish(arguments, outputs)
        return unflatten(
            self.result_structure, [Tensor(next(results)) if x is Tensor else x for x in leaves]
        )

    def _run(
        self, arguments: Arguments, inputs: list[Backing], floats: list[float]
    ) -> list[DeviceArray]:
        """Kernels write whole arrays, so a view that is assigned to goes in as a copy."""
        runner, sources, views = self.runner, inputs, {}
        if runner.written:
            sources, views = arguments.sources, _assigned_views(arguments.arrays, runner.written)
        for k in views:
            inputs[k] = Backing.of(inputs[k].array.copy())
        outputs = runner.call(inputs, floats, sources)
        for foreign in arguments.borrowed:
            runner.device.give_back(foreign)
        for k, view in views.items():
            with no_grad():
                view.assign(Tensor(inputs[k]))
        return outputs

    def _finish(self, arguments: Arguments, outputs: list[Backing]) -> Iterable[Any]:
        """Do whatever else a call does once the program has run, and give its `result_leaves`."""
        return self.result_leaves


def _assigned_views(arrays: Sequence[Any], written: Sequence[int]) -> dict[int, Tensor]:
    """Find the views among the arguments that are written, all of which must be our own tensors."""
    views = {}
    for k in written[: bisect_left(written, len(arrays))]:
        if not isinstance(x := arrays[k], Tensor):
            raise ArgumentError(
                f"the function assigns to an argument of type {type(x).__name__}; "
                "only an eg.Tensor can be changed in place, so pass eg.tensor(data)"
            )
        if x.view_:
            views[k] = x
    return views
