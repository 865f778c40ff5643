"""`Module`, `Parameter` and the containers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from ..base.errors import ArgumentError, BoundsError, DTypeError, ShapeError, TraceError
from ..dsl.ir.dtypes import DType, as_dtype
from ..runtime.registry import as_device, names_device
from ..tracing.backing import Backing
from ..tracing.tensor import Tensor, as_tensor, detaching, tensor
from ..tracing.trace import current_trace
from ..tracing.watched import Watched, will_write

Output = TypeVar("Output", covariant=True)


class Parameter(Tensor):
    """A tensor that modules list and optimizers train.

    It shares the memory of an eingrad tensor, and starts as a copy of any other `data`.
    """

    __slots__ = ("requires_grad",)

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        if current_trace():
            raise TraceError("a Parameter cannot be made inside jit; build the model outside it")
        data = as_tensor(data)
        # As in PyTorch, two parameters in one memory each have their own gradient.
        is_alone = not (data.backing.has_parameter or data.view_)
        super().__init__(data.backing, None if is_alone else detaching(data))
        self.backing.has_parameter, self.requires_grad = True, requires_grad

    def __setattr__(self, name: str, value: Any) -> None:
        will_write(self, name)
        super().__setattr__(name, value)

    @property
    def is_frozen(self) -> bool:  # type: ignore[override]
        return not self.requires_grad

    def on_backing(self, backing: Backing) -> Tensor:
        like = object.__new__(type(self))
        like.backing, like.view_, like.requires_grad = backing, None, self.requires_grad
        return like

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def __reduce__(self) -> Any:
        return type(self), (Tensor(self.backing, self.view_), self.requires_grad)


class UninitializedParameter(Parameter):
    """Holds the place of a parameter whose shape is not known until its module is first called."""

    __slots__ = ()


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _HasForward(Protocol[Output]):
    """Lets a type checker see that calling a module gives what its `forward` gives."""

    @property
    def forward(self) -> Callable[..., Output]: ...


class Module(Watched):
    """The base of all models. Subclasses define `forward`.

    Attributes that are parameters or modules belong to it.
    """

    training: bool
    _buffers: tuple[tuple[str, bool], ...] = ()  # names, and whether each is saved

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here rather than in __init__, so that a subclass need not call that.
        module = super().__new__(cls)
        module.training = True
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    def __call__(self: _HasForward[Output], *args: Any, **kwargs: Any) -> Output:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = object.__getattribute__(self, "__dict__").get(name)
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise DTypeError(
                f"{name} is a parameter, and a {type(value).__name__} in its place would not be "
                f"trained or saved; use {name}.assign(value) or nn.Parameter(value), or `del` it first"
            )
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Add state that is not trained. A persistent buffer is part of `state_dict`."""
        self._buffers = tuple((dict(self._buffers) | {name: persistent}).items())
        setattr(self, name, None if tensor is None else as_tensor(tensor))

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def add_module(self, name: str, module: Module | None) -> None:
        setattr(self, name, module)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, x) for name, x in vars(self).items() if isinstance(x, Module))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def _walk(
        self, prefix: str = "", above: tuple[Module, ...] = ()
    ) -> Iterator[tuple[str, Module]]:
        """Yield every path to a module, so one that is shared appears more than once."""
        yield prefix, self
        for name, child in self.named_children():
            if not any(child is other for other in (*above, self)):
                yield from child._walk(_joined(prefix, name), (*above, self))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._walk())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named(self, wanted: Callable[[Module, str, Tensor], bool]) -> Iterator[tuple[str, Any]]:
        for prefix, module in self._walk():
            for name, x in vars(module).items():
                if isinstance(x, Tensor) and wanted(module, name, x):
                    yield _joined(prefix, name), x

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A parameter that is tied to another name appears once."""
        return _distinct(self._named(lambda module, name, x: isinstance(x, Parameter)))

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._named(lambda module, name, x: name in dict(module._buffers)))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def state_dict(self) -> dict[str, Tensor]:
        """Give the parameters and persistent buffers themselves, not copies, under PyTorch's keys."""
        return dict(
            self._named(lambda m, name, x: isinstance(x, Parameter) or (name, True) in m._buffers)
        )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy in eingrad, NumPy or PyTorch arrays. If any does not fit, nothing changes."""
        own = self.state_dict()
        keys = IncompatibleKeys(
            [k for k in own if k not in state_dict], [k for k in state_dict if k not in own]
        )
        if strict:
            require_same_keys(own, state_dict)
        assign_all(own, state_dict)
        return keys

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, target: object = None, *, dtype: object = None, device: object = None) -> Self:
        """Move the parameters and buffers, or convert the floats."""
        device, dtype = (target, dtype) if names_device(target) else (device, target or dtype)
        place, floats = device and as_device(device), dtype and as_dtype(dtype)
        changes = []
        for x in (*self.parameters(), *self.buffers()):
            kind = floats if floats and x.dtype.is_floating_point else x.dtype
            if kind is not x.dtype or (place and place is not x.backing.device):
                changes.append((x, tensor(x, kind, place).backing))
        if changes and current_trace():
            raise TraceError("a module cannot be moved or converted inside jit; do so outside it")
        for x, backing in changes:  # only now, in case memory ran out
            x.backing, x.view_, backing.has_parameter = backing, None, x.backing.has_parameter
        return self

    def cuda(self) -> Self:
        return self.to("cuda")

    def cpu(self) -> Self:
        return self.to("cpu")

    def bfloat16(self) -> Self:
        return self.to(DType.bfloat16)

    def double(self) -> Self:
        return self.to(DType.float64)

    def half(self) -> Self:
        return self.to(DType.float16)

    def __repr__(self) -> str:
        lines = [
            f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()
        ]
        shapes = [
            f"{name}={list(x.shape)}" for name, x in vars(self).items() if isinstance(x, Parameter)
        ]
        inside = (
            "".join(f"\n  {line}" for line in shapes + lines) + "\n" if lines else ", ".join(shapes)
        )
        return f"{type(self).__name__}({inside})"


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Put a model in training or evaluation mode, and afterwards each module back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        model.train(modes[0][1])  # A module may do more in `train` than set its flag.
        for module, mode in modes:
            module.training = mode


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, x in named:
        first.setdefault(id(x), (name, x))
    return iter(first.values())


def require_same_keys(own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    problems = [
        f"{what} {', '.join(keys[:4])}{f' and {len(keys) - 4} more' if len(keys) > 4 else ''}"
        for what, keys in (
            ("lacks", [k for k in own if k not in given]),
            ("has no place for", [k for k in given if k not in own]),
        )
        if keys
    ]
    if problems:
        raise ArgumentError("the state does not fit: it " + ", and ".join(problems))


def assign_all(own: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
    """Copy each given array into the tensor of its name: all of them, or, on an error, none."""
    # Copies first, in case the two hold the same tensors under different names.
    new = {name: tensor(given[name], device="cpu") for name in own if name in given}
    for name, value in new.items():
        if value.shape != own[name].shape:
            raise ShapeError(
                f"the state does not fit: {name} has shape {value.shape}, not {own[name].shape}"
            )
    for name, value in new.items():
        own[name].assign(value)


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
