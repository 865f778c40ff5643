"""Turns the fault word, which a failed check leaves on the GPU, into an error at the next read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from ...base.errors import Error
from ...base.forks import fork_safe_lock
from ...base.origin import Origin
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Check
from ..device import Device, DeviceArray

_Fault = tuple[type[Error], str, Origin]


class Faults:
    """A word of `n` stands for `known[n - 1]`. See `graph/passes/faults.py` for the other half."""

    def __init__(
        self,
        device: Device,
        launching: AbstractContextManager[object],
        read: Callable[[int], Array],
    ) -> None:
        """No program is launched while `launching` is held. `read` fetches the word at an address."""
        self._launching, self._read = launching, read
        self._device, self._lock = device, fork_safe_lock()
        self._known: list[_Fault] = []
        self._tickets: dict[tuple[_Fault, ...], DeviceArray] = {}
        self.word = DeviceArray.holding(np.array(0, np.int64), device)
        self.may_be_set = False  # to be set after a launch that has checks
        self.is_in_foreign_graph = False  # such a launch is, so it may run unseen at any time

    def ticket(self, checks: Sequence[Check]) -> DeviceArray:
        """Return an array that holds the word for the first of these checks."""
        faults = tuple((check.error, check.message, check.origin) for check in checks)
        with self._lock:
            if faults not in self._tickets:
                first = np.array(len(self._known) + 1, np.int64)
                self._tickets[faults] = DeviceArray.holding(first, self._device)
                self._known += faults
            return self._tickets[faults]

    def raise_any(self) -> None:
        if not (self.may_be_set or self.is_in_foreign_graph):
            return
        with self._launching:
            self.may_be_set = False
            if number := int(self._read(self.word.address)):
                self.word.write(np.array(0, np.int64))
                error, message, origin = self._known[number - 1]
                raise error(
                    f"{message} (in an earlier call on the GPU, which changed no state)", origin
                )
