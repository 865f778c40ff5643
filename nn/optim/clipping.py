"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ops
from ...tracing.function import op
from ...tracing.notation import compute
from ...tracing.tensor import Tensor


@op
def grad_norm(grads: Sequence[Tensor | None]) -> Tensor:
    """Compute the L2 norm of all the gradients together.

    >>> optim.grad_norm([eg.tensor([3.0]), eg.tensor([4.0])]).item()
    5.0
    """
    squares = [ops.square(g.to(g.dtype.working)).sum() for g in grads if g is not None]
    return compute(lambda: ops.sqrt(sum(square[()] for square in squares)))


@op
def clip_grad_norm(grads: Sequence[Tensor | None], max_norm: float) -> list[Tensor | None]:
    """Return the gradients, scaled down together if their norm exceeds `max_norm`.

    >>> grads = optim.clip_grad_norm([eg.tensor([3.0]), eg.tensor([4.0])], max_norm=1.0)
    >>> [round(grad.item(), 3) for grad in grads]
    [0.6, 0.8]
    """
    norm = grad_norm(grads)
    scale = compute(lambda: ops.minimum(max_norm / (norm[()] + 1e-6), 1))
    return [None if g is None else (g * scale).to(g.dtype) for g in grads]
