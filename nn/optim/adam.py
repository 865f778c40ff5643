"""Adam (Kingma and Ba), and AdamW (Loshchilov and Hutter). Each makes one pass over a parameter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ... import ops
from ...tracing.notation import compute
from ...tracing.tensor import Tensor
from .optimizer import Optimizer


class Adam(Optimizer):
    """Moves each weight by its gradient's running mean, over the root of its running mean square."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "amsgrad": amsgrad,
                "maximize": maximize,
                "decoupled_weight_decay": decoupled_weight_decay,
            },
        )

    def _loaded_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        # Older files lack this setting.
        decoupled = saved.get("decoupled_weight_decay", self.defaults["decoupled_weight_decay"])
        return super()._loaded_settings(
            {**saved, "decoupled_weight_decay": decoupled or isinstance(self, AdamW)}
        )

    def slots_for(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]

    def update(
        self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> None:
        (beta1, beta2), lr, decay = settings["betas"], settings["lr"], settings["weight_decay"]
        dtype, step = param.dtype.working, state["step"]
        step_size, damping = compute(
            lambda: (
                (lr / (1 - beta1 ** step[()].to("float64"))).to(dtype),
                ops.rsqrt(1 - beta2 ** step[()].to("float64")).to(dtype),
            )
        )
        mean, mean_square = state["exp_avg"], state["exp_avg_sq"]
        is_decoupled = settings["decoupled_weight_decay"]

        def g(*i: Any) -> Any:
            slope = (-grad[i] if settings["maximize"] else grad[i]).to(dtype)
            return slope if is_decoupled or decay == 0 else slope + decay * param[i].to(dtype)

        def moved(*i: Any) -> Any:
            weight = param[i].to(dtype) * (1 - lr * decay) if is_decoupled else param[i]
            return weight - step_size * mean[i] / (ops.sqrt(spread[i]) * damping + settings["eps"])

        mean.assign(compute(lambda *i: beta1 * mean[i] + (1 - beta1) * g(*i), param.shape))
        mean_square.assign(
            compute(lambda *i: beta2 * mean_square[i] + (1 - beta2) * g(*i) ** 2, param.shape)
        )
        spread = state["max_exp_avg_sq"] if settings["amsgrad"] else mean_square
        if spread is not mean_square:
            spread.assign(ops.maximum(spread, mean_square))
        param.assign(compute(moved, param.shape))


class AdamW(Adam):
    """Updates as Adam does, but shrinks the weights by `weight_decay` apart from the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
        )
