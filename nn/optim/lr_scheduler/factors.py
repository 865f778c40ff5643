"""Schedulers that scale the rate. All but `LambdaLR` scale the one that they find, so they chain."""

from __future__ import annotations

import bisect
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..optimizer import Optimizer
from .base import LRScheduler, require

Factor = Callable[[int], float]


class _FromFunctions(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas: list[Factor] = self._for_each_group("lr_lambda", lr_lambda)
        require(all(map(callable, self.lr_lambdas)), "lr_lambda must be a function of the epoch")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: Sequence[float]) -> list[float]:
        # If a group has been added since, `_set_rates` says so.
        return [rate * f(self.last_epoch) for rate, f in zip(rates, self.lr_lambdas, strict=False)]

    def state_dict(self) -> dict[str, Any]:
        """Of a callable object, its attributes are saved. Of a function, nothing is."""
        saved = [None if inspect.isroutine(f) else dict(vars(f)) for f in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": saved}

    def _restore(self, state: Mapping[str, Any]) -> None:
        for f, saved in zip(self.lr_lambdas, state["lr_lambdas"], strict=True):
            if saved:
                vars(f).update(saved)
        super()._restore({**state, "lr_lambdas": self.lr_lambdas})


class LambdaLR(_FromFunctions):
    """Sets the rate to the initial one times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_FromFunctions):
    """Each step multiplies the rate by `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._is_initial else self._scaled(self._rates())


class _Scaling(LRScheduler):
    def _change(self, epoch: int) -> float:
        """What the step to `epoch` multiplies the rate by."""
        raise NotImplementedError

    def _share(self, epoch: int) -> float:
        """The product of all changes up to `epoch`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        return [rate * self._change(self.last_epoch) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self._share(self.last_epoch) for base in self.base_lrs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        require(step_size > 0, f"step_size must be positive, not {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma if epoch != 0 and epoch % self.step_size == 0 else 1

    def _share(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        # A list, since JSON would turn the keys of PyTorch's Counter into text.
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones.count(epoch)

    def _share(self, epoch: int) -> float:
        return self.gamma ** bisect.bisect_right(self.milestones, epoch)

    def _restore(self, state: Mapping[str, Any]) -> None:
        milestones = sorted(map(float, Counter(state["milestones"]).elements()))
        super()._restore({**state, "milestones": milestones})


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma

    def _share(self, epoch: int) -> float:
        return self.gamma**epoch


class ConstantLR(_Scaling):
    """Holds the rate at `factor` times its value for `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(0 <= factor <= 1, f"factor must be from 0 to 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1

    def _share(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1


class LinearLR(_Scaling):
    """Scales the rate by a factor that moves from `start_factor` to `end_factor` in a straight line."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(
            0 < start_factor <= 1 and 0 <= end_factor <= 1,
            "start_factor must be above 0 and at most 1, and end_factor from 0 to 1, "
            f"not {start_factor} and {end_factor}; for a rise from zero, use LambdaLR",
        )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        if self._is_initial or epoch > self.total_iters:
            return 1
        return self._share(epoch) / self._share(epoch - 1)

    def _share(self, epoch: int) -> float:
        progress = min(epoch / self.total_iters, 1)
        return self.start_factor + (self.end_factor - self.start_factor) * progress


class PolynomialLR(_Scaling):
    """Scales the rate by the share of `total_iters` that is left, to the given power."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        if self._is_initial or epoch > self.total_iters:
            return 1
        return self._share(epoch) / self._share(epoch - 1)

    def _share(self, epoch: int) -> float:
        return float(max(1 - epoch / self.total_iters, 0) ** self.power)
