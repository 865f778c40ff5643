"""LAMB (You et al., 2019): Adam's direction, scaled for each tensor to the size of its weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ... import ops
from ...base.errors import ShapeError
from ...tracing.function import op
from ...tracing.notation import compute
from ...tracing.tensor import Tensor, as_tensor
from .optimizer import Optimizer


@op
def lamb_update(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute a step of `LAMB` without changing anything: the new weights and the two new moments.

    Each keeps its dtype, and half types work in float32. `step` counts from 1; pass it as a tensor and
    it needs no recompile.

    >>> weight, grad, zeros = eg.tensor([3.0, 4.0]), eg.tensor([1.0, 0.0]), eg.zeros(2)
    >>> new, exp_avg, exp_avg_sq = optim.lamb_update(weight, grad, zeros, zeros, step=1, lr=0.1)
    >>> new.tolist()
    [2.5, 4.0]
    """
    if len({x.shape for x in (param, grad, exp_avg, exp_avg_sq)}) > 1:
        raise ShapeError(
            f"the gradient and the moments must have the parameter's shape, {param.shape}"
        )
    (beta1, beta2), dtype, t = betas, param.dtype.working, as_tensor(step).double()
    w, g, m, v = (x.to(dtype) for x in (param, grad, exp_avg, exp_avg_sq))
    first, second = compute(
        lambda: ((1 - beta1 ** t[()]).to(dtype), (1 - beta2 ** t[()]).to(dtype))
    )
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    direction = m / first / ((v / second).sqrt() + eps) + weight_decay * w
    size, length = w.norm(), direction.norm()
    trust = ops.where((size == 0) | (length == 0), 1, size / length)
    return (w - lr * trust * direction).to(param.dtype), m.to(exp_avg.dtype), v.to(exp_avg_sq.dtype)


class LAMB(Optimizer):
    """Moves each tensor in Adam's direction, by `lr` times the norm of its weights.

    >>> weight = nn.Parameter([3.0, 4.0])
    >>> optim.LAMB([weight], lr=0.1).step([eg.tensor([1.0, 0.0])])
    >>> weight.tolist()
    [2.5, 4.0]
    """

    slots = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def update(
        self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> None:
        held = param, state["exp_avg"], state["exp_avg_sq"]
        for x, new in zip(
            held, lamb_update(param, grad, *held[1:], state["step"], **settings), strict=True
        ):
            x.assign(new)
