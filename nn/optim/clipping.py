"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ops
from ...tracing.function import op
from ...tracing.notation import compute
from ...tracing.tensor import Tensor


@op
def grad_norm(grads: Sequence[Tensor | None], norm_type: float = 2) -> Tensor:
    """Compute the norm of all the gradients together.

    >>> optim.grad_norm([eg.tensor([3.0]), eg.tensor([4.0])]).item()
    5.0
    """
    if norm_type != 2:
        norms = [g.to(g.dtype.working).norm(float(norm_type)) for g in grads if g is not None]
        return ops.stack(norms).norm(float(norm_type))
    squares = [ops.square(g.to(g.dtype.working)).sum() for g in grads if g is not None]
    return compute(lambda: ops.sqrt(sum(square[()] for square in squares)))


@op
def clip_grad_norm(grads: Sequence[Tensor | None], max_norm: float) -> list[Tensor | None]:
    """Return the gradients, scaled down together if their norm exceeds `max_norm`.

    >>> grads = optim.clip_grad_norm([eg.tensor([3.0]), eg.tensor([4.0])], max_norm=1.0)
    >>> [round(grad.item(), 3) for grad in grads]
    [0.6, 0.8]
    """
    return scaled_to(grads, max_norm, grad_norm(grads))


def scaled_to(grads: Sequence[Tensor | None], max_norm: float, norm: Tensor) -> list[Tensor | None]:
    scale = compute(lambda: ops.minimum(max_norm / (norm[()] + 1e-6), 1))
    return [None if g is None else (g * scale).to(g.dtype) for g in grads]
