"""Runs the hooks that were registered on a module, around one call of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from ..base.errors import GradientError
from ..tracing.grad_mode import is_grad_enabled
from ..tracing.tensor import Tensor


class Hook(NamedTuple):
    when: Literal["before", "after", "backward"]
    function: Callable[..., Any]
    with_kwargs: bool = False


def call_with_hooks(module: Any, hooks: Sequence[Hook], args: Any, kwargs: dict[str, Any]) -> Any:
    for _, function, with_kwargs in (hook for hook in hooks if hook.when == "before"):
        new = function(module, args, *[kwargs] * with_kwargs)
        if new is not None:
            args, kwargs = new if with_kwargs else (_as_tuple(new), kwargs)
    later = [hook.function for hook in hooks if hook.when == "backward"]
    watch = _GradientWatch(module, later) if later and is_grad_enabled() else None
    args = watch.marked(args, watch.inputs) if watch else args
    output = module.forward(*args, **kwargs)
    for _, function, with_kwargs in (hook for hook in hooks if hook.when == "after"):
        new = function(module, args, *[kwargs] * with_kwargs, output)
        output = output if new is None else new
    if watch is None:
        return output
    marked = watch.marked(_as_tuple(output), watch.outputs)
    if not isinstance(output, tuple):
        return marked[0]
    return getattr(type(output), "_make", tuple)(marked)


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


class _Side:
    """The gradients of a call's arguments, or of its results, as they arrive."""

    def __init__(self) -> None:
        self.count = self.expected = 0
        self.found: dict[int, Tensor] = {}

    def taken(self) -> tuple[Tensor | None, ...]:
        return tuple(self.found.pop(k, None) for k in range(self.count))


class _GradientWatch:
    def __init__(self, module: Any, functions: Sequence[Callable[..., Any]]) -> None:
        self._module, self._functions = module, functions
        self.inputs, self.outputs = _Side(), _Side()

    def marked(self, values: Sequence[Any], side: _Side) -> tuple[Any, ...]:
        """Copies get the hooks, so that other uses of the same tensors do not count."""
        own, side.count = list(values), len(values)
        for k, x in enumerate(values):
            if isinstance(x, Tensor) and x.requires_grad:
                own[k], side.expected = x.clone(), side.expected + 1
                own[k].register_hook(partial(self._arrived, side, k))
        return tuple(own)

    def _arrived(self, side: _Side, position: int, gradient: Tensor) -> Tensor | None:
        side.found[position] = gradient
        last = self.inputs if self.inputs.expected else self.outputs
        if side is not last or len(side.found) < side.expected:
            return None
        inputs = first = self.inputs.taken()
        outputs = self.outputs.taken()
        for function in self._functions:
            new = function(self._module, inputs, outputs)
            inputs = inputs if new is None else _as_tuple(new)
        if inputs is first:
            return None
        if self.inputs.expected != 1 or len(inputs) != len(first):
            raise GradientError(
                "a module's backward hook can replace grad_input only if one argument requires a "
                "gradient, and must keep its length; else use register_hook on each argument"
            )
        return inputs[position]
