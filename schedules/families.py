"""What the schedule families of any target offer to a search."""

from __future__ import annotations

from collections.abc import Mapping

from ..dsl.ir.kernel import Kernel
from . import cpu, cuda
from .choices import Choices
from .machine import Gpu, Machine


def options_of(
    kernel: Kernel, machine: Machine, aliases: Mapping[int, int]
) -> dict[str, tuple[int, ...]]:
    """The kernel's search space: the values of each choice, with the default first."""
    choices = Choices()
    if isinstance(machine, Gpu):
        cuda.schedule(kernel, machine, choices, aliases)
    else:
        cpu.schedule(kernel, machine, choices, aliases)
    return choices.options
