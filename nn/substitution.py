"""Calls a module with other tensors in place of its own, so that it is a function of those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import ops
from ..base.errors import ArgumentError, DTypeError
from ..tracing.tensor import Tensor, as_tensor, route_of
from ..tracing.trace import current_trace
from ..tracing.watched import will_write
from .module import Module, Parameter, require_same_keys

_ABSENT = object()


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call the module with the given tensors in place of its parameters and buffers of those names.

    Args:
        parameter_and_buffer_dicts: A dict, or several that share no key. What the module writes to a
            buffer goes to the given one.
        args: A tuple of arguments, or a single one.
        tie_weights: Whether a tensor that has several names is replaced under all of them.
        strict: Whether the names must be exactly the module's.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> eg.func.functional_call(layer, {"weight": eg.tensor([[1.0, 10.0]])}, eg.tensor([2.0, 3.0]))
    tensor([32.])
    """
    if not isinstance(module, Module):
        raise DTypeError(f"functional_call takes an eingrad Module, not a {type(module).__name__}")
    given = parameter_and_buffer_dicts
    tensors = dict(given) if isinstance(given, Mapping) else _merged(given)
    own = dict(
        module._named(lambda m, name, x: isinstance(x, Parameter) or name in dict(m._buffers))
    )
    if tie_weights:
        tensors = _with_ties(tensors, own)
    if strict:
        require_same_keys(own, tensors)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    with ExitStack() as stack:
        for path, x in tensors.items():
            stack.enter_context(_in_place_of(module, path, x, given))
        return module(*args, **(kwargs or {}))


def _merged(dicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if not (isinstance(dicts, tuple | list) and all(isinstance(each, Mapping) for each in dicts)):
        raise DTypeError(
            "functional_call takes a dict of tensors by name, or a sequence of such dicts"
        )
    merged: dict[str, Any] = {}
    for each in dicts:
        if twice := sorted(merged.keys() & each.keys()):
            raise ArgumentError(f"{', '.join(twice)} must not be in more than one of the dicts")
        merged |= each
    return merged


def _with_ties(given: Mapping[str, Any], own: Mapping[str, Tensor]) -> dict[str, Any]:
    first: dict[int, str] = {}
    for name in filter(own.__contains__, given):
        other = first.setdefault(id(own[name]), name)
        if given[other] is not given[name]:
            raise ArgumentError(
                f"{other} and {name} are tied, but are given different tensors; "
                "give only one, or pass tie_weights=False"
            )
    return {name: given[first[id(x)]] for name, x in own.items() if id(x) in first} | dict(given)


@contextmanager
def _in_place_of(module: Any, path: str, x: Any, given: Any) -> Iterator[None]:
    """If the module binds the name to another tensor meanwhile, that goes into the `given` dict."""
    *parents, name = path.split(".")
    for parent in parents:
        if not isinstance(module := getattr(module, parent, None), Module):
            raise ArgumentError(f"the module has no place for {path}, as {parent} is no submodule")
    slots = object.__getattribute__(module, "__dict__")
    old = slots.get(name, _ABSENT)
    if not (old is _ABSENT or old is None or isinstance(old, Tensor)):
        raise DTypeError(f"{path} is a {type(old).__name__}, so no tensor can take its place")
    new = None if x is None else as_tensor(x)
    if isinstance(old, Parameter) and not (new is None or isinstance(new, Parameter)):
        new = _as_parameter(new)
    will_write(module, name)  # A trace must take note of the module's own tensor, and not of this.
    slots[name] = new
    try:
        yield
    finally:
        last = slots.get(name)
        if old is _ABSENT:
            slots.pop(name, None)
        else:
            slots[name] = old
    if last is not new and isinstance(given, MutableMapping) and path in given:
        given[path] = last


def _as_parameter(x: Tensor) -> Parameter:
    """Another handle on the tensor, which `parameters()` lists, and whose gradient is the tensor's."""
    handle = object.__new__(Parameter)
    for name, value in (("backing", x.backing), ("view_", route_of(x)), ("requires_grad", True)):
        object.__setattr__(handle, name, value)
    return handle


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stack the parameters, and the buffers, of like modules by name, for `vmap` to run them as one.

    >>> parameters, buffers = eg.func.stack_module_state([nn.Linear(3, 2) for _ in range(5)])
    >>> parameters["weight"].shape, buffers
    ((5, 2, 3), {})
    """
    if len({(type(model), model.training) for model in models}) != 1:
        raise ArgumentError(
            "stack_module_state takes one or more modules of one class, all in training mode or none"
        )
    parameters = _stacked([dict(model.named_parameters()) for model in models])
    if not current_trace():
        own = dict(models[0].named_parameters())
        parameters = {name: Parameter(x, own[name].requires_grad) for name, x in parameters.items()}
    return parameters, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    for state in states:
        require_same_keys(states[0], state)
    return {name: ops.stack([state[name] for state in states]) for name in states[0]}
