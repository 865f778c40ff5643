"""Loss scaling, which keeps small gradients from vanishing in float16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

from ... import ops
from ...base.errors import ArgumentError
from ...tracing.differentiate import unreached_among
from ...tracing.function import op
from ...tracing.grad_mode import no_grad
from ...tracing.tensor import Tensor, portable, tensor
from ...tracing.trace import current_trace
from ...tracing.watched import Watched
from ..module import assign_all, require_same_keys
from .optimizer import Optimizer, settings_of


class GradScaler(Watched):
    """Scales the loss up, so that small gradients do not vanish in float16.

    Take the gradients of `scale(loss)`, `unscale` them, clip them if you like, and `step`. A step whose
    gradients are not finite is skipped, and lowers the scale. `growth_interval` good steps in a row
    raise it. All of this happens on the device. PyTorch's order works too: `scale(loss).backward()`,
    perhaps `unscale_(optimizer)`, `step(optimizer)` and `update()`.

    >>> weight, scaler = nn.Parameter([1.0]), optim.GradScaler(init_scale=1024)
    >>> scaler.step(optim.SGD([weight]), [eg.tensor([np.inf])])
    >>> weight.tolist(), scaler.get_scale()
    ([1.0], 512.0)
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and 0 < backoff_factor < 1 < growth_factor and growth_interval > 0):
            raise ArgumentError(
                "a GradScaler needs a positive scale and interval, and 0 < backoff_factor < 1 < growth_factor"
            )
        self.growth_factor, self.backoff_factor = growth_factor, backoff_factor
        self.growth_interval, self.enabled = growth_interval, enabled
        init_scale = init_scale if enabled else 1
        self._scale, self._good_steps = portable(tensor(float(init_scale))), portable(tensor(0))
        self._unscaled: tuple[Optimizer, ...] = ()  # since the last `update`, as is the next
        self._is_finite: Tensor | None = None

    def get_scale(self) -> float:
        return float(self._scale)

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self._scale

    def unscale(self, grads: Sequence[Tensor]) -> list[Tensor]:
        return [(grad.to(grad.dtype.working) / self._scale) for grad in grads]

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the `grad` of each of its parameters, in place."""
        if any(optimizer is other for other in self._unscaled):
            raise ArgumentError(
                "these gradients are unscaled already; call update() after each step"
            )
        grads = [param.grad for param in optimizer.params]
        with no_grad():
            _unscale_in_place([grad for grad in grads if grad is not None], self._scale)
        self._unscaled += (optimizer,)

    def step(self, optimizer: Optimizer, grads: Sequence[Tensor | None] | None = None) -> None:
        """Step by `grads`, and adapt the scale. Or, with none, by each `grad`, and wait for `update`."""
        is_whole = grads is not None
        if grads is None:
            if not any(optimizer is other for other in self._unscaled):
                self.unscale_(optimizer)
            grads = [param.grad for param in optimizer.params]
        if not self.enabled:
            optimizer.step(grads)
            return
        with nullcontext() if current_trace() else no_grad():
            is_finite = _step_if_finite(optimizer, list(grads))
        if is_whole:
            _adapt(self, is_finite)
        else:
            self._is_finite = is_finite if self._is_finite is None else is_finite & self._is_finite

    def update(self) -> None:
        """Adapt the scale, once each optimizer has stepped by `grad`."""
        if self._is_finite is not None:
            _adapt(self, self._is_finite)
        elif self.enabled:
            raise ArgumentError("update() must follow a step(optimizer)")
        self._unscaled, self._is_finite = (), None

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        require_same_keys(self.state_dict(), state_dict)
        assign_all(self.state_dict(), state_dict)


def unscale_in_place(grads: Sequence[Tensor], scale: Tensor) -> None:
    for grad in grads:
        grad.assign(grad.to(grad.dtype.working) / scale)


def step_if_finite(optimizer: Optimizer, grads: Sequence[Tensor | None]) -> Tensor:
    given = [grad for grad in grads if grad is not None]
    is_finite = reduce(ops.logical_and, (ops.isfinite(grad).all() for grad in given))
    unused = set(unreached_among(grads))
    trained = {
        param
        for k, param in enumerate(optimizer.params)
        if k not in unused and grads[k] is not None
    }
    state = [
        x
        for group in optimizer.param_groups
        for param in filter(trained.__contains__, group["params"])
        for x in (param, *optimizer.state_of(param, settings_of(optimizer, group)).values())
        if isinstance(x, Tensor)
    ]
    before = [x.clone() for x in state]
    optimizer.step(grads)
    for x, old in zip(state, before, strict=True):
        x.assign(ops.where(is_finite, x, old))
    return is_finite


def adapt(scaler: GradScaler, is_finite: Tensor) -> None:
    scale, good_steps = scaler.state_dict().values()
    grows = good_steps + 1 >= scaler.growth_interval
    grown = scale * scaler.growth_factor
    kept = ops.where(grows & ops.isfinite(grown), grown, scale)
    scale.assign(ops.where(is_finite, kept, scale * scaler.backoff_factor))
    good_steps.assign(ops.where(is_finite & ~grows, good_steps + 1, 0))


_unscale_in_place, _step_if_finite, _adapt = op(unscale_in_place), op(step_if_finite), op(adapt)
