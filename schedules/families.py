"""A schedule family is one way to turn kernels into loops. Each target lists its own, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..dsl.ir.kernel import Kernel
from ..dsl.ir.values import Scatter
from .loops import Builder
from .places import Aliases, Places, argument_places

B = TypeVar("B", bound=Builder)
Part = TypeVar("Part")  # of a schedule: a statement on a CPU, and a launch on a GPU


@dataclass(frozen=True)
class Family(Generic[B, Part]):
    """`suits` looks at a kernel's structure. `build` is given where the kernel's arguments are."""

    name: str
    suits: Callable[[B, Kernel], bool]
    build: Callable[[B, Kernel, Places], Sequence[Part]]


@dataclass(frozen=True)
class Schedule(Generic[Part]):
    """A scheduled kernel. It takes the addresses of its arguments, and then of its workspace."""

    body: Sequence[Part]
    arguments: int
    workspace_bytes: int
    family: str


def first_suited(
    families: Sequence[Family[B, Part]], builder: B, kernel: Kernel
) -> Family[B, Part]:
    return next(family for family in families if family.suits(builder, kernel))


def by_first_suited(
    families: Sequence[Family[B, Part]], builder: B, kernel: Kernel, aliases: Aliases
) -> Schedule[Part]:
    """Schedule a kernel with the first of the families that suits it."""
    family = first_suited(families, builder, kernel)
    body = family.build(builder, kernel, argument_places(kernel, aliases))
    return Schedule(body, len(kernel.arguments), builder.workspace_bytes, family.name)


def is_empty(builder: object, kernel: Kernel) -> bool:
    return not kernel.steps[0].leader.work


def scatters(builder: object, kernel: Kernel) -> bool:
    return isinstance(kernel.steps[0].leader, Scatter)


def reduces(builder: object, kernel: Kernel) -> bool:
    return any(stage.reducer for stage in kernel.stages)
