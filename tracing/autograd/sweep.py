"""Goes back through the tape, from the latest operation to the earliest.

Each gradient on the way belongs to the sweep, which may write to it or give it to a leaf.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ...base.errors import GradientError
from ...dsl.views import IndexMap
from ..backing import Backing, View
from ..calls.taping import Call
from ..differentiate import after_hooks, gradients_of
from ..function import op
from ..grad_mode import differentiating, is_grad_enabled
from ..notation import compute
from ..tape import Copy, Operation, Overwrite, Reindexing, Vertex, dead_end
from ..tensor import Tensor, tensor, uninitialised, viewed
from .pull_backs import pull_back


@op
def gradient_sum(a: Tensor, b: Tensor) -> Tensor:
    return compute(lambda *i: a[i] + b[i], a.shape)


@op
@differentiating
def view_gradient(gradient: Tensor, index_map: IndexMap) -> Tensor:
    source = tensor(tensor(0, gradient.dtype).expand(index_map.source_shape))
    return gradients_of(viewed(source, index_map), [source], gradient)[0]


class Sweep:
    """Finds the gradients of the `targets`, or with none, of every vertex that retains one."""

    def __init__(
        self, seeds: Sequence[tuple[Vertex, Tensor]], targets: Collection[Vertex] | None
    ) -> None:
        self._targets = targets
        self._leads_on = _leading_to(targets, [vertex for vertex, _ in seeds])
        self._totals: dict[Vertex, Tensor] = {}
        self._outputs: dict[Operation, list[Vertex]] = {}
        self._waiting: list[tuple[int, Operation]] = []
        for vertex, seed in seeds:
            self._add(vertex, seed)

    def run(self, frees: bool) -> dict[Vertex, Tensor]:
        found: dict[Vertex, Tensor] = {}
        passed: list[Operation] = []
        while self._waiting:
            operation = heapq.heappop(self._waiting)[1]
            vertices = self._outputs.pop(operation)
            cotangents = {vertex.position: self._totals.pop(vertex) for vertex in vertices}
            inner = self._inner_outputs(operation, cotangents)
            whole: list[int] = []
            for vertex in (*(x for x in vertices if x not in inner), *inner):
                k = vertex.position
                if vertex in inner:
                    assert isinstance(operation, Call)
                    cotangents[k] = pull_back(operation, cotangents, [~k], whole, frees=False)[~k]
                    whole.append(k)
                cotangents[k] = _hooked(vertex, cotangents[k])
                if self._keeps(vertex):
                    found[vertex] = tensor(cotangents[k])
            if self._leads_on(operation):
                self._pull_back(operation, cotangents, whole, frees)
                passed.append(operation)
        for operation in reversed(passed):
            if not operation.refusal and (end := dead_end(operation.inputs)) and end.operation:
                operation.refusal = end.operation.refusal
        for leaf, total in self._totals.items():
            found[leaf] = _hooked(leaf, total)
        return found

    def _inner_outputs(self, operation: Operation, given: Collection[int]) -> list[Vertex]:
        """Find those whose gradient is looked at, and passes through other outputs too, the last first."""
        if not isinstance(operation, Call) or operation.refusal:
            return []
        alive = (vertex for reference in operation.outputs if (vertex := reference()))
        watched = [vertex for vertex in alive if vertex.hooks or self._keeps(vertex)]
        readers = operation.taping.readers if watched else []
        inner = [x for x in watched if any(k in given for k in readers[x.position])]
        return sorted(inner, key=lambda vertex: len(readers[vertex.position]))

    def _keeps(self, vertex: Vertex) -> bool:
        return vertex.retains if self._targets is None else vertex in self._targets

    def _wants(self, vertex: Vertex | None) -> bool:
        return vertex is not None and (
            self._keeps(vertex)
            or (vertex.operation is not None and self._leads_on(vertex.operation))
        )

    def _add(self, vertex: Vertex, share: Tensor) -> None:
        if (total := self._totals.get(vertex)) is not None:
            share = gradient_sum(total, share)
        elif operation := vertex.operation:
            if operation not in self._outputs:
                heapq.heappush(self._waiting, (-operation.time, operation))
            self._outputs.setdefault(operation, []).append(vertex)
        self._totals[vertex] = share

    def _pull_back(
        self, operation: Operation, cotangents: dict[int, Tensor], whole: Sequence[int], frees: bool
    ) -> None:
        if operation.refusal:
            raise GradientError(f"no gradient can pass through a tensor here: {operation.refusal}")
        inputs: Sequence[Any] = operation.inputs
        shares: Mapping[int, Tensor]
        if isinstance(operation, Call):
            reached = 0
            for position in cotangents:
                reached |= operation.taping.reached[position]
            wanted = [k for k, x in enumerate(inputs) if reached >> k & 1 and self._wants(x)]
            shares = pull_back(operation, cotangents, wanted, whole, frees) if wanted else {}
        elif isinstance(operation, Copy):
            shares = {0: _converted(cotangents[0], operation)}
        elif isinstance(operation, Overwrite):
            shares = _around_part(cotangents[0], operation.part)
        else:
            assert isinstance(operation, Reindexing)
            shares = self._through_view(inputs[0], cotangents[0], operation.index_map)
        for k, share in shares.items():
            if self._wants(inputs[k]):
                self._add(inputs[k], _on_device_of(operation, k, share))

    def _through_view(
        self, source: Vertex, share: Tensor, index_map: IndexMap
    ) -> dict[int, Tensor]:
        """Where elements only move, no program is needed, which would be another one for each slice."""
        is_plain = not is_grad_enabled() and share.view_ is None
        if is_plain and index_map.is_reshape:
            return {0: Tensor(Backing.of(share.backing.array.part(0, index_map.source_shape)))}
        if not (is_plain and share.backing.device.is_host and index_map.has_distinct_elements):
            return {0: view_gradient(share, index_map)}
        if (total := self._totals.get(source)) is not None:
            part = Tensor(total.backing, View(index_map))
            part.assign(gradient_sum(part, share))
            return {}
        total = uninitialised(index_map.source_shape, share.dtype)
        if share.numel() < math.prod(total.shape):
            total.assign(0)
        Tensor(total.backing, View(index_map)).assign(share)
        return {0: total}


def _hooked(vertex: Vertex, total: Tensor) -> Tensor:
    """A hook may keep what it gets or gives, so the sweep goes on with a copy."""
    return tensor(after_hooks(vertex.hooks, total)) if vertex.hooks else total


def _converted(gradient: Tensor, copy: Copy) -> Tensor:
    is_like = gradient.dtype is copy.dtype and gradient.backing.device is copy.device
    return gradient if is_like else tensor(gradient, copy.dtype, copy.device)


def _on_device_of(operation: Operation, position: int, share: Tensor) -> Tensor:
    """A program on a GPU may have read a single number from the CPU."""
    is_moved = isinstance(operation, Call) and position in operation.on_host
    return tensor(share, device="cpu") if is_moved else share


def _around_part(gradient: Tensor, part: IndexMap) -> dict[int, Tensor]:
    rest = tensor(gradient) if is_grad_enabled() else gradient
    inside = Tensor(rest.backing, View(part))
    written = tensor(inside)
    inside.assign(0)
    return {0: rest, 1: written}


def _leading_to(
    targets: Collection[Vertex] | None, starts: Sequence[Vertex]
) -> Callable[[Operation], bool]:
    """Tell which operations a gradient must pass through to reach a target."""
    if targets is None:
        return lambda _: True
    # One output of a call may lead to another.
    leading = {x.operation for x in targets if getattr(x.operation, "outputs", ())}
    for operation in sorted(_operations_behind(starts), key=lambda operation: operation.time):
        inputs = [vertex for vertex in operation.inputs if vertex]
        # One with no inputs hides what is behind it.
        if not inputs or any(x in targets or x.operation in leading for x in inputs):
            leading.add(operation)
    return leading.__contains__


def _operations_behind(starts: Sequence[Vertex]) -> Iterator[Operation]:
    waiting: list[Vertex | None] = list(starts)
    seen: set[Operation] = set()
    while waiting:
        if (vertex := waiting.pop()) and (operation := vertex.operation) and operation not in seen:
            seen.add(operation)
            waiting += operation.inputs
            yield operation
