"""An operator of ours as one of PyTorch's. A plain call goes past the dispatcher, which is slow."""

from __future__ import annotations

import inspect
import itertools
import marshal
import pkgutil
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base.errors import ArgumentError, GradientError
from ..tracing.function import as_function, name_to_pickle
from ..tracing.tensor import Tensor
from ..tracing.trees import leaves_of
from .private import is_any_autocast_enabled, is_intercepted
from .programs import Program
from .registering import HALF, Order

_numbers = itertools.count()
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TYPES = {
    "float": (int, float, torch.SymInt, torch.SymFloat),
    "int": (int, torch.SymInt),
    "bool": (int,),
}


class TorchOperator(torch.library.CustomOpDef):  # type: ignore[misc]
    """To PyTorch it returns a list, as only a trace can tell how many results there are."""

    def __init__(self, operator: Callable[..., Any]) -> None:
        self._source, function = operator, as_function(operator)
        # As it was written, and so without the `out` and `inplace` that `elementwise` adds.
        self._signature = inspect.signature(inspect.unwrap(operator, stop=inspect.ismethod))
        own = self._signature.parameters.values()
        declarations = [_declaration(function.__name__, p) for p in own]
        self._kinds = {p.name: d.split()[0] for p, d in zip(own, declarations, strict=True)}
        self._defaults = tuple(p.default for p in own)
        self._required = sum(p.default is p.empty for p in own)
        self._program = Program(_flat(function, self._signature), function.__name__)
        # torch.compile keeps its work on disk by our name, and may then call the backward without tracing it.
        code = marshal.dumps(getattr(inspect.unwrap(operator), "__code__", None))
        word = re.sub(r"\W", "", function.__name__, flags=re.ASCII)
        name = f"op{next(_numbers)}x{zlib.crc32(code):x}_{word}"
        order = Order(name, declarations, self._defaults, self._program)
        super().__init__("eingrad", name, order.schema, order.run)
        order.register(self)
        self._in_graphs = order.seeding()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_plain, device = not torch.compiler.is_compiling() and not is_intercepted(), "cpu"
        named = zip(self._kinds, args, strict=False)
        for name, x in (*named, *kwargs.items()) if kwargs else named:
            kind = self._kinds.get(name)
            if kind == "Tensor" and type(x) in _PLAIN and x.is_cpu:
                continue
            _require_kind(name, kind, x)
            for leaf in x if isinstance(x, list | tuple) else (x,):
                if isinstance(leaf, torch.Tensor):
                    is_plain = is_plain and type(leaf) in _PLAIN and not leaf.is_meta
                    device = device if leaf.is_cpu else leaf.device.type
                elif isinstance(leaf, torch.fx.Proxy):
                    is_plain = False
        half = None
        if is_any_autocast_enabled() and device != "meta" and torch.is_autocast_enabled(device):
            half = torch.get_autocast_dtype(device)
        if is_plain:
            results = self._program(self._positional(args, kwargs), half)
            return results[0] if len(results) == 1 else tuple(results)
        results = self._in_graphs(*args, **kwargs, **{HALF: half})
        if isinstance(results, torch.fx.Proxy):  # which has no length
            return results.tracer.create_proxy("call_function", _unlisted, (results,), {})
        return _unlisted(results)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not kwargs and self._required <= len(args) <= len(self._defaults):
            return args + self._defaults[len(args) :]
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def __deepcopy__(self, memo: object) -> TorchOperator:
        return self

    def __reduce__(self) -> Any:
        """As a decorator, it has taken the name by which its function would be found."""
        if name := name_to_pickle(self, self._source):
            return _found, (self._source.__module__, name)
        return TorchOperator, (self._source,)


def _unlisted(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _found(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{module}:{name}")


def _require_kind(name: str, kind: str | None, x: Any) -> None:
    if kind is None or (x is None and kind.endswith("?")):
        return
    kind = kind.rstrip("?")
    types = (torch.Tensor, torch.fx.Proxy) if kind == "Tensor" else _TYPES.get(kind, object)
    if not isinstance(x, types):
        raise ArgumentError(
            f"{name} is of type {kind}, by its annotation or default; "
            "annotate it otherwise, or export a function that has this value written in"
        )


class _NoHiddenWeights(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A trace has stand-ins for its arguments, so any tensor of PyTorch's came by another way."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = f(*args, **(kwargs or {}))
        is_ours = str(sys._getframe(1).f_globals.get("__name__")).startswith("eingrad.")
        is_read = isinstance(result, torch.Tensor) and (is_ours or f.__name__ != "detach")
        if is_read and any(
            isinstance(x, torch.Tensor) and x.requires_grad for x in leaves_of((args, kwargs))
        ):
            raise GradientError(
                "an exported operator reads a tensor that needs a gradient and is not one of its "
                "arguments; pass it as one, or .detach() it"
            )
        return result


def _flat(
    function: Callable[..., Any], signature: inspect.Signature
) -> Callable[..., list[Tensor]]:
    def results(_: Tensor, *values: Any) -> list[Tensor]:
        bound = signature.bind_partial()
        bound.arguments.update(zip(signature.parameters, values, strict=True))
        with _NoHiddenWeights():
            result = function(*bound.args, **bound.kwargs)
        found = list(result) if isinstance(result, tuple | list) else [result]
        if not all(isinstance(leaf, Tensor) for leaf in found):
            raise ArgumentError(f"{function.__name__} must return a tensor or a flat tuple of them")
        return found

    return results


def _declaration(operator: str, parameter: inspect.Parameter) -> str:
    """The parameter in the language of PyTorch's schemas."""
    default, annotation = parameter.default, parameter.annotation
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ArgumentError(
            f"{operator} takes {parameter}, but PyTorch needs each parameter to have a name"
        )
    words = re.findall(
        r"\w+", getattr(annotation, "__name__", "") if type(annotation) is type else str(annotation)
    )
    words += [type(x).__name__ for x in leaves_of(default)]
    kind = next(
        (kind for kind in ("Tensor", "float", "int", "bool", "str") if kind in words), "Tensor"
    )
    is_list = isinstance(default, tuple | list) or not {"list", "tuple", "Sequence"}.isdisjoint(
        words
    )
    declared = f"{kind}{'[]' * is_list}{'?' * (default is None)} {parameter.name}"
    if default is parameter.empty:
        return declared
    return f"{declared}={list(default) if isinstance(default, tuple) else default!r}"
