"""A PyTorch module as an `nn.Module` with the same tree of parameters."""

from __future__ import annotations

import contextlib
import copy
import os
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import reduce
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from ..dsl.dtypes import as_dtype
from ..dsl.errors import ArgumentError, FileError, first_line
from ..nn import Module, Parameter
from ..runtime.devices import names_device
from ..runtime.function import jit
from ..runtime.storage import is_array
from ..runtime.tensor import Tensor, as_tensor, tensor
from .graphs import Graph, Operators, name_of
from .torchscript import export_script

_MOST_GRAPHS = 32


class _Source:
    """Gives the graph for a call. Our copies of a module share it."""

    def __init__(self) -> None:
        self.run = jit(_run)  # its own, so that the traces go when the module does

    def __deepcopy__(self, memo: object) -> _Source:
        return self

    def graph_for(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, list[Any]]:
        """And the call's inputs, in the graph's order."""
        raise NotImplementedError


class _Exported(_Source):
    def __init__(self, program: Any, operators: Operators) -> None:
        super().__init__()
        self._graph, self._structure = (
            Graph(copy.deepcopy(program), operators),
            program.call_spec.in_spec,
        )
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


def _skeleton(module: Any) -> Any:
    """A copy that shares the tensors, so that later edits to the user's module change nothing here."""
    if isinstance(module, torch.jit.ScriptModule):
        return module
    attributes = (x for child in module.modules() for x in vars(child).values())
    tensors = (*module.parameters(), *module.buffers(), *attributes)
    return copy.deepcopy(module, {id(x): x for x in tensors if isinstance(x, torch.Tensor)})


class _Live(_Source):
    """A module, which is exported again for each new shape and mode, so its Python decides as it would."""

    def __init__(self, original: Any, operators: Operators) -> None:
        super().__init__()
        self._original, self._operators = _skeleton(original), operators
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()

    def graph_for(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, list[Any]]:
        inputs, structure = pytree.tree_flatten((args, kwargs))
        inputs = [float(x) if isinstance(x, float) else x for x in inputs]
        is_script = isinstance(
            self._original, torch.jit.ScriptModule
        )  # a trace has its mode written in
        modes = {
            name: _find(module, name).training
            for name, _ in self._original.named_modules()
            if not is_script
        }
        kinds = (
            (tuple(x.shape), as_dtype(x.dtype)) if is_array(x) else (type(x), x) for x in inputs
        )
        key: Any = structure, *modes.values(), *kinds
        if key not in self._graphs:
            args, kwargs = pytree.tree_unflatten(map(self._stand_in, inputs), structure)
            self._graphs[key] = Graph(self._export(args, kwargs, modes), self._operators)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        return self._graphs[key], inputs

    def _stand_in(self, x: Any) -> Any:
        device = next((p.device for p in self._original.parameters()), None)
        return (
            torch.zeros(x.shape, dtype=getattr(torch, as_dtype(x.dtype)), device=device)
            if is_array(x)
            else x
        )

    def _export(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], modes: Mapping[str, bool]
    ) -> Any:
        for name, training in modes.items():
            self._original.get_submodule(name).training = training
        try:
            with torch.enable_grad():
                if isinstance(self._original, torch.jit.ScriptModule):
                    return export_script(self._original, args, kwargs)
                return torch.export.export(self._original, args, kwargs, strict=False)
        except Exception as error:  # whatever the module's own code raises, too
            reason = first_line(error)
            hint = "; pass use_cache=False" * ("Cache" in reason)
            raise ArgumentError(
                f"PyTorch cannot export this module for these inputs: {reason}{hint}"
            ) from error


class _Part(Module):
    """Holds a submodule's tensors. The graph knows nothing else of it, so nothing else may change."""

    _is_complete = False

    def __setattr__(self, name: str, value: Any) -> None:
        replaces_tensor = isinstance(vars(self).get(name), Tensor) and isinstance(value, Tensor)
        if self._is_complete and not (
            name == "training" or name.startswith("_") or replaces_tensor
        ):
            raise ArgumentError(
                f"setting {name} would have no effect on an imported graph; change the module in PyTorch "
                "before from_torch, or put this one inside a module of your own"
            )
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(
            "a part of an imported module cannot be called alone; import that part by itself"
        )


class ImportedModule(_Part):
    """It has the original's submodules as containers, so `state_dict` has the same keys."""

    def __init__(self, source: _Source) -> None:
        self._source = source

    def to(self, target: object = None, *, dtype: object = None, device: object = None) -> Self:
        if dtype or not (target is None or names_device(target)):
            raise ArgumentError(
                "an imported graph has its dtypes written in; convert it in PyTorch, or use eg.autocast"
            )
        return super().to(target, device=device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        graph, inputs = self._source.graph_for(self, args, kwargs)
        return graph.nested(
            self._source.run(self, graph, [as_tensor(x) if is_array(x) else x for x in inputs])
        )


def _run(module: Module, graph: Graph, inputs: list[Any]) -> list[Any]:
    return graph.run(lambda name: _find(module, name), inputs)


def _find(module: Module, name: str) -> Any:
    return reduce(getattr, filter(None, name.split(".")), module)


def _container(root: Module, path: str) -> Module:
    for name in filter(None, path.split(".")):
        if name not in vars(root):
            root.add_module(name, _Part())
        root = getattr(root, name)
    return root


def _loaded(path: str | os.PathLike[str]) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            is_script = any(name.endswith("/constants.pkl") for name in archive.namelist())
        with open(path, "rb") as file:
            return torch.jit.load(file, "cpu") if is_script else torch.export.load(file)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, RuntimeError, KeyError, AssertionError) as error:
        raise FileError(
            f"{path} is damaged, or is neither a .pt2 program nor a TorchScript file"
        ) from error


def imported(
    original: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    supplied: Mapping[Any, Callable[..., Any]],
) -> Module:
    original = _loaded(original) if isinstance(original, str | os.PathLike) else original
    operators = {name_of(name): f for name, f in supplied.items()}
    if isinstance(original, torch.export.ExportedProgram):
        module, saved = ImportedModule(_Exported(original, operators)), original.state_dict
        parameters, buffers = original.named_parameters(), original.named_buffers()
    elif isinstance(original, torch.nn.Module):
        module, saved = ImportedModule(_Live(original, operators)), original.state_dict()
        parameters, buffers = (
            f(remove_duplicate=False) for f in (original.named_parameters, original.named_buffers)
        )
        for name, child in original.named_modules():
            _container(module, name).training = child.training
    else:
        raise ArgumentError(
            f"from_torch takes a module, an exported program or a path, not a {type(original).__name__}"
        )

    copies: dict[Hashable, Tensor] = {}
    for is_parameter, named in ((True, parameters), (False, buffers)):
        for name, x in named:
            # Tied weights are one tensor here too. A saved file only keeps their memory the same.
            key = is_parameter, x.data_ptr() or id(x), x.shape, x.stride(), x.dtype
            if key not in copies:
                copies[key] = Parameter(x, x.requires_grad) if is_parameter else tensor(x)
            path, _, own = name.rpartition(".")
            if is_parameter:
                setattr(_container(module, path), own, copies[key])
            else:
                _container(module, path).register_buffer(own, copies[key], name in saved)
    for part in module.modules():
        part._is_complete = True
    if args or kwargs:
        module._source.graph_for(module, args, kwargs)  # so that whatever is missing shows now
    return module
