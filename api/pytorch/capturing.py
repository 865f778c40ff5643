"""Exports one call of a module, and makes sure that the graph stands for the later calls too."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Hashable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind

from ..base.errors import ArgumentError, Error, first_line
from ..tracing.state.sources import generator_state
from .detaching import functional
from .evaluating import ancestors, is_random
from .private import BUFFERS, REGISTRIES, pytree, without_function_modes
from .recording import Recorder
from .skeletons import homes_in, named_state
from .slots import Slot, changes, names_in, readable, slots_of
from .symbols import pinned_by_text

PREFIX = "module."  # of the names of parameters and buffers in a captured program
_SEED = 0x5EED_0F_0A7_0E
# They keep no state to compare, so where one is mentioned, two calls are compared.
_FRESH = {
    "default_rng",
    "RandomState",
    "Random",
    "SystemRandom",
    "urandom",
    "secrets",
    "time",
    "now",
}
_HOST_NUMBERS = (
    "this module takes numbers from random or NumPy, or from the clock, and one draw would serve every "
    "call; use torch.rand or torch.randn, or pass them in"
)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def exported(export: Callable[[], Any]) -> Any:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return export()
    except Error:
        raise
    except Exception as error:  # whatever the module's own code raises, too
        reason = first_line(error)
        hint = "; pass use_cache=False" * ("Cache" in reason)
        raise ArgumentError(
            f"PyTorch cannot export this module for these inputs: {reason}{hint}"
        ) from error


def _host_generators() -> list[Hashable]:
    return list(map(generator_state, (random._inst, np.random.mtrand._rand)))


def _is_buffer_update(slot: Slot, before: dict[str, Slot]) -> bool:
    old, new = before.get(slot.path, slot._replace(value=None)).value, slot.value
    return (
        slot.holder.endswith(BUFFERS)
        and not slot.is_outside
        and all(isinstance(x, torch.Tensor) for x in (old, new))
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    )


class _Watched:
    """A module's calls, with their backwards, and what each did beside computing its results."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.changes: list[list[Slot]] = []
        self.states: list[dict[str, Slot]] = []  # as each call left them
        self.was_seeded = False
        self._home = homes_in(module)

    def _stand_in(self, x: Any) -> Any:
        """A weight that is reached through a list or a global, or a view of it, is still that weight."""
        with without_function_modes():
            home = self._home(x)
        if home is None:
            return x
        name, base = home
        weight = functools.reduce(getattr, name.split("."), self.module)
        offset = x.storage_offset() - base.storage_offset()
        if (x.shape, x.stride(), offset) != (base.shape, base.stride(), 0):
            weight = weight.flatten()[offset:].clone().as_strided(x.shape, x.stride())
        return weight.detach() if base.requires_grad and not x.requires_grad else weight

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, generators = slots_of(self.module), _host_generators()
        with Recorder(self._stand_in) as recorder, pinned_by_text():
            results = self.module(*args, **kwargs), recorder.finish()
        self.was_seeded = not recorder.seeds <= {_SEED}
        self.states.append(slots_of(self.module))
        changed = changes(before, self.states[-1])
        if generators != _host_generators() or any("random state" in s.path for s in changed):
            raise ArgumentError(_HOST_NUMBERS)
        self.changes.append([slot for slot in changed if not _is_buffer_update(slot, before)])
        # Copies first, since one buffer can get what another held.
        updates = [(s, s.value.clone()) for s in changed if _is_buffer_update(s, before)]
        for slot, value in updates:
            before[slot.path].value.copy_(value)
        for slot in self.changes[-1]:
            is_registered = slot.holder.endswith(REGISTRIES)
            if is_registered or (slot.is_outside and isinstance(slot.value, torch.Tensor)):
                raise _unfollowed(slot)
        return results


def _unfollowed(slot: Slot) -> ArgumentError:
    return ArgumentError(
        f"this module changes {readable(slot.path)} as it runs, which an imported graph cannot do; "
        "keep state in a tensor from register_buffer, return what is wanted outside, and fill a "
        "cache by calling the module once before from_torch"
    )


class _Shell(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, call: Callable[..., Any], module: Any = None) -> None:
        super().__init__()
        self.call, self.module = call, module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def _export(call: Callable[..., Any], module: Any, arguments: Arguments, shapes: Any = None) -> Any:
    """Under a seed of our own, so that it shows if the module sets one."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(_SEED)
        # Both go by position, as PyTorch cannot match `dynamic_shapes` to a `**kwargs`.
        shell = _Shell(lambda args, kwargs: call(*args, **kwargs), module)
        return exported(
            lambda: torch.export.export(
                shell, tuple(arguments), dynamic_shapes=shapes, strict=False
            )
        )


def open_axes(arguments: Arguments, axes: Sequence[Sequence[int]]) -> Any:
    """The `dynamic_shapes` of an export, from the axes of each leaf that may have other sizes."""
    shapes = torch.export.ShapesCollection()
    for leaf, own in zip(pytree.tree_leaves(arguments), axes, strict=False):
        if own:
            shapes[leaf] = dict.fromkeys(own, torch.export.Dim.AUTO)
    return shapes if any(axes) else None


def capture(make: Callable[[], Any], arguments: Arguments, axes: Sequence[Sequence[int]]) -> Any:
    """The program of a module from `make`. It gives the module's result, paired with some markers."""
    watched = _Watched(make())
    program = _export(watched, watched.module, arguments, open_axes(arguments, axes))
    if watched.was_seeded and any(map(is_random, _all_nodes(program))):
        raise ArgumentError(
            "this module seeds PyTorch's generator, which an imported graph does not draw from; "
            "draw those numbers once, into a buffer"
        )
    changed = watched.changes[0]
    if (changed or _FRESH & names_in(watched.states[0])) and not _repeats_itself(make(), arguments):
        raise _unfollowed(changed[0]) if changed else ArgumentError(_HOST_NUMBERS)
    return program


def _all_nodes(program: Any) -> list[Any]:
    return [node for module in program.graph_module.modules() for node in module.graph.nodes]


def _repeats_itself(module: Any, arguments: Arguments) -> bool:
    """Whether a second call, on other inputs and weights, computes what the first did from its own.

    It does if the module only leaves notes, such as its attention weights, and fills caches.
    """
    watched, state = _Watched(module), named_state(module)
    distinct = {id(x): x for x in state.values()}

    def once(tensors: Sequence[Any], arguments: Arguments) -> list[Any]:
        own = dict(zip(distinct, (x.clone() for x in tensors), strict=True))
        named = {PREFIX + name: own[id(x)] for name, x in state.items()}
        results = torch.func.functional_call(_Shell(watched, module), named, *arguments)
        kept = [slot.value for slot in watched.changes[-1]]
        return [pytree.tree_leaves((results, named)), _tensors(kept)]

    def copied() -> Any:
        inputs = list(distinct.values()), arguments
        return pytree.tree_map_only(torch.Tensor, torch.empty_like, inputs)

    program = _export(lambda a, b: (once(*a), once(*b)), None, ((copied(), copied()), {}))
    first, second = watched.states
    for path, slot in second.items():
        is_plain = isinstance(slot.value, Number | str | None)
        if path not in first or (is_plain and repr(slot.value) != repr(first[path].value)):
            raise _unfollowed(slot)
    return _are_alike(functional(program))


def _tensors(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _are_alike(program: Any) -> bool:
    """Whether the two calls in the program are the same function, each of its half of the inputs."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    count = program.call_spec.out_spec.num_leaves
    outputs = program.graph.output_node().args[0][-count:]
    (first, _), (second, kept) = pytree.tree_unflatten(outputs, program.call_spec.out_spec)

    numbers: dict[Hashable, int] = {}
    number_of: dict[Any, int] = {}
    for node in program.graph.nodes:
        key: Hashable
        if node in inputs:
            key = inputs.index(node) % (len(inputs) // 2)
        elif node in specs:
            constant = program.constants[specs[node].target]
            key = constant.dtype, constant.shape, tuple(constant.flatten().tolist())
        else:
            arguments = torch.fx.map_arg((node.args, node.kwargs), lambda x: f"%{number_of[x]}")
            key = node.target, repr(arguments)
        number_of[node] = numbers.setdefault(key, len(numbers))

    def sources(results: Sequence[Any]) -> set[Any]:
        nodes = ancestors(x for x in results if isinstance(x, torch.fx.Node))
        return {node for node in nodes if node in inputs or is_random(node)}

    earlier = sources(first) | set(inputs[: len(inputs) // 2])
    are_same = [number_of.get(x, x) for x in first] == [number_of.get(x, x) for x in second]
    return are_same and earlier.isdisjoint(sources([*second, *kept]))
