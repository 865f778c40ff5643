"""A kernel: stages that run together, tile by tile, so that what they pass on stays in cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from ...base.origin import Origin
from . import algebra
from .contraction import Contraction
from .expr import Expr, walk
from .fingerprint import fingerprint
from .interpreter import density
from .values import Computed, Input, Scatter, Shape, Sizes, Stage, Value


@dataclass(frozen=True, eq=False)
class Step:
    """One loop nest: at most one reduction, then stages of the same shape.

    Its stages read each other only at their own position, so those values stay in registers.
    """

    stages: tuple[Computed, ...]

    @property
    def leader(self) -> Computed:
        """The stage whose loops the step runs: the reduction, if there is one."""
        return self.stages[0]

    @property
    def contraction(self) -> Contraction | None:
        return self.leader.contraction if isinstance(self.leader, Stage) else None


@dataclass(frozen=True, eq=False)
class Kernel:
    """Steps in order. Of their stages, only `outputs` are seen from outside.

    Each of `shared_axes` gives one variable of each step. The steps can be run for one value of it
    at a time, since no stage reads another at a different value. Where the variable is one that
    its step reduces over, no later step reads that step.

    A kernel that `is_streamed` is tiled along both of its last two shared axes, and has one exception
    to that rule. A maximum along the last axis may be followed by a *shift*, which later steps read
    while it is still moving. They use it only as `exp(score - shift)`, a factor of the terms of sums
    along that axis, so each sum can be scaled whenever the shift moves.
    """

    steps: tuple[Step, ...]
    outputs: tuple[Computed, ...]
    shared_axes: tuple[tuple[Expr, ...], ...]
    _: KW_ONLY
    # Of the arguments that have just their elements of this call, end to end: the shapes, with lengths.
    live_shapes: Mapping[Value, Shape] = field(default_factory=dict)
    sizes: Sizes | None = None  # the input that those are found from

    @cached_property
    def stages(self) -> tuple[Computed, ...]:
        return tuple(stage for step in self.steps for stage in step.stages)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        own = set(self.stages)
        read = (v for s in self.stages for v in s.operands if v not in own)
        return tuple(dict.fromkeys((*read, *filter(None, [self.sizes]))))

    @cached_property
    def passed(self) -> frozenset[Value]:
        """The stages that another step reads."""
        read = {
            v
            for step in self.steps
            for s in step.stages
            for v in s.operands
            if v not in step.stages
        }
        return frozenset(read.intersection(self.stages))

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.stages[0], Stage) and self.stages[0].sweep is not None

    @cached_property
    def shifts(self) -> dict[Value, Computed]:
        """For each stage of a streamed kernel that depends on a moving shift, that shift."""
        found: dict[Value, Computed] = {}
        for step, var in zip(self.steps, self.shared_axes[-1], strict=True):
            for stage in step.stages:
                if stage in self.passed and var not in stage.axes:
                    found[stage] = stage
                elif moving := [found[v] for v in stage.operands if v in found]:
                    found[stage] = moving[0]
        return found

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.inputs + self.outputs

    @property
    def origin(self) -> Origin:
        return max(self.stages, key=lambda stage: stage.work).origin

    @property
    def name(self) -> str:
        heaviest_first = sorted(self.stages, key=lambda stage: -stage.work)
        return "+".join(list(dict.fromkeys(stage.origin.label for stage in heaviest_first))[:3])

    @property
    def flops(self) -> int:
        """Two for each term of a contraction that its conditions let through; nothing else counts."""
        leaders = (step.leader for step in self.steps if step.contraction)
        return sum(
            round(2 * s.work * s.share * density(algebra.all_of(s.expressions[1:])))
            for s in leaders
        )

    @cached_property
    def key(self) -> str:
        """Equal for kernels that do the same to their arguments, whatever those are called."""
        steps = [len(step.stages) for step in self.steps]
        outputs = [self.stages.index(output) for output in self.outputs]
        axes = [[(var.value.slot, var.extent) for var in axis] for axis in self.shared_axes]
        layout = (steps, outputs, axes, *["streamed"] * self.is_streamed, *self._numbered_shapes)
        return fingerprint(self.inputs, self.stages, layout)

    @property
    def _numbered_shapes(self) -> list[tuple[int, Shape]]:
        return [(self.arguments.index(value), shape) for value, shape in self.live_shapes.items()]

    @cached_property
    def form(self) -> str:
        """Equal for kernels whose steps begin alike, whatever their sizes, and whatever follows in each."""

        def pattern(stage: Computed) -> object:
            slots = [[sorted(v.value.slot for v in i.free) for i in e.args] for e in stage.reads]
            return stage.reducer.name, stage.dtype.name, len(stage.shape), slots

        text = repr([pattern(step.leader) for step in self.steps])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def detached(self) -> Kernel:
        """The same kernel on placeholders, which does not drag the rest of its program along."""
        return self._rebuilt({v: Input(shape=v.shape, dtype=v.dtype) for v in self.inputs}, replace)

    def rewritten(self, rule: algebra.Rule) -> Kernel:
        """With the rule applied to all its expressions. Its stages are then no longer a plan's."""
        return self._rebuilt({v: v for v in self.inputs}, lambda stage: stage.rewritten(rule))

    def _rebuilt(self, new: dict[Value, Any], change: Callable[[Computed], Computed]) -> Kernel:
        for stage in self.stages:
            new[stage] = change(stage.with_operands(new.__getitem__))
        steps = tuple(Step(tuple(map(new.__getitem__, step.stages))) for step in self.steps)
        outputs = tuple(map(new.__getitem__, self.outputs))
        shapes = {new[value]: shape for value, shape in self.live_shapes.items()}
        return replace(self, steps=steps, outputs=outputs, live_shapes=shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        # With every node listed before its users, pickle never recurses far.
        nodes = list(walk(*(e for stage in self.stages for e in stage.expressions)))
        return _unpickled, (nodes, self.steps, self.outputs, self.shared_axes)

    def may_overwrite(self, output: Value, operand: Value) -> bool:
        """Whether `output` may live in the memory of `operand`, which nothing needs afterwards."""
        if isinstance(output, Scatter) or (output.shape, output.dtype) != (
            operand.shape,
            operand.dtype,
        ):
            return False
        step = next(step for step in self.steps if output in step.stages)
        readers = [(s, e) for s in self.stages for e in s.reads if e.value is operand]
        own = step.leader.filter if isinstance(step.leader, Stage) else None
        if readers and own and own.pays and not own.sums_pixels:
            return False  # it may have to start again
        # A step loads all that it needs for an element before it stores any of its results.
        return all(
            isinstance(stage, Stage)
            and stage in step.stages
            and not stage.reducer
            and access.args == stage.axes
            for stage, access in readers
        )


def _unpickled(_: list[Expr], *fields: Any) -> Kernel:
    return Kernel(*fields)
