"""What a module's code reads from outside the module: globals, closures and class attributes."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from ..tracing.calls.recorder import unheard
from ..tracing.state.paths import CALL, attribute
from ..tracing.state.snapshot import Snapshot
from ..tracing.state.walk import Walk
from .private import forward_hooks
from .slots import slots_of


def surroundings_of(module: Any) -> Snapshot:
    """The module is a private copy, so what it owns needs no watching."""
    parts, walk = list(module.modules()), Walk()
    owned = [module, *(slot.value for slot in slots_of(module).values() if not slot.is_outside)]
    with unheard():
        walk.pass_over(x for x in owned if isinstance(x, torch.Tensor))
        for part in parts:
            for name in ("__call__", "forward"):
                if name == "forward" or type(part).__call__ is not torch.nn.Module.__call__:
                    walk.follow(part, (attribute(name), *CALL))
            for hook in forward_hooks(part):
                walk.follow(hook)
        for node in walk.found:  # which grows meanwhile
            if isinstance(node.value, type) and issubclass(node.value, torch.autograd.Function):
                for name in ("forward", "setup_context", "backward"):
                    walk.follow(node.value, (attribute(name), *CALL))
        for x in owned:
            if not isinstance(x, FunctionType | type):
                for holder in (x, getattr(x, "__dict__", None)):
                    walk.node(holder).edges.clear()
        return Snapshot(walk, (), (), ())
