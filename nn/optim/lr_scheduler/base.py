"""What all schedulers share: counting steps, setting the rates, and saving their place."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from ....base.errors import ArgumentError
from ....tracing.floats import runtime_float
from ....tracing.tensor import Tensor
from ..optimizer import Optimizer, require_outside_jit


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


class LRScheduler:
    """Changes an optimizer's rates at each `step`.

    A subclass defines `get_lr`: each group's rate, now that `last_epoch` steps have been taken.
    """

    _is_initial = False  # true in the step that the constructor takes
    _unsaved: tuple[str, ...] = ("optimizer", "_is_initial")

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        groups = optimizer.param_groups
        require(
            last_epoch == -1 or all("initial_lr" in group for group in groups),
            f"to go on from last_epoch={last_epoch}, each group needs its 'initial_lr'; "
            "load the optimizer's state first",
        )
        self.base_lrs = [float(g.setdefault("initial_lr", float(g["lr"]))) for g in groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        require_outside_jit("making a scheduler")
        require(
            isinstance(optimizer, Optimizer),
            f"a scheduler takes an eingrad optimizer, not a {type(optimizer).__name__}",
        )
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _start(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _for_each_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        require(len(values) == count, f"{name} has {len(values)} entries for {count} groups")
        return values

    def _set_rates(self, rates: Iterable[float]) -> None:
        groups, rates = self.optimizer.param_groups, [float(rate) for rate in rates]
        require(
            len(rates) == len(groups),
            f"this scheduler was made for {len(rates)} parameter groups, and the optimizer has "
            f"{len(groups)}; make it again",
        )
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = group["lr"].assign(rate) if isinstance(group["lr"], Tensor) else rate
        self._last_lr = self._rates()

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr method")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch` if nothing else had changed them."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        def rate(k: int) -> float:
            return runtime_float(lambda: self._last_lr[k], (id(self), k))

        return [rate(k) for k in range(len(self._last_lr))]

    def step(self, epoch: int | None = None) -> None:
        """Set the next rates. Given `epoch`, jump there, and start again from the initial ones."""
        require_outside_jit("a scheduler's step")
        self._step_count += 1
        if epoch is None:
            self.last_epoch += 1
            self._set_rates(self.get_lr())
        else:
            self._jump_to(epoch)

    def _jump_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """Plain values, fit for a checkpoint's `extra`. The rates in use are the optimizer's to save."""
        return {name: copy.copy(x) for name, x in vars(self).items() if name not in self._unsaved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        require_outside_jit("loading a scheduler's state")
        if state_dict.keys() == {"last_epoch", "base_lrs"}:  # the first format, which set the rates
            self.base_lrs = list(state_dict["base_lrs"])
            self._jump_to(state_dict["last_epoch"])
            return
        missing = [name for name in self.state_dict() if name not in state_dict]
        require(
            not missing,
            f"the state is not that of {type(self).__name__}: it lacks {', '.join(missing)}",
        )
        self._restore(state_dict)

    def _restore(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: copy.copy(x) for name, x in state.items()})
