"""TVM's operations on tensors: each `te.compute` becomes an `eg.compute`, and `te.scan` an `eg.scan`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from .. import ops
from ..base.errors import ShapeError
from ..dsl.scalar import as_scalar
from ..tracing.notation import compute
from ..tracing.scan import scan
from ..tracing.tensor import Tensor
from .te_expressions import (
    Formula,
    Node,
    Scope,
    Translator,
    dtype_of,
    key_of,
    kind_of,
    refuse,
    tensor_key,
)
from .te_reductions import Reduction

Stage = Callable[[Scope], None]  # adds its results to the scope's tensors


def stages_for(outputs: Iterable[Node], given: Collection[int], sizes: Translator) -> list[Stage]:
    """What computes the outputs from the `given` placeholders, in order."""
    stages: list[Stage] = []
    for op in _in_order(outputs, _operands):
        if kind_of(op) == "ComputeOp":
            stages.append(_Compute(op, sizes))
        elif kind_of(op) == "ScanOp":
            stages.append(_Scan(op, sizes))
        elif kind_of(op) != "PlaceholderOp":
            refuse(f"{op.name}, a te.extern, whose code is no tensor expression")
        elif key_of(op) not in given:
            refuse(f"the placeholder {op.name}, which is not among the inputs")
    return stages


def _in_order(tensors: Iterable[Node], operands: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Their operations, each after those that it reads. A deep network would exhaust recursion."""
    order, seen = [], set()
    pending = [(tensor.op, False) for tensor in reversed(list(tensors))]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            order.append(op)
        elif key_of(op) not in seen:
            seen.add(key_of(op))
            pending += [(op, True), *((x.op, False) for x in reversed(list(operands(op))))]
    return order


def _operands(op: Node) -> list[Node]:
    if kind_of(op) != "ScanOp":
        return list(op.input_tensors)
    cell = _cell_of(op)
    inside = {*map(key_of, cell), *(key_of(state.op) for state in op.state_placeholder)}
    return [*op.init, *(x for o in cell for x in o.input_tensors if key_of(x.op) not in inside)]


def _cell_of(scan_op: Node) -> list[Node]:
    """The operations of one step: the updates, and all that lies between the state and them."""
    varying = {key_of(state.op) for state in scan_op.state_placeholder}
    updates, cell = {key_of(update.op) for update in scan_op.update}, []
    for op in _in_order(scan_op.update, _operands):
        if key_of(op) in updates or any(key_of(x.op) in varying for x in _operands(op)):
            if kind_of(op) != "ComputeOp" or not op.axis:
                refuse(
                    f"the scan {scan_op.name}, as {op.name} in its step is no te.compute over time"
                )
            varying.add(key_of(op))
            cell.append(op)
    return cell


class _Compute:
    """Inside a scan's step, `skip` is 1: the first axis is time, which the scope has."""

    def __init__(self, op: Node, translate: Translator, skip: int = 0) -> None:
        axes, self._key = list(op.axis)[skip:], key_of(op)
        self._extents = {key_of(axis.var): translate(axis.dom.extent) for axis in axes}
        self._dtypes = list(map(dtype_of, op.body))
        self._name, inner = str(op.name), translate.knowing(self._extents)
        self._elements: Callable[[Scope], list[Any]]
        if kind_of(op.body[0]) == "Reduce":
            self._elements = Reduction(op.body[0], inner, self._extents)
        else:
            formulas = list(map(inner, op.body))
            self._elements = lambda scope: [formula(scope) for formula in formulas]

    def __call__(self, scope: Scope) -> None:
        def element(*indices: Any) -> tuple[Any, ...]:
            at = scope.binding(dict(zip(self._extents, indices, strict=True)))
            return tuple(map(scope.converted, self._elements(at), self._dtypes))

        shape = tuple(extent(scope) for extent in self._extents.values())
        if any(size < 0 for size in shape):
            raise ShapeError(
                f"these arguments are too small: {self._name} would have shape {shape}"
            )
        for k, tensor in enumerate(compute(element, shape)):
            scope.tensors[self._key, k] = tensor


def _step_number(time: int) -> Formula:
    """To a step it is data, and so cannot set an extent."""
    return Formula(lambda scope: as_scalar(scope.variables[time]), is_index=False)


class _Scan:
    """A scan whose step reads the state at `t - 1`, and its own stages at `t`."""

    def __init__(self, op: Node, sizes: Translator) -> None:
        cell, self._key, self._name = _cell_of(op), key_of(op), str(op.name)
        if any(kind_of(x.shape[0]) != "IntImm" or x.shape[0].value != 1 for x in op.init):
            refuse(f"the scan {op.name}, which does not start from exactly one step")
        self._states, self._starts, self._updates = (
            list(map(tensor_key, group)) for group in (op.state_placeholder, op.init, op.update)
        )
        self._lags = dict.fromkeys(map(key_of, cell), 0) | {key: 1 for key, _ in self._states}
        self._length = sizes(op.state_placeholder[0].shape[0])
        self._times = [key_of(stage.axis[0].var) for stage in cell]
        self._cell = [
            _Compute(stage, sizes.defining(time, _step_number(time), self._without(time)), skip=1)
            for stage, time in zip(cell, self._times, strict=True)
        ]

    def _without(self, time: int) -> Callable[[Node, list[Node]], list[Node]]:
        def subscripts(tensor: Node, indices: list[Node]) -> list[Node]:
            if (lag := self._lags.get(key_of(tensor.op))) is None:
                return indices
            step, back = indices[0], 0
            if kind_of(step) == "Sub" and kind_of(step.b) == "IntImm":
                step, back = step.a, step.b.value
            if (key_of(step), back) != (time, lag):
                refuse(
                    f"the scan {self._name}, which reads {tensor.name} at step {indices[0]} "
                    f"and not at the {'previous' if lag else 'present'} one"
                )
            return indices[1:]

        return subscripts

    def __call__(self, scope: Scope) -> None:
        def step(states: list[Tensor], time: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            tensors = scope.tensors | dict(zip(self._states, states, strict=True))
            now = replace(scope, tensors=tensors).binding(dict.fromkeys(self._times, time))
            for stage in self._cell:
                stage(now)
            new = [tensors[key] for key in self._updates]
            return new, new

        results = starts = [scope.tensors[key] for key in self._starts]
        if (length := self._length(scope)) > 1:
            _, later = scan(step, [start[0] for start in starts], ops.arange(1, length))
            results = [ops.cat(parts) for parts in zip(starts, later, strict=True)]
        for k, tensor in enumerate(results):
            scope.tensors[self._key, k] = tensor
