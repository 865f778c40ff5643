"""Rate schedules with PyTorch's names. Step them outside `jit`; a new rate needs no recompile.

Each sets every group's rate from the one that it started with, so use one schedule at a time.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...dsl.errors import TraceError
from ...runtime.trace import current_trace
from .optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "ExponentialLR", "LambdaLR", "LinearLR", "MultiStepLR", "StepLR"]


class _Schedule:
    def __init__(self, optimizer: Optimizer, rate: Callable[[float, int], float]) -> None:
        self.optimizer, self._rate = optimizer, rate
        self.load_state_dict({"last_epoch": 0, "base_lrs": self.get_last_lr()})

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        self.load_state_dict(self.state_dict() | {"last_epoch": self.last_epoch + 1})

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, fit for a checkpoint's `extra`."""
        return {"last_epoch": self.last_epoch, "base_lrs": self.base_lrs}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if current_trace():
            raise TraceError("a schedule's step would run only while tracing; call it outside jit")
        self.last_epoch: int = state_dict["last_epoch"]
        self.base_lrs = list(state_dict["base_lrs"])
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = self._rate(base, self.last_epoch)


class LambdaLR(_Schedule):
    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        super().__init__(optimizer, lambda base, t: base * lr_lambda(t))


class StepLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, lambda t: gamma ** (t // step_size))


class MultiStepLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        ordered = sorted(milestones)
        super().__init__(optimizer, lambda t: gamma ** bisect.bisect_right(ordered, t))


class ExponentialLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, lambda t: gamma**t)


class LinearLR(LambdaLR):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        super().__init__(
            optimizer,
            lambda t: start_factor + (end_factor - start_factor) * min(t / total_iters, 1),
        )


class CosineAnnealingLR(_Schedule):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        super().__init__(
            optimizer,
            lambda base, t: eta_min + (base - eta_min) * (1 + math.cos(math.pi * t / T_max)) / 2,
        )
