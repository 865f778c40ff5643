"""Keeps the host memory of large results for the next call: fresh pages cost more than most kernels."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque

import numpy as np

from ..base.resources import require_memory
from ..dsl.ir.primitives import Array

LEAST_POOLED_BYTES = 128 << 10


class _Lease(weakref.ref[Array]):
    """Watches the array through which a pooled block is in use."""

    __slots__ = ("block",)
    block: memoryview


class Pool:
    """It holds at most twice what has been in use at once, and no more than `most_idle` idle blocks."""

    def __init__(self, most_idle: int | None = None) -> None:
        self._idle: deque[memoryview] = deque(maxlen=most_idle)
        self._leases: dict[int, _Lease] = {}
        self._most_in_use = 0

    def take(self, size: int) -> Array:
        # Blocks come back whenever the collector runs, so this uses only a deque's atomic steps.
        # The last to have come back is the likeliest to be in cache.
        for _ in range(len(self._idle)):
            try:
                if len(block := self._idle.pop()) == size:
                    break
            except IndexError:
                continue
            self._idle.appendleft(block)
        else:
            self._make_room(size)
            block = fresh(size).data
        array = np.frombuffer(block, np.uint8)  # every view of it keeps it alive
        lease = _Lease(array, self._take_back)
        lease.block, self._leases[id(lease)] = block, lease
        return array

    def _make_room(self, size: int) -> None:
        if not self._idle:
            return
        in_use = size + sum(len(lease.block) for lease in list(self._leases.values()))
        self._most_in_use = max(self._most_in_use, in_use)
        excess = in_use + sum(map(len, list(self._idle))) - 2 * self._most_in_use
        with contextlib.suppress(IndexError):
            while excess > 0:
                excess -= len(self._idle.popleft())

    def _take_back(self, lease: _Lease) -> None:
        self._idle.append(self._leases.pop(id(lease)).block)


def fresh(size: int) -> Array:
    require_memory(size, "this tensor")
    return np.empty(size, np.uint8)
