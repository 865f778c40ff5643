"""A PyTorch module as an `nn.Module` with the same tree of parameters."""

from __future__ import annotations

import itertools
import os
import zipfile
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any, Self

import torch

from ..base.errors import ArgumentError, FileError
from ..nn import Module, Parameter
from ..runtime.registry import names_device
from ..tracing.tensor import Tensor, tensor
from .complex import as_real
from .evaluating import Library, name_of
from .skeletons import span_of
from .sources import Exported, Python, Script, Source, find


class _Part(Module):
    """Holds a submodule's tensors. The graph knows nothing else of it, so nothing else may change."""

    _is_complete = False

    def __init__(self, source: Source, path: str = "") -> None:
        self._source, self._path = source, path

    def train(self, mode: bool = True) -> Self:
        self._source.train(self, self._path, mode)
        return self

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

    def to(self, target: object = None, *, dtype: object = None, device: object = None) -> Self:
        if dtype or not (target is None or names_device(target)):
            raise ArgumentError(
                "an imported graph has its dtypes written in; convert it in PyTorch, or use eg.autocast"
            )
        return super().to(target, device=device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._source.call(self, args, kwargs)


def _container(root: _Part, path: str) -> _Part:
    for name in filter(None, path.split(".")):
        if name not in vars(root):
            root.add_module(name, _Part(root._source, f"{root._path}.{name}".lstrip(".")))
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
    library = Library({name_of(name): f for name, f in supplied.items()})
    if isinstance(original, torch.export.ExportedProgram):
        source = Exported(original, library)
        module, saved = ImportedModule(source), original.state_dict
        _copy_state(module, original.named_parameters(), original.named_buffers(), saved)
        module.train(source.training is not False)
    elif isinstance(original, torch.nn.Module):
        if any(map(torch.nn.parameter.is_lazy, original.parameters())):
            raise ArgumentError("this module's lazy layers have no weights yet; call it once first")
        kind = Script if isinstance(original, torch.jit.ScriptModule) else Python
        module = ImportedModule(kind(original, library))
        _copy_tree(module, original)
        parameters, buffers = (
            list(f(remove_duplicate=False))
            for f in (original.named_parameters, original.named_buffers)
        )
        _copy_state(module, parameters, buffers, original.state_dict(), kind is Python)
    else:
        raise ArgumentError(
            f"from_torch takes a module, an exported program or a path, not a {type(original).__name__}"
        )
    for part in module.modules():
        part._is_complete = True
    if args or kwargs:
        module._source.graph_for(module, args, kwargs)  # so that whatever is missing shows now
    return module


def _copy_tree(module: _Part, original: Any) -> None:
    """A submodule with two names is one here too."""
    parts = {id(original): module}
    for name, child in original.named_modules(remove_duplicate=False):
        part = parts.setdefault(id(child), _Part(module._source, name))
        part.training = child.training
        if name:
            path, _, own = name.rpartition(".")
            find(module, path).add_module(own, part)


def _copy_state(
    module: _Part,
    parameters: Iterable[tuple[str, Any]],
    buffers: Iterable[tuple[str, Any]],
    saved: Container[str],
    has_identities: bool = False,
) -> None:
    """Tied weights are one tensor here too. A saved file only keeps their memory the same."""
    copies: dict[Hashable, Tensor] = {}
    spans = []
    for is_parameter, named in ((True, parameters), (False, buffers)):
        for name, x in named:
            place = id(x) if has_identities and is_parameter else x.data_ptr() or id(x)
            key = is_parameter, place, x.shape, x.stride(), x.dtype
            if key not in copies:
                data = as_real(x)
                copies[key] = Parameter(data, x.requires_grad) if is_parameter else tensor(data)
                spans.append((*span_of(x), name, is_parameter))
            path, _, own = name.rpartition(".")
            if is_parameter:
                setattr(_container(module, path), own, copies[key])
            else:
                _container(module, path).register_buffer(own, copies[key], name in saved)
    for (_, end, name, a), (start, _, other, b) in itertools.pairwise(sorted(spans)):
        if start < end and (a or b):
            raise ArgumentError(
                f"{name} and {other} are two tensors in the same memory, and would drift apart here; "
                "tie them with `b.weight = a.weight`, take the view inside forward, or clone one"
            )
