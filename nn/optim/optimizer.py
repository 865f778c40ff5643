"""What all optimizers share: parameter groups, state, and settings that change with no recompile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from ... import ops
from ...dsl.errors import ArgumentError, ShapeError
from ...runtime.floats import runtime_float
from ...runtime.function import op
from ...runtime.guards import Watched, assume
from ...runtime.tensor import Tensor, as_tensor
from ..module import UninitializedParameter, assign_all, require_same_keys


class Optimizer(Watched):
    """Subclasses name their per-parameter state in `slots`, and define `update`.

    `params` is a list of tensors, or of dicts with a "params" entry and settings of their own.
    """

    slots: tuple[str, ...] = ()

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise ArgumentError("an optimizer takes a list of parameters, not one tensor")
        self.defaults = dict(defaults)
        self.param_groups: tuple[dict[str, Any], ...] = ()
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        given = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self.state:
            raise ArgumentError("the optimizer got no parameters")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if unknown := param_group.keys() - {"params", "name", *self.defaults}:
            raise ArgumentError(
                f"{type(self).__name__} has no setting called {', '.join(sorted(unknown))}"
            )
        params = param_group["params"]
        group = (
            self.defaults
            | dict(param_group)
            | {"params": (params,) if isinstance(params, Tensor) else tuple(params)}
        )
        self.check_settings(group)
        state = {}
        for param in group["params"]:
            if not (isinstance(param, Tensor) and param.dtype.is_floating_point):
                raise ArgumentError(
                    f"an optimizer trains eingrad tensors of floats, not {type(param).__name__}"
                )
            if isinstance(param, UninitializedParameter):
                raise ArgumentError(
                    "a lazy module has no weights yet; call the model once before making its optimizer"
                )
            if param in self.state or param in state:
                raise ArgumentError(
                    f"a parameter of shape {param.shape} was given to the optimizer twice"
                )
            state[param] = {
                slot: ops.zeros_like(param, dtype=param.dtype.working)
                for slot in self.slots_for(group)
            }
            state[param]["step"] = ops.zeros((), dtype="int64", device=param.device)
        self.state = self.state | state
        self.param_groups = (*self.param_groups, group)

    def check_settings(self, group: Mapping[str, Any]) -> None:
        for name, value in group.items():
            if isinstance(value, int | float) and not value >= 0:
                raise ArgumentError(f"{name} cannot be {value}")
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ArgumentError(f"betas must be from 0 up to 1, not {group['betas']}")

    def slots_for(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self.slots

    @property
    def params(self) -> list[Tensor]:
        """The parameters that are trained, in the order in which `step` takes their gradients."""
        everything = list(self.state)
        trained = assume(
            lambda: tuple([getattr(param, "requires_grad", True) for param in everything])
        )
        return [param for param, is_trained in zip(everything, trained, strict=True) if is_trained]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's, and takes no recompile."""
        rate: float = _setting(self.param_groups[0], "lr")
        return rate

    @lr.setter
    def lr(self, rate: float) -> None:
        self.check_settings({"lr": rate})
        for group in self.param_groups:
            group["lr"] = rate

    def step(self, grads: Iterable[Any]) -> None:
        """Update each of `params` by its gradient; one whose gradient is None is left alone."""
        _step(self, list(grads))

    def update(
        self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> None:
        """Assign the new values. `state["step"]` already counts this step."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """The state tensors themselves, each under its parameter's position and its name."""
        return {
            f"{k}.{slot}": x
            for k, state in enumerate(self.state.values())
            for slot, x in state.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        require_same_keys(self.state_dict(), state_dict)
        assign_all(self.state_dict(), state_dict)


def _setting(group: Mapping[str, Any], name: str) -> Any:
    """In a trace, a number is read again at each call, and anything else selects the trace."""
    value = group[name]
    if isinstance(value, tuple | list):

        def item(k: int) -> float:
            return runtime_float(lambda: float(group[name][k]), (id(group), name, k))

        return tuple(map(item, range(len(value))))
    if type(value) is not bool and isinstance(value, Real):
        return runtime_float(lambda: float(group[name]), (id(group), name))
    return assume(lambda: group[name])


def optimizer_step(optimizer: Optimizer, grads: Sequence[Any]) -> None:
    params = optimizer.params
    if len(grads) != len(params):
        raise ArgumentError(
            f"step got {len(grads)} gradients for {len(params)} parameters; take them for opt.params"
        )
    grad_of = {
        param: as_tensor(grad)
        for param, grad in zip(params, grads, strict=True)
        if grad is not None
    }
    for param, grad in grad_of.items():
        if grad.shape != param.shape:
            raise ShapeError(
                f"a gradient of shape {grad.shape} is not that of a parameter of shape {param.shape}"
            )
    for group in optimizer.param_groups:
        settings = {name: _setting(group, name) for name in optimizer.defaults}
        for param in filter(grad_of.__contains__, group["params"]):
            state = optimizer.state[param]
            state["step"].add_(1)
            optimizer.update(param, grad_of[param], state, settings)


_step = op(optimizer_step)
