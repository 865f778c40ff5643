"""Writes into an export what it would leave to autograd: custom backwards, hooks and `grad`."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import function
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from ..base.errors import ArgumentError, first_line
from .markers import COTANGENTS, GRAD, GRADIENTS, HOOK, RESULTS
from .private import (
    function_modes,
    has_setup_context,
    intercept_functions,
    is_transformed,
    is_transforming,
    plain_apply,
    pytree,
    saved_tensor_hooks,
    version_of,
)

_HIGHEST_ORDER = 3  # for a backward that applies its own Function again
_ONCE = function.once_differentiable(lambda: None).__code__


def is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _is_real(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and not is_transformed(x)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    for mode in function_modes():
        if isinstance(mode, Recorder):
            return mode.apply(cls, args, kwargs)
    return plain_apply(cls)(*args, **kwargs)


intercept_functions(_apply)


class _Context(function.FunctionCtx):  # type: ignore[misc]
    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(is_float, args))
        self.to_save: Sequence[Any] = ()
        self.dirty_tensors: Sequence[Any] = ()
        self.non_differentiable: Sequence[Any] = ()


class _Rule(NamedTuple):
    number: int
    name: str
    order: int
    ys: Sequence[Any]
    backward: Callable[[Sequence[Any]], Sequence[Any]]


class _Node:
    """Stands for a `grad_fn`, through which a hook would pass unseen."""

    def __getattr__(self, name: str) -> Any:
        raise ArgumentError(f"grad_fn.{name} cannot be imported; register a hook on the tensor")


class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Backwards run after the forward, as they would, and in the same graph.

    `stand_in` gives what the graph is to use for a real tensor that the module reaches.
    """

    def __init__(self, stand_in: Callable[[Any], Any]) -> None:
        super().__init__()
        self._stand_in = stand_in
        self.seeds: set[int] = set()  # that PyTorch's generator had at one time or another
        self._pending: deque[_Rule] = deque()
        self._ends: list[Any] = []
        self._frozen: list[Any] = []
        self._count = self._order = 0

    def __torch_function__(
        self, f: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(_is_real, self._stand_in, (args, kwargs or {}))
        self.seeds.add(torch.default_generator.initial_seed())
        _require_saved_as_they_are()
        if f in _DROPOUTS and not (kwargs["training"] and kwargs["p"]):
            return args[0]  # itself, for hooks and writes, where an export would make a copy
        if f is torch.Tensor.register_hook:
            return self._hook(*args, **kwargs)
        if f is torch.autograd.grad:
            return _grad(*args, **kwargs)
        if f == torch.Tensor.data.__get__:
            return args[0].detach()
        if f == torch.Tensor.grad_fn.__get__:
            return f(*args) and _Node()
        if f in _UNFOLLOWED:
            raise ArgumentError(f"{_UNFOLLOWED[f]}, which cannot be imported")
        if f in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):
            was_tracked = args[0].requires_grad
            f(*args, **kwargs)
            if was_tracked != args[0].requires_grad:
                self._frozen = [x for x in self._frozen if x is not args[0]] + [
                    args[0]
                ] * was_tracked
            return args[0]
        if f.__name__ != "__get__" and (self._frozen or not torch.is_grad_enabled()):
            args, kwargs = pytree.tree_map_only(self._is_stopped, torch.detach, (args, kwargs))
        return f(*args, **kwargs)

    def _is_stopped(self, x: Any) -> bool:
        """Whether a gradient stops at `x` for a reason that leaves no mark in a graph."""
        if torch.is_inference_mode_enabled() and isinstance(x, torch.Tensor):
            return not x.is_inference()
        if getattr(x, "requires_grad", False) and not torch.is_grad_enabled():
            return True  # inside autocast, an export forgets no_grad
        return any(x is frozen for frozen in self._frozen)

    def _add(self, name: str, ys: Sequence[Any], backward: Callable[..., Any]) -> int:
        self._count += 1
        self._pending.append(_Rule(self._count, name, self._order + 1, ys, backward))
        return self._count

    def _hook(self, x: Any, hook: Callable[[Any], Any]) -> Any:
        hooks: dict[int, Any] = torch.utils.hooks.OrderedDict()
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook

        def backward(dys: Sequence[Any]) -> Sequence[Any]:
            changed = hook(dys[0]) if hooks else None
            return dys if changed is None else [changed]

        self._ends.append(HOOK(self._add("a tensor hook", [x.detach()], backward), x))
        return handle

    def apply(self, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if cls is CheckpointFunction:  # its backward is the derived one, with the same draws
            return args[0](*args[2:])
        if kwargs:
            args = inspect.signature(cls.forward).bind(*args, **kwargs).args
        context = _Context(args)
        with torch.no_grad():
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
            if has_setup_context(cls.setup_context):
                result = cls.forward(*copies)
                cls.setup_context(context, tuple(copies), result)
            else:
                result = cls.forward(context, *copies)
        results = list(result) if isinstance(result, tuple) else [result]
        if any(isinstance(x, torch.Tensor) and x.is_complex() for x in (*args, *results)):
            raise ArgumentError(
                f"{cls.__name__} takes or returns a complex tensor, so its backward cannot be "
                "imported; use torch.view_as_real around it"
            )
        flat = set(map(id, context.non_differentiable))
        smooth = [k for k, y in enumerate(results) if is_float(y) and id(y) not in flat]
        pairs = [(x, c) for x, c in zip(args, copies, strict=True) if isinstance(x, torch.Tensor)]
        # What the backward is to see of a tensor, so that it can be differentiated in its turn.
        outside = {id(copy): x for x, copy in pairs if not version_of(copy)}
        given = list(results)
        if smooth and any(map(is_float, args)) and torch.is_grad_enabled():
            ys: list[Any] = []
            number = self._add(
                f"{cls.__name__}.backward",
                ys,
                lambda dys: self._backward(
                    cls, context, args, results, dict(zip(smooth, dys, strict=True))
                ),
            )
            ys += RESULTS(number, [results[k] for k in smooth], list(filter(is_float, args)))
            for k, y in zip(smooth, ys, strict=True):
                outside.setdefault(id(results[k]), y)
                given[k] = y
            context.saved_tensors = tuple(
                x if x is None else outside.get(id(x), x).clone() for x in context.to_save
            )
            for name, x in vars(context).items():
                setattr(context, name, outside.get(id(x), x))
        for x, copy in pairs:
            places = [k for k, y in enumerate(results) if y is copy]
            if places and any(copy is dirty for dirty in context.dirty_tensors):
                given[places[0]] = x.copy_(given[places[0]])
            elif version_of(copy):
                x.detach().copy_(copy)
        return tuple(given) if isinstance(result, tuple) else given[0]

    def _backward(
        self,
        cls: Any,
        context: _Context,
        args: Sequence[Any],
        results: Sequence[Any],
        dys: dict[int, Any],
    ) -> list[Any]:
        backward = cls.backward if cls.vjp is function.Function.vjp else cls.vjp
        given = [
            dys.get(k, torch.zeros_like(y)) if isinstance(y, torch.Tensor) else None
            for k, y in enumerate(results)
        ]
        is_once = getattr(backward, "__code__", None) is _ONCE
        found = (backward.__wrapped__ if is_once else backward)(context, *given)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(args) or any(dx is not None for dx in found[len(args) :]):
            raise ArgumentError(f"it returns {len(found)} gradients for {len(args)} arguments")
        dxs = [
            dx if dx is None else dx.sum_to_size(x.shape).to(x.dtype)
            for x, dx in zip(args, found, strict=False)
            if is_float(x)
        ]
        if is_once and (present := [dx for dx in dxs if dx is not None]):
            self._count += 1
            self._ends.append(GRADIENTS(self._count, [], f"{cls.__name__} is once_differentiable"))
            sealed = iter(RESULTS(self._count, present, list(filter(is_float, (*args, *given)))))
            dxs = [dx if dx is None else next(sealed) for dx in dxs]
        return dxs

    def finish(self) -> list[Any]:
        """Run the backwards. The graph must return these tensors, or it would drop them."""
        while self._pending:
            rule, dxs, refusal = self._pending.popleft(), [], ""
            self._order = rule.order
            try:
                if rule.order > _HIGHEST_ORDER:
                    raise ArgumentError(f"it is followed up to order {_HIGHEST_ORDER}")
                dxs = list(rule.backward(COTANGENTS(rule.number, rule.ys)))
            except Exception as error:  # the user's code; a forward alone has no need of it
                refusal = f"{rule.name} cannot be imported: {first_line(error)}"
            self._ends.append(GRADIENTS(rule.number, dxs, refusal))
        return self._ends


_CALLS_BACKWARD = "it calls backward() where torch.autograd.grad would be needed"
_UNFOLLOWED = {
    torch.Tensor.backward: _CALLS_BACKWARD,
    torch.autograd.backward: _CALLS_BACKWARD,
    torch.Tensor.data.__set__: "it assigns to .data, and not to a new tensor or a buffer",
    torch.Tensor.register_post_accumulate_grad_hook: "it registers a hook for a parameter's .grad",
}


_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


def _require_saved_as_they_are() -> None:
    """PyTorch's own hooks, for checkpoints and offloading, give back what they were given."""
    hooks = saved_tensor_hooks()
    if hooks and not str(getattr(hooks[0], "__module__", "")).startswith("torch."):
        raise ArgumentError("saved_tensors_hooks cannot be imported; remove them from the forward")


def _grad(
    outputs: Sequence[Any], inputs: Sequence[Any], grad_outputs: Any = None, **options: Any
) -> tuple[Any, ...]:
    if options.get("is_grads_batched") or is_transforming():
        raise ArgumentError(
            "torch.func's gradients and is_grads_batched cannot be imported; use torch.autograd.grad"
        )
    given = (
        grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)
    )
    dys = [torch.ones_like(y) if dy is None else dy for y, dy in zip(outputs, given, strict=True)]
    found = GRAD(list(outputs), list(inputs), dys)
    return tuple(dx if options.get("create_graph") else dx.detach().clone() for dx in found)
