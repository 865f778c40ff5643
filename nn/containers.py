"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ..base.errors import ArgumentError, BoundsError
from ..tracing.tensor import Tensor
from .module import Module, Parameter


class ModuleList(Module):
    """Holds modules by position, so that their parameters belong to its owner."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        if not isinstance(module, Module):
            raise ArgumentError(
                f"a {type(self).__name__} holds modules, not a {type(module).__name__}"
            )
        setattr(self, str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __len__(self) -> int:
        return sum(1 for _ in self.children())

    def _name_at(self, position: int) -> str:
        names = [name for name, _ in self.named_children()]
        if not -len(names) <= position < len(names):
            raise BoundsError(f"there is no module {position} among {len(names)}")
        return names[position]

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return (Sequential if isinstance(self, Sequential) else ModuleList)().extend(
                list(self)[position]
            )
        return getattr(self, self._name_at(position))

    def __setitem__(self, position: int, module: Module) -> None:
        setattr(self, self._name_at(position), module)


class Sequential(ModuleList):
    """Applies its modules in order. They may also be given as one dict, by name."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            super().__init__(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """Holds modules by name, so that their parameters belong to its owner."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        for name, module in (modules or {}).items():
            self[name] = module

    def __getitem__(self, name: str) -> Any:
        return dict(self.named_children())[name]

    def __setitem__(self, name: str, module: Module) -> None:
        if hasattr(type(self), name):
            raise ArgumentError(f"{name!r} cannot be a key, as it is an attribute of ModuleDict")
        self.add_module(name, module)

    def __iter__(self) -> Iterator[str]:
        return self.keys()

    def __len__(self) -> int:
        return len(list(self.keys()))

    def keys(self) -> Iterator[str]:
        return (name for name, _ in self.named_children())

    def values(self) -> Iterator[Module]:
        return self.children()

    def items(self) -> Iterator[tuple[str, Module]]:
        return self.named_children()


class ParameterDict(Module):
    """Holds parameters by name, so that they belong to its owner. Other tensors become parameters."""

    def __init__(self, parameters: Mapping[str, Any] | None = None) -> None:
        for name, parameter in dict(parameters or {}).items():
            self[name] = parameter

    def __getitem__(self, name: str) -> Parameter:
        return dict(self.items())[name]

    def __setitem__(self, name: str, parameter: Any) -> None:
        if hasattr(type(self), name):
            raise ArgumentError(f"{name!r} cannot be a key, as it is an attribute of ParameterDict")
        setattr(self, name, _as_parameter(parameter))

    def __iter__(self) -> Iterator[str]:
        return self.keys()

    def __len__(self) -> int:
        return len(_held_by(self))

    def keys(self) -> Iterator[str]:
        return iter(_held_by(self))

    def values(self) -> Iterator[Parameter]:
        return iter(_held_by(self).values())

    def items(self) -> Iterator[tuple[str, Parameter]]:
        return iter(_held_by(self).items())


class ParameterList(Module):
    """Holds parameters by position, so that they belong to its owner. Other tensors become parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(values or ())

    def append(self, value: Any) -> Self:
        setattr(self, str(len(self)), _as_parameter(value))
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        for value in list(values):
            self.append(value)
        return self

    def __iter__(self) -> Iterator[Parameter]:
        return iter(_held_by(self).values())

    def __len__(self) -> int:
        return len(_held_by(self))

    def __getitem__(self, position: int | slice) -> Any:
        found = list(self)[position]
        return ParameterList(found) if isinstance(found, list) else found

    def __setitem__(self, position: int, value: Any) -> None:
        setattr(self, list(_held_by(self))[position], _as_parameter(value))


def _as_parameter(value: Any) -> Parameter:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"this container holds tensors, not a {type(value).__name__}")
    return value if isinstance(value, Parameter) else Parameter(value)


def _held_by(module: Module) -> dict[str, Parameter]:
    return {name: x for name, x in vars(module).items() if isinstance(x, Parameter)}
