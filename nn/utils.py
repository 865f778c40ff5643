"""PyTorch's `nn.utils`: clipping the `grad` of parameters in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..base.errors import NotFiniteError
from ..tracing.function import op
from ..tracing.grad_mode import no_grad
from ..tracing.tensor import Tensor, tensor
from .optim.clipping import grad_norm, scaled_to

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _grads_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    grads = (p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters))
    return [grad for grad in grads if grad is not None]


@op
def clip_in_place(grads: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
    norm = grad_norm(grads, norm_type)
    for grad, clipped in zip(grads, scaled_to(grads, max_norm, norm), strict=True):
        grad.assign(clipped)
    return norm


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the parameters' gradients down together if their norm exceeds `max_norm`, and return that norm.

    They are always taken all at once, whatever `foreach` says.

    >>> w = nn.Parameter([3.0, 4.0])
    >>> (w * w / 2).sum().backward()
    >>> nn.utils.clip_grad_norm_([w], 1.0), w.grad
    (tensor(5.), tensor([0.6, 0.8]))
    """
    if not (grads := _grads_of(parameters)):
        return tensor(0.0)
    order = float(norm_type) if isinstance(norm_type, str) else norm_type
    if error_if_nonfinite and not grad_norm(grads, order).isfinite():
        raise NotFiniteError("the gradients' norm is not finite, so they cannot be clipped")
    return clip_in_place(grads, max_norm, order)


@op
def clamp_in_place(grads: Sequence[Tensor], limit: float) -> None:
    for grad in grads:
        grad.clamp_(-limit, limit)


@no_grad
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Bring each element of the parameters' gradients to within `clip_value` of zero.

    >>> w = nn.Parameter([1.0, -4.0])
    >>> (w * w).sum().backward()
    >>> nn.utils.clip_grad_value_([w], 3.0)
    >>> w.grad
    tensor([ 2., -3.])
    """
    clamp_in_place(_grads_of(parameters), clip_value)
