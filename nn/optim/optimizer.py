"""What all optimizers share: parameter groups, state, and settings that change with no recompile."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any

from ...base.errors import ArgumentError, GradientError, ShapeError, TraceError
from ...runtime.foreign import is_array
from ...tracing.differentiate import unreached_among
from ...tracing.floats import runtime_float
from ...tracing.function import op
from ...tracing.grad_mode import differentiating, no_grad
from ...tracing.tensor import Tensor, as_tensor, tensor
from ...tracing.trace import current_trace
from ...tracing.watched import Watched, assume
from ..module import UninitializedParameter, zero_grads
from .state import assume_same_objects, fitted, nested

# What a group may hold besides its optimizer's settings. All but the first two are schedulers'.
_OTHER_KEYS = {"params", "name", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}


def require_outside_jit(action: str) -> None:
    if current_trace():
        raise TraceError(f"{action} would run only while tracing; call it outside jit")


class Optimizer(Watched):
    """Updates parameters by their `grad`, or by the gradients that `step` is given.

    Subclasses name their per-parameter state in `slots`, and define `update`.
    `params` is a list of tensors, or of dicts with a "params" entry and settings of their own.
    `param_groups` and `state` are PyTorch's, and may be changed between steps.
    """

    slots: tuple[str, ...] = ()
    _self_guarded = ("param_groups", "state")

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise ArgumentError("an optimizer takes a list of parameters, not one tensor")
        self.defaults = dict(defaults)
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._lent: weakref.WeakSet[Tensor] = weakref.WeakSet()  # what `state_dict` gave out
        given = _in_order(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self._all_params():
            raise ArgumentError("the optimizer got no parameters")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        require_outside_jit("making an optimizer, or adding a group to it,")
        if unknown := param_group.keys() - {*_OTHER_KEYS, *self.defaults}:
            raise ArgumentError(
                f"{type(self).__name__} has no setting called {', '.join(sorted(unknown))}"
            )
        group = self.defaults | dict(param_group) | {"params": _in_order(param_group["params"])}
        self.check_settings(group)
        seen = set(self._all_params())
        for param in group["params"]:
            if not (isinstance(param, Tensor) and param.dtype.is_floating_point):
                raise ArgumentError(
                    f"an optimizer trains eingrad tensors of floats, not {type(param).__name__}"
                )
            if isinstance(param, UninitializedParameter):
                raise ArgumentError(
                    "a lazy module has no weights yet; call the model once before making its optimizer"
                )
            if param in seen:
                raise ArgumentError(
                    f"a parameter of shape {param.shape} was given to the optimizer twice"
                )
            seen.add(param)
        self.param_groups.append(group)

    def check_settings(self, group: Mapping[str, Any]) -> None:
        for name, value in group.items():
            if isinstance(value, int | float) and not value >= 0:
                raise ArgumentError(f"{name} cannot be {value}")
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ArgumentError(f"betas must be from 0 up to 1, not {group['betas']}")

    def slots_for(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self.slots

    def state_of(self, param: Tensor, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """What a step with these settings updates besides `param`. Whatever is missing starts at zero."""
        state = self.state.setdefault(param, {})
        for name in ("step", *self.slots_for(settings)):
            state[name] = fitted(name, state.get(name), param)
        return state

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @property
    def params(self) -> list[Tensor]:
        """The parameters that are trained, in the order in which `step` takes their gradients."""
        assume_same_objects(
            lambda: [x for group in self.param_groups for x in (group, *_trained(group))]
        )
        return [param for group in self.param_groups for param in _trained(group)]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's, and takes no recompile."""
        rate: float = _setting(self.param_groups[0], "lr")
        return rate

    @lr.setter
    def lr(self, rate: float) -> None:
        require_outside_jit("setting an optimizer's rate")
        self.check_settings({"lr": rate})
        for group in self.param_groups:
            group["lr"] = rate

    def step(
        self,
        grads: Iterable[Any] | Callable[[], Any] | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        """Update each of `params` by its `grad`, or by its entry in `grads`.

        One with None, or that the loss does not use, stays. A `closure` is called first, and what it
        returns is returned.
        """
        if callable(grads):
            grads, closure = None, grads
        loss = closure and differentiating(closure)()
        given = [param.grad for param in self.params] if grads is None else list(grads)
        # In a trace, a gradient can be taken through the update.
        with nullcontext() if current_trace() else no_grad():
            _step(self, given)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the `grad` of each parameter, or fill it with zeros."""
        assume_same_objects(self._all_params)
        zero_grads(self._all_params(), set_to_none)

    def update(
        self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Mapping[str, Any]
    ) -> None:
        """Assign the new values. `state["step"]` already counts this step."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch: "param_groups", and "state" by position, whose tensors later steps change."""
        positions = itertools.count()
        return {
            "state": {
                position: {name: self._lend(x) for name, x in self.state[param].items()}
                for position, param in enumerate(self._all_params())
                if self.state.get(param)
            },
            "param_groups": [
                group | {"params": [next(positions) for _ in group["params"]]}
                for group in self.param_groups
            ],
        }

    def _lend(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            self._lent.add(x := Tensor(x.backing, x.view_))
        return x

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in the settings and the state, ours or PyTorch's. If any does not fit, nothing changes."""
        if "param_groups" not in state_dict:  # the tensors alone, under their names in a checkpoint
            state_dict = self.state_dict() | {"state": nested(state_dict)}
        self.prepare_loading(state_dict)()

    def prepare_loading(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        """Check `state_dict`, and return the function that loads it."""
        require_outside_jit("loading an optimizer's state")
        saved_groups = state_dict["param_groups"]
        own, saved = ([len(g["params"]) for g in gs] for gs in (self.param_groups, saved_groups))
        if own != saved:
            raise ArgumentError(
                f"the state does not fit: its parameter groups have sizes {saved}, not {own}"
            )
        groups = list(map(self._loaded_settings, saved_groups))
        unclaimed, states = dict(state_dict["state"]), {}
        for settings, group, saved_group in zip(
            groups, self.param_groups, saved_groups, strict=True
        ):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                states[param] = self._loaded_state(unclaimed.pop(key, {}), param, settings)
        if unclaimed:
            raise ArgumentError(
                f"the state does not fit: no group has its parameter {next(iter(unclaimed))!r}"
            )

        def load() -> None:
            for x in self._lent:  # an earlier `state_dict` keeps its values, as in PyTorch
                x.backing, x.view_ = tensor(x).backing, None
            self._lent.clear()
            for group, settings in zip(self.param_groups, groups, strict=True):
                params = group["params"]
                group.clear()
                group.update(params=params, **settings)
            for param, state in states.items():
                if state or param in self.state:
                    _overwrite(self.state.setdefault(param, {}), state)

        return load

    def _loaded_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        if missing := sorted(self.defaults.keys() - saved.keys()):
            raise ArgumentError(
                f"the state is not that of {type(self).__name__}: it lacks {', '.join(missing)}"
            )
        return {
            name: tuple(value) if name in self.defaults and type(value) is list else _copied(value)
            for name, value in saved.items()
            if name != "params"
        }

    def _loaded_state(
        self, saved: Mapping[str, Any], param: Tensor, settings: Mapping[str, Any]
    ) -> dict[str, Any]:
        state = {name: _copied(value) for name, value in saved.items() if value is not None}
        known = state.keys() & {"step", *self.slots_for(settings)}
        return state | {name: fitted(name, state[name], param) for name in known}


def _in_order(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise ArgumentError("a set's order changes from run to run; give the parameters as a list")
    return [params] if isinstance(params, Tensor) else list(params)


def _trained(group: Mapping[str, Any]) -> list[Tensor]:
    return [param for param in group["params"] if not param.is_frozen]


def _copied(value: Any) -> Any:
    is_tensor = isinstance(value, Tensor) or (is_array(value) and not isinstance(value, Real))
    return tensor(value) if is_tensor else copy.deepcopy(value)


def _overwrite(state: dict[str, Any], new: dict[str, Any]) -> None:
    """In the tensors that `state` has, where they fit, since compiled programs hold those."""
    tensors = {name: x for name, x in state.items() if isinstance(x, Tensor)}
    state.clear()
    state.update(new or {name: x.assign(0) for name, x in tensors.items()})
    for name, x in new.items():
        old = tensors.get(name)
        if (
            old is not None
            and isinstance(x, Tensor)
            and (old.shape, old.dtype) == (x.shape, x.dtype)
        ):
            state[name] = old.assign(x)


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


def settings_of(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _setting(group, name) for name in optimizer.defaults}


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
    unused = [params[k] for k in unreached_among(grads)]
    if unused and len(unused) == len(grad_of):
        raise GradientError(
            "the loss uses none of this optimizer's parameters; if the model was made anew, make a "
            "new optimizer for it, and else look for a detach"
        )
    for param in unused:
        del grad_of[param]
    for group in optimizer.param_groups:
        settings = settings_of(optimizer, group)
        for param in filter(grad_of.__contains__, group["params"]):
            state = optimizer.state_of(param, settings)
            if state:
                state["step"].add_(1)
            optimizer.update(param, grad_of[param], state, settings)
    stepped = list(grad_of)
    assume_same_objects(
        lambda: [x for p in stepped for x in (p.backing, *optimizer.state.get(p, {}).values())]
    )


_step = op(optimizer_step)
