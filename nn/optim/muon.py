"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal for each matrix."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ... import ops
from ...base.errors import ArgumentError, ShapeError
from ...tracing.notation import compute
from ...tracing.tensor import Tensor
from .optimizer import Optimizer


def _orthogonalised(matrix: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """Push the singular values towards 1 by Newton-Schulz steps, in bfloat16 as PyTorch does."""
    if matrix.shape[0] > matrix.shape[1]:  # the other Gram matrix is smaller
        return _orthogonalised(matrix.t(), settings).t()
    a, b, c = settings["ns_coefficients"]
    x = matrix.bfloat16()
    x = x / x.norm().clamp(min=settings["eps"])
    for _ in range(int(settings["ns_steps"])):
        gram = x @ x.t()
        x = _combined(a, x, 1, _combined(b, gram, c, gram, gram), x)
    return x


def _combined(beta: float, x: Tensor, alpha: float, left: Tensor, right: Tensor) -> Tensor:
    """`beta * x + alpha * left @ right`, rounded only once, since the two terms nearly cancel."""
    return compute(
        lambda i, j: beta * x[i, j] + alpha * ops.sum(lambda k: left[i, k] * right[k, j])
    )


class Muon(Optimizer):
    """Moves each matrix against its momentum, with the singular values of that brought near 1.

    It takes only matrices. Give embeddings, biases and gains to another optimizer, such as `AdamW`.
    """

    slots = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        usual = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        steps = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, usual | steps | {"adjust_lr_fn": adjust_lr_fn})

    def check_settings(self, group: Mapping[str, Any]) -> None:
        super().check_settings(group)
        if (rule := group.get("adjust_lr_fn")) not in (None, "original", "match_rms_adamw"):
            raise ArgumentError(
                f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {rule!r}"
            )
        if "ns_coefficients" in group and len(group["ns_coefficients"]) != 3:
            raise ArgumentError(f"ns_coefficients must be three, not {group['ns_coefficients']}")
        for param in group.get("params", ()):
            if isinstance(param, Tensor) and param.ndim != 2:
                raise ShapeError(
                    f"Muon trains matrices, not shape {param.shape}; give that to another optimizer"
                )

    def update(
        self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> None:
        weights, average = param.to(param.dtype.working), state["momentum_buffer"]
        grad, lr, momentum = grad.to(weights.dtype), settings["lr"], settings["momentum"]
        average.lerp_(grad, 1 - momentum)
        direction = ops.lerp(grad, average, momentum) if settings["nesterov"] else average
        rows, columns = param.shape
        if settings["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / max(columns, 1)))
        change = _orthogonalised(direction, settings).to(weights.dtype)
        param.assign(weights * (1 - lr * settings["weight_decay"]) - lr * scale * change)
