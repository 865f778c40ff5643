"""A kernel's schedule as a value that a user can print, change and pin."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..base.errors import ArgumentError
from ..base.origin import Origin
from ..dsl.ir.kernel import Kernel
from .choices import Options
from .records import Variant


@dataclass(frozen=True, eq=False, repr=False)
class Schedule(Mapping[str, int]):
    """The decisions of one kernel's schedule, by name, as `program.kernels[k].schedule` gives them.

    >>> a = eg.ones(64, 64)
    >>> schedule = eg.matmul.compile(a, a).kernels[0].schedule
    >>> schedule["unroll"], schedule.options["unroll"], schedule.replace(unroll=2)["unroll"]
    (1, (1, 2, 4), 2)
    """

    name: str
    key: str
    form: str
    origin: Origin
    variant: Variant
    _options_under: Callable[[Variant], Options] = field(compare=False)

    @property
    def options(self) -> Options:
        """The values that each decision can have, with the default first. Some depend on others."""
        return self._options_under(self.variant)

    def replace(self, decisions: Mapping[str, int] = {}, /, **more: int) -> Schedule:
        """Make the schedule with these decisions changed. One that it does not offer raises."""
        if self.variant.trace:
            raise ArgumentError(f"{self.name} has a schedule of TVM's, with no decisions of ours")
        changed = {**decisions, **more}
        variant = Variant(tuple(sorted((dict(self.variant.decisions) | changed).items())))
        require_offered(self.name, changed, options := self._options_under(variant))
        # One that was made earlier may have lost its meaning by this change.
        kept = tuple((name, k) for name, k in variant.decisions if k in options.get(name, ()))
        return replace(self, variant=Variant(kept))

    def _decisions(self) -> dict[str, int]:
        decided, options = dict(self.variant.decisions), self.options
        return {
            name: decided[name] if decided.get(name) in values else values[0]
            for name, values in options.items()
        }

    def __getitem__(self, name: str) -> int:
        return self._decisions()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.options)

    def __len__(self) -> int:
        return len(self.options)

    def __repr__(self) -> str:
        options = self.options
        lines = (
            f"  {name} = {value}  # of {', '.join(map(str, sorted(options[name])))}"
            for name, value in self._decisions().items()
        )
        return "\n".join(
            [f"the schedule of {self.name}{' is one of TVM' * bool(self.variant.trace)}:", *lines]
        )


@dataclass(eq=False)
class Pins:
    """A function's. Its traces hold this, and so follow a later change with no new trace."""

    schedules: Sequence[Schedule] = ()


def require_offered(kernel: str, decisions: Mapping[str, int], options: Options) -> None:
    for name, value in decisions.items():
        if name not in options:
            raise ArgumentError(
                f"the schedule of {kernel} has no decision {name!r}; it has {', '.join(options) or 'none'}"
            )
        if type(value) is not int or value not in options[name]:
            raise ArgumentError(
                f"{name} of {kernel} can be {', '.join(map(str, sorted(options[name])))}, not {value!r}"
            )


def kernels_for(schedule: Schedule, operator: str, kernels: Sequence[Kernel]) -> list[Kernel]:
    """Those that a pinned schedule is for: its own, or else those that differ only in sizes and tails.

    Inside another `operator`, stages have that one's name. A program with no backward pass has no use
    for the pins of one.
    """

    def is_own(origin: Origin) -> bool:
        names = schedule.origin.operator, operator
        return origin.backward == schedule.origin.backward and origin.operator in names

    found = [kernel for kernel in kernels if kernel.key == schedule.key] or [
        kernel for kernel in kernels if kernel.form == schedule.form and is_own(kernel.origin)
    ]
    stages = (stage for kernel in kernels for stage in kernel.stages)
    if not found and any(
        is_own(s.origin) and not getattr(s, "is_recomputation", 0) for s in stages
    ):
        raise ArgumentError(
            f"a schedule for {schedule.name} is pinned, but this program has no kernel of that form, as "
            "its ranks or what is fused differ; pin one of this program's own, or call unpin()"
        )
    return found
