"""Copies of a PyTorch module that share its weights' memory, and nothing that an export could change."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

import torch

from ..base.errors import ArgumentError, first_line
from ..tracing.state.slots import ABSENT
from .graphs import OUTER_HOOK
from .private import TorchDispatchMode, backward_hooks, has_hooks
from .slots import changes, readable, slots_of

Home = tuple[str, Any]


def named_state(module: Any) -> dict[str, Any]:
    parameters, buffers = module.named_parameters, module.named_buffers
    return dict(parameters(remove_duplicate=False)) | dict(buffers(remove_duplicate=False))


def span_of(x: Any) -> tuple[int, int]:
    """The addresses from a tensor's first element to the end of its last."""
    if x.layout is not torch.strided or x.is_meta or not x.numel():
        return 0, 0
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def homes_in(module: Any) -> Callable[[Any], Home | None]:
    """From a tensor to the parameter or buffer in whose memory it lies, if any."""
    spans = [(span_of(x), name, x) for name, x in named_state(module).items()]

    def home(tensor: Any) -> Home | None:
        first, stop = span_of(tensor)
        for (start, end), name, x in spans:
            if start < stop and first < end:
                if not (start <= first and stop <= end and x.is_contiguous()):
                    raise ArgumentError(
                        f"this module holds a view of {name} that cannot be imported; "
                        "take the view inside forward"
                    )
                return name, x
        return None

    return home


def skeleton(module: Any) -> Any:
    """Later edits to the one change nothing in the other."""
    memo: dict[int, Any] = {}
    for x in module.parameters():
        memo[id(x)] = torch.nn.Parameter(x.detach(), x.requires_grad)
        vars(memo[id(x)]).update(vars(x))
    memo |= {id(x): x.detach() for x in module.buffers()}
    home, parts = homes_in(module), {id(part) for part in module.modules()}
    cells: list[tuple[CellType, Any]] = []

    def cell_for(cell: CellType, held: Any) -> CellType:
        """A closure over a part of the module is to have that part's copy."""
        if id(held) in parts:
            cells.append((cell := CellType(), held))
        return cell

    slots = slots_of(module)
    for path, holder, _, x, is_outside in slots.values():
        if is_outside or id(x) in memo:
            continue
        if isinstance(x, torch.Tensor):
            memo[id(x)] = x if home(x) else x.detach().clone()
        elif isinstance(x, FunctionType) and x.__closure__:
            held = (getattr(slots.get(f"{path}/{n}"), "value", 0) for n in x.__code__.co_freevars)
            closure = tuple(map(cell_for, x.__closure__, held))
            f = FunctionType(x.__code__, x.__globals__, None, x.__defaults__, closure)
            f.__kwdefaults__ = x.__kwdefaults__
            memo[id(x)] = functools.update_wrapper(f, x, updated=()) if vars(x) else f
        elif holder.endswith("_hooks") and id(_owner(x)) not in parts:
            memo[id(x)] = x  # what a hook holds is the user's to look at
    try:
        result = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"this module cannot be copied: {first_line(error)}") from error
    for cell, held in cells:
        cell.cell_contents = memo[id(held)]
    return result


def _owner(hook: Any) -> Any:
    return getattr(getattr(hook, "func", hook), "__self__", ABSENT)


def without_backward_hooks(module: Any) -> tuple[Any, str]:
    """Its skeleton, and why no gradient can be taken if it had any such hooks."""
    result, refusal = skeleton(module), ""
    for name, part in result.named_modules():
        if any(backward_hooks(part)):
            refusal = (
                f"the backward hook on {name or 'the module'} cannot be imported; remove it, or put "
                "a tensor hook or an autograd.Function in its place"
            )
        for hooks in backward_hooks(part):
            hooks.clear()
    if any(map(has_hooks, module.parameters())):
        refusal = OUTER_HOOK
    return result, refusal


def in_modes(module: Any, modes: Mapping[str, bool]) -> Any:
    result = skeleton(module)
    for name, training in modes.items():
        result.get_submodule(name).training = training
    return result


class _NoOperators(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _unfollowed_train("a tensor")


def _unfollowed_train(what: str) -> ArgumentError:
    return ArgumentError(
        f"this module's own train() changes {what}, which cannot be followed; "
        "call train() or eval() in PyTorch, and import it again"
    )


def train_alone(module: Any, mode: bool) -> None:
    """Call a skeleton's own `train`, which may keep some layers out, but may change nothing else."""
    before = slots_of(module)
    with _NoOperators():
        module.train(mode)
    for slot in changes(before, slots_of(module)):
        if not slot.path.endswith(".training"):
            raise _unfollowed_train(readable(slot.path))
