"""Gradient accumulation, for a batch that is too large to run at once."""

from __future__ import annotations

from collections.abc import Iterable

from ... import ops
from ...base.errors import ShapeError
from ...tracing.differentiate import unreached_among, with_unreached
from ...tracing.tensor import Tensor, portable
from ...tracing.watched import Watched


class GradientAccumulator(Watched):
    """Averages the gradients of several small batches, to step as if on one large one.

    `add` each part's gradients, and then step on what `take` gives. Both work inside `jit`.

    >>> accumulator = optim.GradientAccumulator([nn.Parameter([0.0])])
    >>> accumulator.add([eg.tensor([1.0])])
    >>> accumulator.add([eg.tensor([3.0])])
    >>> accumulator.take()[0].tolist()
    [2.0]
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._sums = [ops.zeros_like(param, dtype=param.dtype.working) for param in params]
        self._count = portable(ops.zeros(()))
        self._unused: tuple[int, ...] | None = None  # by every loss so far

    def add(self, grads: Iterable[Tensor]) -> None:
        """Add one gradient for each parameter to the sums."""
        grads = list(grads)
        if [grad.shape for grad in grads] != [total.shape for total in self._sums]:
            raise ShapeError(
                "these gradients do not have the shapes of the accumulator's parameters"
            )
        for total, grad in zip(self._sums, grads, strict=True):
            total.add_(grad)
        self._count.add_(1)
        earlier = self._unused
        self._unused = tuple(k for k in unreached_among(grads) if earlier is None or k in earlier)

    def take(self) -> list[Tensor]:
        """Return the mean of what was added, and start again."""
        means = [total / self._count.clamp(min=1) for total in self._sums]
        for total in (*self._sums, self._count):
            total.zero_()
        unused, self._unused = self._unused, None
        return with_unreached(means, unused or ())
