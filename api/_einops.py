"""A back end for einops, which is defined as soon as einops is loaded, before eingrad or after it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import ops
from .tracing.tensor import Tensor, tensor
from .tracing.trace import current_trace

_BACKENDS = "einops._backends"
# einops finds back ends among a class's subclasses, which that class does not keep alive.
_defined: list[type] = []


class _UncachedShape(tuple[int, ...]):
    """einops caches by shape if it can, and hashing a size that changes would pin it."""

    __hash__ = None  # type: ignore[assignment]


class _Backend:
    framework_name = "eingrad"

    def is_appropriate_type(self, x: object) -> bool:
        return isinstance(x, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def from_numpy(self, array: Any) -> Tensor:
        return tensor(array)

    def to_numpy(self, x: Tensor) -> Any:
        return x.numpy()

    def arange(self, start: int, stop: int) -> Tensor:
        return ops.arange(start, stop)

    def shape(self, x: Tensor) -> tuple[int, ...]:
        return _UncachedShape(x.shape) if current_trace() else x.shape

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Any:
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(tensors)

    def add_axis(self, x: Tensor, position: int) -> Tensor:
        return x.unsqueeze(position)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        for position in sorted(pos2len):
            x = x.unsqueeze(position)
        return x.expand([pos2len.get(axis, -1) for axis in range(n_axes)])

    def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
        return x.repeat(repeats)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return ops.cat(tensors, axis)

    def einsum(self, pattern: str, *tensors: Tensor) -> Tensor:
        return ops.einsum(pattern, *tensors)


def _define_backend(backends: ModuleType) -> None:
    _defined.append(type("EingradBackend", (_Backend, backends.AbstractBackend), {}))


class _Loader:
    """The loader of einops's back ends, which then defines ours."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # A package that holds an object of ours would be taken for the user's code, and be searched.
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _define_backend(module)


class _Finder:
    """Leaves every import to the other finders, but gives one module the loader above."""

    def find_spec(self, name: str, *where: Any, **options: Any) -> ModuleSpec | None:
        if name != _BACKENDS:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, *where, **options) for f in others)), None)
        if spec:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


if _BACKENDS in sys.modules:
    _define_backend(sys.modules[_BACKENDS])
else:
    sys.meta_path.insert(0, _Finder())
