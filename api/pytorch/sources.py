"""What an imported module gets its graphs from: a program, a script or a module in Python."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import as_dtype
from ..dsl.ir.values import Shape
from ..nn import Module
from ..runtime.foreign import is_array
from ..tracing.function import jit
from ..tracing.sizes import is_open
from ..tracing.state.snapshot import Snapshot
from ..tracing.tensor import as_tensor
from ..tracing.watched import assume
from .capturing import PREFIX, Arguments, capture, exported
from .evaluating import Library, settings_of
from .graphs import Graph
from .private import pytree
from .recording import is_float
from .skeletons import in_modes, train_alone, without_backward_hooks
from .surroundings import surroundings_of
from .symbols import current_value
from .torchscript import export_script, gradient_refusal, require_stateless

_MOST_GRAPHS = 32


class Source:
    """Gives the graph for a call. Our copies of a module share it."""

    prefix = ""  # of the names that its graphs have for parameters and buffers

    def __init__(self) -> None:
        self.run = jit(_run)  # its own, so that the traces go when the module does

    def __deepcopy__(self, memo: object) -> Source:
        return self

    def graph_for(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, list[Any]]:
        """And the call's inputs, in the graph's order."""
        raise NotImplementedError

    def call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph, inputs = self.graph_for(module, args, kwargs)
        graph.require_layouts(inputs)
        inputs = [as_tensor(x) if is_array(x) else x for x in inputs]
        return graph.nested(self.run(module, graph, inputs, self.prefix))

    def train(self, module: Module, path: str, mode: bool) -> None:
        """Of `module`, which is the part at `path`."""
        for part in module.modules():
            part.training = mode


class Exported(Source):
    def __init__(self, program: Any, library: Library) -> None:
        super().__init__()
        self._graph = Graph(copy.deepcopy(program), library)
        self._structure = program.call_spec.in_spec
        self.training = _mode_of(program)
        positional, self._keywords = pytree.tree_unflatten(
            range(self._structure.num_leaves), self._structure
        )
        names = (
            program.module_call_graph[0].signature.forward_arg_names
            or program.graph_signature.user_inputs
        )
        self._positional = names[: len(positional)]

    def graph_for(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, list[Any]]:
        if self.training is not None and any(m.training != self.training for m in module.modules()):
            written, other = ("train", "eval") if self.training else ("eval", "train")
            raise ArgumentError(
                f"this program has {written} mode written into its dropout or norms; call {written}(), "
                f"export it again in {other} mode, or import the module itself"
            )
        names = [*self._positional, *self._keywords]
        named = dict(zip(names, args, strict=False)) | kwargs
        with contextlib.suppress(KeyError, ValueError):
            if len(args) + len(kwargs) == len(names):
                call = (
                    tuple(named[name] for name in self._positional),
                    {name: named[name] for name in self._keywords},
                )
                return self._graph, self._structure.flatten_up_to(call)
        raise ArgumentError(
            f"this program takes {', '.join(names)}, nested as they were in its export"
        )


def _mode_of(program: Any) -> bool | None:
    """Whether it was exported in training, or None if no operator of it depends on that."""
    modes = []
    for node in (n for module in program.graph_module.modules() for n in module.graph.nodes):
        settings = settings_of(node)
        is_idle = 0 in (settings.get("p"), settings.get("dropout")) or (
            settings.get("running_mean", ...) is None
        )
        flags = ("train", "training", "use_input_stats")
        modes += [settings[flag] for flag in flags if flag in settings and not is_idle]
        modes += [False] * ("no_training" in str(node.target))
    return any(modes) if modes else None


def _modes(original: Any, module: Module) -> dict[str, bool]:
    return {name: find(module, name).training for name, _ in original.named_modules()}


class _Exports:
    """The graphs for calls that differ only in their shapes, and the axes that have been seen to change."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.graphs: deque[Graph] = deque(maxlen=_MOST_GRAPHS)
        self.may_leave_open = True  # until an export has failed for it
        self._first = [tuple(map(current_value, shape)) for shape in shapes]
        self._changed: set[tuple[int, int]] = set()

    def open_axes(self, shapes: Sequence[Shape]) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in shapes]
        for k, (shape, first) in enumerate(zip(shapes, self._first, strict=True)):
            for axis, size in enumerate(shape):
                if is_open(size) or size != first[axis]:
                    self._changed.add((k, axis))
                if (k, axis) in self._changed and current_value(size) > 1 and self.may_leave_open:
                    found[k].append(axis)
        return found


class _Live(Source):
    """A module, which is exported again whenever its Python might decide otherwise than it did."""

    def __init__(self, original: Any, library: Library) -> None:
        super().__init__()
        self._original, self._library = original, library
        self._graphs: OrderedDict[Hashable, _Exports] = OrderedDict()

    def graph_for(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, list[Any]]:
        inputs, structure = pytree.tree_flatten((args, kwargs))
        inputs = [float(x) if isinstance(x, float) else int(x) if is_open(x) else x for x in inputs]
        modes = _modes(self._original, module)
        shapes = [tuple(x.shape) if is_array(x) else () for x in inputs]
        kinds = ((x.ndim, as_dtype(x.dtype)) if is_array(x) else (type(x), repr(x)) for x in inputs)
        key: Any = structure, *modes.values(), *kinds
        if key not in self._graphs:
            self._graphs[key] = _Exports(shapes)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        exports, sizes = self._graphs[key], list(itertools.chain(*shapes))
        # A graph for one shape would tie a size that changes to its value.
        is_changing = exports.may_leave_open and any(map(is_open, sizes))
        for graph in exports.graphs:
            if (graph.has_open_sizes or not is_changing) and graph.assumptions.hold(sizes):
                return graph, inputs
        arguments = pytree.tree_unflatten(map(self._stand_in, inputs), structure)
        if any(axes := exports.open_axes(shapes)):
            with contextlib.suppress(ArgumentError):  # the plain export will say if all is lost
                graph = self._graph(arguments, modes, axes)
                if all(map(graph.agrees_with, exports.graphs)) and graph.assumptions.hold(sizes):
                    exports.graphs.appendleft(graph)
                    return graph, inputs
            exports.may_leave_open = False
        exports.graphs.append(graph := self._graph(arguments, modes, ()))
        graph.assumptions.hold(sizes)
        return graph, inputs

    def _stand_in(self, x: Any) -> Any:
        device = next((p.device for p in self._original.parameters()), None)
        return (
            torch.zeros(
                tuple(map(current_value, x.shape)),
                dtype=getattr(torch, as_dtype(x.dtype)),
                device=device,
            )
            if is_array(x)
            else x
        )

    def _graph(
        self, arguments: Arguments, modes: Mapping[str, bool], axes: Sequence[Sequence[int]]
    ) -> Graph:
        raise NotImplementedError


class Script(_Live):
    def __init__(self, original: Any, library: Library) -> None:
        super().__init__(original, library)
        self._saved = exported(original.save_to_buffer)
        exported(lambda: require_stateless(original))

    def _graph(
        self, arguments: Arguments, modes: Mapping[str, bool], axes: Sequence[Sequence[int]]
    ) -> Graph:
        if any(axes):
            raise ArgumentError("a script is traced for one shape")
        program = exported(lambda: export_script(self._saved, modes, *arguments))
        return Graph(program, self._library, gradient_refusal(self._original))


class Python(_Live):
    prefix = PREFIX

    def __init__(self, original: Any, library: Library) -> None:
        original, self._refusal = without_backward_hooks(original)
        super().__init__(original, library)
        self._outside: Snapshot | None = None
        self._edition = 0

    def _current_edition(self) -> int:
        """It goes up when a global, or anything else outside the module that it reads, has changed."""
        if self._outside and not self._outside.match(()):
            self._graphs.clear()
            self._outside, self._edition = None, self._edition + 1
        return self._edition

    def call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assume(self._current_edition)
        return super().call(module, args, kwargs)[0]

    def _graph(
        self, arguments: Arguments, modes: Mapping[str, bool], axes: Sequence[Sequence[int]]
    ) -> Graph:
        def make() -> Any:
            return in_modes(self._original, modes)

        # Forwards ask for requires_grad before they register a hook, but some operators refuse it.
        with torch.inference_mode(False), torch.enable_grad():
            tracked = pytree.tree_map_only(
                is_float, lambda x: x.clone().requires_grad_().clone(), arguments
            )
        try:
            program = capture(make, tracked, axes)
        except ArgumentError as error:
            if "grad" not in str(error.__cause__) and "differentia" not in str(error.__cause__):
                raise
            program = capture(make, arguments, axes)
        self._outside = surroundings_of(self._original)
        return Graph(program, self._library, self._refusal)

    def train(self, module: Module, path: str, mode: bool) -> None:
        original = self._original.get_submodule(path)
        if all(type(part).train is torch.nn.Module.train for part in original.modules()):
            super().train(module, path, mode)
            return
        copied = in_modes(original, _modes(original, module))
        for name, x in copied.named_parameters():
            x.requires_grad = find(module, name).requires_grad
        train_alone(copied, mode)
        for name, part in copied.named_modules():
            find(module, name).training = part.training
        for name, x in copied.named_parameters():
            find(module, name).requires_grad = x.requires_grad


def _run(module: Module, graph: Graph, inputs: list[Any], prefix: str) -> list[Any]:
    return graph.run(lambda name: find(module, name.removeprefix(prefix)), inputs)


def find(module: Module, name: str) -> Any:
    return reduce(getattr, filter(None, name.split(".")), module)
