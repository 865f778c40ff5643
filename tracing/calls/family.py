"""Calls that differ only in their numbers. Once some have been seen to change, one trace serves many."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ...base.contexts import set_to
from ...base.integers import rounded_up
from ...base.origin import Origin
from ...dsl.ir.lengths import capacities
from ..tensor import Tensor
from .arguments import Arguments, numbers_in
from .losses import calls_worth_a_compile
from .sizing import Guards, Pin, Sizing, traced_with
from .specialization import Specialization

_LEAST_CAPACITY, _MOST_NUMBER = 8, 1 << 31
_MOST_REMEMBERED = 16  # calls, and 64 times as many counts
# A call may take so much memory if each capacity is two to four times the largest size yet, or up to twice.
_ROOM = {2: 1 << 30, 1: 4 << 30}

is_exact: ContextVar[bool] = ContextVar("is_exact", default=False)


@contextmanager
def exact_shapes() -> Iterator[None]:
    """Inside, each shape gets a program of its own, whose results never depend on earlier calls' shapes.

    >>> double = eg.jit(lambda x: x * 2)
    >>> with eg.exact_shapes():
    ...     [double(eg.ones(n)).sum().item() for n in (2, 3)]
    [4.0, 6.0]
    """
    with set_to(is_exact, True):
        yield


def _weights_among(arguments: Arguments) -> set[int]:
    """The positions of parameters' sizes. Those differ from layer to layer, but never change."""
    leaves = zip(arguments.leaves, arguments.kinds, strict=True)
    owners = (leaf for leaf, kind in leaves for _ in numbers_in(kind))
    return {k for k, x in enumerate(owners) if isinstance(x, Tensor) and x.backing.has_parameter}


class Family:
    """A number is left open once it has had more than `patience` values."""

    def __init__(self, patience: int) -> None:
        self.traces: list[Specialization] = []
        self.pinned_at: Origin | None = None  # the last line that needed a size's value
        self._patience = patience
        self._seen: deque[Sequence[int]] = deque(maxlen=_MOST_REMEMBERED)
        self._largest: Sequence[int] = ()
        self._values: dict[int, set[int]] = {}  # by position, until there are enough
        self._pinned: dict[int, set[int]] = {}  # likewise, those with which it was pinned
        self._pins: list[Pin] = []  # of the latest call. They count only if it has no fault.
        self._calls_left: dict[Sequence[int], int] = {}  # until each shape gets its own program
        self._latest: tuple[Sequence[int], Specialization] | None = None

    def find(self, arguments: Arguments) -> Specialization | None:
        for traced in self.traces:
            if traced.fits(arguments):
                return traced
        arguments.sizes = ()
        return None

    def has_earned_own(self, arguments: Arguments, traced: Specialization) -> bool:
        """Count a call. A shape that keeps coming has in the end lost more than its own program costs."""
        if (left := self._calls_left.get(arguments.numbers)) is None:
            if len(self._calls_left) > 64 * _MOST_REMEMBERED:
                self._calls_left.clear()
            left = calls_worth_a_compile(traced.runner, arguments.sizes)
        self._calls_left[arguments.numbers] = left - 1
        return left <= 0

    def note(self, numbers: Sequence[int], traced: Specialization) -> None:
        """Call this with each new trace."""
        for pin in self._pins:
            self.pinned_at = pin.origin
            for position in pin.positions:
                self._pinned.setdefault(position, set()).add(self._seen[-1][position])
        self._pins.clear()
        self._latest = capacities(traced.sizing.numbers) if traced.sizing else numbers, traced

    def generalised(
        self, arguments: Arguments, trace: Callable[[Guards], Specialization]
    ) -> Specialization | None:
        """Trace and compile with all that has changed left open, unless there is no such number."""
        numbers = arguments.numbers
        self._remember(numbers)
        self._pins.clear()

        def compiled(guards: Guards) -> Specialization:
            traced = trace(guards)
            # A pass may need a size too, and the capacities may need too much memory.
            traced.device.require_room(traced.runner.executable, traced.runner.array_bytes)
            return traced

        return traced_with(self._widest(arguments), numbers, compiled, self._pin)

    def _remember(self, numbers: Sequence[int]) -> None:
        self._seen.append(numbers)
        self._largest = list(map(max, numbers, self._largest or numbers))
        for position, number in enumerate(numbers):
            if len(values := self._values.setdefault(position, set())) <= self._patience:
                values.add(number)

    def _pin(self, pin: Pin) -> None:
        self._pins.append(pin)

    def _widest(self, arguments: Arguments) -> Sizing:
        """Numbers that have always been equal share a symbol. 0 and 1 stay, as shapes treat them apart."""
        numbers, fixed = arguments.numbers, _weights_among(arguments)
        histories: dict[Sequence[int], list[int]] = {}
        for position, history in enumerate(zip(*self._seen, strict=True)):
            # One pin may be chance, as when a size happens to equal another.
            is_free = (
                len(self._pinned.get(position, ())) < 2 and self._largest[position] < _MOST_NUMBER
            )
            if (
                is_free
                and position not in fixed
                and (len(self._values[position]) > self._patience or position in arguments.foreseen)
                and numbers[position] > 1
            ):
                histories.setdefault(history, []).append(position)
        groups = list(histories.values())
        most = self._capacities([group[0] for group in groups], arguments)
        return Sizing.of(numbers, [(group, 2, n) for group, n in zip(groups, most, strict=True)])

    def _capacities(self, positions: Sequence[int], arguments: Arguments) -> list[int]:
        """Each new capacity costs a compile, so they are as generous as memory allows."""
        largest = [self._largest[position] for position in positions]
        before, traced = self._latest or (self._largest, None)
        if traced:
            memory = traced.runner.arena_bytes + traced.runner.array_bytes
        else:  # only a guess
            memory = sum(backing.array.nbytes for backing in arguments.backings)
        for headroom, room in _ROOM.items():
            wanted = [max(1 << (headroom * n - 1).bit_length(), _LEAST_CAPACITY) for n in largest]
            growth = (n / max(before[k], 1) for n, k in zip(wanted, positions, strict=True))
            if memory * math.prod(growth) <= room:
                return wanted
        return [max(rounded_up(n, 1 << max(n.bit_length() - 3, 0)), 3) for n in largest]
