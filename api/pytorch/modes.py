"""Whether PyTorch has gradients, autocast and inference mode on, as a value that can be put in force."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from .private import is_any_autocast_enabled

_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    has_gradients: bool
    autocast: tuple[
        tuple[str, Any], ...
    ] = ()  # the kinds of device that it is on for, and their dtypes
    is_inference: bool = False

    @classmethod
    def current(cls) -> Modes:
        kinds = filter(torch.is_autocast_enabled, _DEVICES) if is_any_autocast_enabled() else ()
        autocast = tuple([(k, torch.get_autocast_dtype(k)) for k in kinds])
        return cls(torch.is_grad_enabled(), autocast, torch.is_inference_mode_enabled())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            wanted = dict(self.autocast)
            for kind in wanted | dict(Modes.current().autocast):
                stack.enter_context(torch.autocast(kind, wanted.get(kind), kind in wanted))
            yield

    def around(self, f: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if Modes.current() == self:
                return f(*args, **kwargs)
            with self.in_force():
                return f(*args, **kwargs)

        return call
