"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ... import ops
from ...base.errors import ArgumentError
from ...tracing.tensor import Tensor
from .optimizer import Optimizer


class SGD(Optimizer):
    """Moves each weight against its gradient, or with `momentum`, against a decaying sum of them."""

    slots = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ArgumentError("Nesterov momentum needs a momentum above zero, and no dampening")
        settings = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
        }
        super().__init__(params, settings | {"nesterov": nesterov, "maximize": maximize})

    def state_of(self, param: Tensor, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """The step is counted only to tell the buffer's first, which takes the gradient undamped."""
        if settings["momentum"] == 0:
            return {}
        state = self.state.setdefault(param, {})
        state["step"] = 0 if state.get("momentum_buffer") is None else state.get("step", 1)
        return super().state_of(param, settings)

    def update(
        self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> None:
        weights, momentum = param.to(param.dtype.working), settings["momentum"]
        grad = (-grad if settings["maximize"] else grad).to(weights.dtype)
        if settings["weight_decay"] != 0:
            grad = grad + settings["weight_decay"] * weights
        if momentum != 0:
            velocity = state["momentum_buffer"]
            later = momentum * velocity + (1 - settings["dampening"]) * grad
            velocity.assign(ops.where(state["step"] == 1, grad, later))
            grad = grad + momentum * velocity if settings["nesterov"] else velocity
        param.assign(weights - settings["lr"] * grad)
