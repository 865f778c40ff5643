"""A schedule family is one way to turn kernels into loops. Each target lists its own, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..dsl.ir.kernel import Kernel
from ..dsl.ir.values import Scatter, Value
from .nest import Placement

B = TypeVar("B")  # the target's builder
Part = TypeVar("Part")  # what its schedules are made of


@dataclass(frozen=True)
class Family(Generic[B, Part]):
    """`suits` looks at a kernel's structure. `build` is given where the kernel's arguments are."""

    name: str
    suits: Callable[[B, Kernel], bool]
    build: Callable[[B, Kernel, Mapping[Value, Placement]], Sequence[Part]]


def first_suited(
    families: Sequence[Family[B, Part]], builder: B, kernel: Kernel
) -> Family[B, Part]:
    return next(family for family in families if family.suits(builder, kernel))


def is_empty(builder: object, kernel: Kernel) -> bool:
    return not kernel.steps[0].leader.work


def scatters(builder: object, kernel: Kernel) -> bool:
    return isinstance(kernel.steps[0].leader, Scatter)


def reduces(builder: object, kernel: Kernel) -> bool:
    return any(stage.reducer for stage in kernel.stages)
