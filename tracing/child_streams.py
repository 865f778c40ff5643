"""Gives each child process, forked or spawned, a random stream that follows from its parent's.

Otherwise data-loading workers would all draw the same numbers, and again in every epoch.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
from typing import Any

import numpy as np

from ..runtime.cpu import CPU
from ..runtime.device import DeviceArray
from .random import default_generator

_forking = threading.local()
_parents_memory: list[Any] = []  # a forked child must not give a GPU's memory back


def _next_seed() -> int:
    """In the parent, whose own draws stay as they were."""
    seed, draws = default_generator.state.backing.array.read().view(np.uint64).tolist()
    default_generator.children += 1
    sequence = np.random.SeedSequence(seed, spawn_key=(draws, default_generator.children))
    return int(sequence.generate_state(1, np.uint64).view(np.int64)[0])


def _adopt(seed: int) -> _SpawnedStream:
    """In the child. The backing stays the same, since traces hold it."""
    backing = default_generator.state.backing
    _parents_memory.append(backing.memory)
    backing.memory, backing.device = DeviceArray.holding(np.array([seed, 0], np.int64), CPU), CPU
    default_generator.children = 0
    return _SpawnedStream()


class _SpawnedStream:
    """Pickled with each process that is spawned, and unpickled there once its script is imported."""

    def __reduce__(self) -> Any:
        return _adopt, (_next_seed(),)


os.register_at_fork(
    before=lambda: setattr(_forking, "seed", _next_seed()),
    after_in_child=lambda: _adopt(_forking.seed),
)
# Every Process takes a copy of this dict to its child.
multiprocessing.current_process()._config["eingrad"] = _SpawnedStream()  # type: ignore[attr-defined]
