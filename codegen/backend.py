"""All that the rest of eingrad asks of a kind of hardware. `backends.py` lists those that exist."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from ..base.errors import DeviceError
from ..dsl.ir.kernel import Kernel
from ..graph.planning.plan import Limits
from ..schedules.choices import Choices
from ..schedules.estimates import Estimate
from ..schedules.families import Schedule
from ..schedules.machine import Machine
from ..schedules.places import Aliases
from ..schedules.records import Variant

if TYPE_CHECKING:  # it loads TVM
    from ..schedules.search import Search

Json = dict[str, Any]


class Binary(Protocol):
    """One compiled kernel. Only its back end and that one's device know what else is in it."""

    workspace_bytes: int
    family: str

    @property
    def has_source(self) -> bool:
        """One that came from a file may not."""

    def source(self) -> str: ...


B = TypeVar("B", bound=Binary)


class Backend(Protocol[B]):
    """Compiles kernels for one machine. Importing or making one does not load TVM."""

    device: ClassVar[str]  # the name of the device that runs its code
    copies_are_kernels: ClassVar[bool]  # and not calls of the device's `copy`
    has_stock_space: ClassVar[bool]  # TVM's own schedules can be searched, and built

    def __init__(self, machine: Any) -> None: ...

    @staticmethod
    def machine_for(target: Any) -> Machine:
        """The machine that a TVM target of this back end's kind names."""

    # Planning and scheduling

    @property
    def limits(self) -> Limits:
        """What planning must respect, such as how much may be fused into one kernel."""

    def schedule(self, kernel: Kernel, choices: Choices, aliases: Aliases) -> Schedule[Any]:
        """Turn the kernel into loops, with one of this target's schedule families."""

    def search_space(self, kernel: Kernel, aliases: Aliases) -> dict[str, tuple[int, ...]]:
        """The values of each choice that the kernel's schedule makes, with the default first."""
        self.schedule(kernel, choices := Choices(), aliases)
        return choices.options

    def stock_search(self, kernel: Kernel, batch: int) -> Search | None:
        """A search among TVM's own schedules, if those can run the kernel."""
        return None

    def estimates(self, schedule: Schedule[Any], count: int) -> list[Estimate]:
        """For each launch, when `count` kernels of this schedule run side by side."""
        raise DeviceError(
            f"only a GPU's times can be estimated, and {self.device} code must be run"
        )

    # Compiling

    @staticmethod
    def load_compiler() -> None:
        """Import the modules that need TVM."""

    def compile(self, kernel: Kernel, variant: Variant, aliases: Aliases, key: str) -> B:
        """Schedule and compile a kernel. No other code has the same `key`."""

    def listing(self, binaries: Sequence[tuple[str, B]]) -> str:
        """The source of these binaries as one text, each under its kernel's name."""

    # The cache on disk

    def store(self, binary: B, key: str) -> B:
        """Write it to the cache, and return what to use in its place."""

    def fetch(self, key: str) -> B | None:
        """Read it back. Gives None if its file is missing, damaged or cannot be loaded."""

    # For users of TVM

    def exported_target(self) -> Any:
        """The TVM target for which `tvm.compile` builds what the next two give."""
        raise self._not_exported()

    def exported_function(self, kernel: Kernel, aliases: Aliases) -> tuple[Any, int]:
        """A private PrimFunc from its table's address to a status, and its workspace's bytes."""
        raise self._not_exported()

    def stock_workload(self, kernel: Kernel) -> Any | None:
        """The PrimFunc that the stock space's traces apply to, if the kernel has one."""
        return None

    def _not_exported(self) -> DeviceError:
        return DeviceError(
            f"a program for {self.device} cannot be given to TVM, whose runtime could not launch its "
            "kernels; use program.source() or program.save(path), or compile it for a CPU"
        )

    # Saved programs

    def pack(self, binary: B) -> tuple[bytes, Json]:
        """Its code for another process or machine, and what else `unpack` needs."""

    def unpack(self, code: bytes, details: Json) -> B:
        """The inverse of `pack`. Call `require` first."""

    def requirements(self) -> Json:
        """What a machine must have to run code that was compiled for this one."""

    @staticmethod
    def wrote(requirements: Json) -> bool:
        """Whether these requirements are in this back end's form."""

    def require(self, requirements: Json) -> None:
        """Raise `DeviceError` unless this machine meets them."""
