"""Ctrl-C and SIGTERM, postponed until the training step in hand is done and saved."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(KeyboardInterrupt):
    """Says that the signal numbered `signal` stopped training, and that `step` steps are saved.

    >>> import signal
    >>> model = nn.Linear(1, 1)
    >>> loop = nn.TrainingLoop(model, optim.SGD(model.parameters()), lambda x: model(x).sum())
    >>> def terminate(loss, seconds):
    ...     signal.raise_signal(signal.SIGTERM)
    >>> try:
    ...     loop.run(lambda step: [eg.ones(1, 1)], 100, checkpoint="run", on_step=terminate)
    ... except nn.Stopped as stop:
    ...     print(stop)
    signal 15 stopped training; step 1 is saved
    """

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(signal, step)
        self.signal, self.step = signal, step

    def __str__(self) -> str:
        return f"signal {self.signal} stopped training; step {self.step} is saved"


@contextmanager
def postponed_signals(enabled: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, if enabled. A second one of a kind acts as usual."""
    received: list[int] = []
    # Python lets only the main thread handle signals.
    can_handle = enabled and threading.current_thread() is threading.main_thread()
    before = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if can_handle
    }

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, before[signal.Signals(number)])

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
