"""Schedulers that follow a cosine, or rise and then fall."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..optimizer import Optimizer, require_outside_jit
from .base import LRScheduler, require


def _height(progress: float) -> float:
    """Half a cosine wave, from 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` in `T_max` steps. It scales the rate that it finds, so it chains."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        require(T_max > 0, f"T_max must be positive, not {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        floor, before = self.eta_min, self.last_epoch - 1
        height = _height(self.last_epoch / self.T_max)
        if before % (2 * self.T_max) == self.T_max:  # at the floor, there is nothing to scale
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - floor) * height for rate, base in pairs]
        change = height / _height(before / self.T_max)
        return [floor + (rate - floor) * change for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        height = _height(self.last_epoch / self.T_max)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follows a cosine over `T_0` steps, again and again, each `T_mult` times as long as the last."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        require(
            all(isinstance(n, int) and n > 0 for n in (T_0, T_mult)),
            f"T_0 and T_mult must be positive integers, not {T_0} and {T_mult}",
        )
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        height = _height(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """`epoch` may be a fraction, to move within an epoch."""
        require_outside_jit("a scheduler's step")
        if epoch is None and self.last_epoch >= 0:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            epoch = epoch or 0
            require(epoch >= 0, f"epoch cannot be {epoch}")
            self.last_epoch, self.T_i = math.floor(epoch), self.T_0
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and falls far below its start, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts: Any = (epochs, steps_per_epoch) if total_steps is None else (total_steps,)
        require(
            all(isinstance(count, int) and count > 0 for count in counts),
            "give total_steps, or both epochs and steps_per_epoch, as positive integers",
        )
        require(0 <= pct_start <= 1, f"pct_start must be from 0 to 1, not {pct_start}")
        require(
            anneal_strategy in ("cos", "linear"),
            f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}",
        )
        require(
            not cycle_momentum or bool(optimizer.defaults.keys() & {"momentum", "betas"}),
            f"{type(optimizer).__name__} has no momentum to cycle; pass cycle_momentum=False",
        )
        self.total_steps: int = math.prod(counts)
        self.cycle_momentum, self._anneal_func_type = cycle_momentum, anneal_strategy
        self._schedule_phases = _phases(self.total_steps, pct_start, three_phase)

        peaks = self._for_each_group("max_lr", max_lr)
        starts = [peak / div_factor for peak in peaks]
        limits = {"initial_lr": starts, "max_lr": peaks}
        limits["min_lr"] = [start / final_div_factor for start in starts]
        if cycle_momentum:
            limits["max_momentum"] = self._for_each_group("max_momentum", max_momentum)
            limits["base_momentum"] = self._for_each_group("base_momentum", base_momentum)
        if last_epoch == -1:
            for k, group in enumerate(optimizer.param_groups):
                group.update({name: values[k] for name, values in limits.items()})
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, groups = self.last_epoch, self.optimizer.param_groups
        require(
            step <= self.total_steps,
            f"OneCycleLR was made for {self.total_steps} steps, and this is step {step}",
        )
        require(
            all("max_lr" in group for group in groups),
            "a parameter group has no 'max_lr', so it is not in this cycle; make the scheduler again",
        )
        start = 0.0
        for phase in self._schedule_phases:
            if step <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        require(
            phase["end_step"] != start,
            "a phase of this cycle has no length; change pct_start or the number of steps",
        )
        progress = (step - start) / (phase["end_step"] - start)
        left = _height(progress) if self._anneal_func_type == "cos" else 1 - progress

        def current(group: dict[str, Any], setting: str) -> float:
            first, last = group[phase[f"start_{setting}"]], group[phase[f"end_{setting}"]]
            return float(last + (first - last) * left)

        for group in groups if self.cycle_momentum else ():
            if "betas" in self.optimizer.defaults:
                group["betas"] = (current(group, "momentum"), *group["betas"][1:])
            else:
                group["momentum"] = current(group, "momentum")
        return [current(group, "lr") for group in groups]


def _phases(steps: int, rising_share: float, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase's last step, and the keys of a group that hold its first and last values."""
    peak = rising_share * steps - 1
    corners = [(0.0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
    corners += [(2 * peak, "initial_lr", "max_momentum")] * three_phase
    corners += [(steps - 1, "min_lr", "max_momentum")]
    names = "start_lr", "start_momentum", "end_step", "end_lr", "end_momentum"
    return [dict(zip(names, (*a[1:], *b), strict=True)) for a, b in itertools.pairwise(corners)]
