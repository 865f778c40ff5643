"""`Module`, `Parameter` and `Buffer`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from ..base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from ..dsl.ir.dtypes import DType, as_dtype
from ..runtime.registry import as_device, names_device
from ..tracing.autograd.methods import RemovableHandle, added_hook
from ..tracing.backing import Backing
from ..tracing.grad_mode import no_grad
from ..tracing.tape import Leaf
from ..tracing.tensor import Tensor, as_tensor, detaching, tensor
from ..tracing.trace import current_trace
from ..tracing.watched import Watched, will_write
from .hooks import Hook, call_with_hooks

Output = TypeVar("Output", covariant=True)


class Parameter(Tensor):
    """A tensor that modules list and optimizers train.

    It shares the memory of an eingrad tensor, and starts as a copy of any other `data`.
    """

    __slots__ = ("requires_grad",)
    can_freeze = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        if current_trace():
            raise TraceError("a Parameter cannot be made inside jit; build the model outside it")
        data = as_tensor(data)
        # As in PyTorch, two parameters in one memory each have their own gradient.
        is_alone = not (data.backing.has_parameter or data.backing.vertex or data.view_)
        super().__init__(data.backing, None if is_alone else detaching(data))
        self.backing.has_parameter, self.requires_grad = True, requires_grad
        (self.view_ or self.backing).vertex = Leaf() if self.dtype.is_floating_point else None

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

    def __reduce__(self) -> Any:
        return type(self), (Tensor(self.backing, self.view_), self.requires_grad)


class UninitializedParameter(Parameter):
    """Holds the place of a parameter whose shape is not known until its module is first called."""

    __slots__ = ()


class Buffer(Tensor):
    """State that is not trained. As an attribute of a module, it does what `register_buffer` does.

    >>> module = nn.Module()
    >>> module.steps = nn.Buffer(eg.tensor(0))
    >>> list(module.state_dict())
    ['steps']
    """

    __slots__ = ("persistent",)

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        data = as_tensor(data)
        super().__init__(data.backing, data.view_)
        self.persistent = persistent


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
    call_hooks: tuple[Hook, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here rather than in __init__, so that a subclass need not call that.
        module = super().__new__(cls)
        module.training = True
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    def __call__(self: _HasForward[Output], *args: Any, **kwargs: Any) -> Output:
        if hooks := self.call_hooks:  # type: ignore[attr-defined]
            return call_with_hooks(self, hooks, args, kwargs)  # type: ignore[no-any-return]
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each call. What it returns, unless None, replaces `args`."""
        return added_hook(self, "call_hooks", Hook("before", hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each call. Likewise, it may replace the output."""
        return added_hook(self, "call_hooks", Hook("after", hook, with_kwargs), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` once the gradients of a call's arguments are known."""
        return added_hook(self, "call_hooks", Hook("backward", hook), prepend)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the `grad` of each parameter, or fill it with zeros."""
        zero_grads(self.parameters(), set_to_none)

    def __setattr__(self, name: str, value: Any) -> None:
        old = object.__getattribute__(self, "__dict__").get(name)
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise DTypeError(
                f"{name} is a parameter, and a {type(value).__name__} in its place would not be "
                f"trained or saved; use {name}.assign(value) or nn.Parameter(value), or `del` it first"
            )
        if isinstance(value, Buffer):
            self.register_buffer(name, Tensor(value.backing, value.view_), value.persistent)
        else:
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

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Tensor]:
        """Give the parameters and persistent buffers, as detached views unless `keep_vars`."""
        own = self._named(lambda m, name, x: isinstance(x, Parameter) or (name, True) in m._buffers)
        return {name: x if keep_vars else x.detach() for name, x in own}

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
                with no_grad():
                    grad = None if x.grad is None else tensor(x.grad, kind, place)
                    changes.append((x, tensor(x, kind, place), grad))
        if changes and current_trace():
            raise TraceError("a module cannot be moved or converted inside jit; do so outside it")
        for x, new, grad in changes:  # only now, in case memory ran out
            new.backing.has_parameter = x.backing.has_parameter
            new.backing.vertex = (x.view_ or x.backing).leaf
            x.backing, x.view_, x.grad = new.backing, None, grad
        return self

    def cuda(self) -> Self:
        return self.to("cuda")

    def cpu(self) -> Self:
        return self.to("cpu")

    def bfloat16(self) -> Self:
        return self.to(DType.bfloat16)

    def float(self) -> Self:
        return self.to(DType.float32)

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


def zero_grads(params: Iterable[Tensor], set_to_none: bool) -> None:
    for param in params:
        if set_to_none:
            param.grad = None
        elif param.grad is not None:
            param.grad.zero_()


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
    with no_grad():
        new = {name: tensor(given[name], device="cpu") for name in own if name in given}
    for name, value in new.items():
        if value.shape != own[name].shape:
            raise ShapeError(
                f"the state does not fit: {name} has shape {value.shape}, not {own[name].shape}"
            )
    for name, value in new.items():
        own[name].assign(value)
