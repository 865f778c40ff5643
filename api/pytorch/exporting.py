"""An operator as a `torch.library` operator. Its backward is another such, and so on to any order."""

from __future__ import annotations

import inspect
import itertools
import marshal
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ..base.errors import ArgumentError, DeviceError, GradientError
from ..dsl.ir.dtypes import as_dtype
from ..dsl.ir.lengths import evaluated
from ..runtime.cpu import CPU
from ..runtime.device import DeviceArray
from ..tracing.backing import Backing
from ..tracing.calls.arguments import Arguments, numbers_in
from ..tracing.calls.family import exact_shapes
from ..tracing.calls.sizing import Sizing, traced_with
from ..tracing.calls.specialization import Specialization
from ..tracing.differentiate import gradients
from ..tracing.function import Function, as_function, jit
from ..tracing.tensor import Tensor
from ..tracing.trees import leaves_of, map_leaves
from .cuda_graphs import is_capturing, joining_capture
from .symbols import example_of

_WIDEST_RANGE, _INDEX_BITS = 1 << 20, 54  # the product of all ranges must fit an index
_numbers = itertools.count()
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # by PyTorch's names for them, for `from_torch`


class TorchOperator(torch.library.CustomOpDef):  # type: ignore[misc]
    """To PyTorch it returns a list, as only a trace can tell how many results there are."""

    parameters: dict[str, str]  # their types in its schema

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # PyTorch would silently take the tangent of any custom operator to be zero.
        if forward_ad._current_level >= 0:
            tensors = (x for x in leaves_of((args, kwargs)) if isinstance(x, torch.Tensor))
            if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
                raise GradientError(
                    "an exported operator has no forward-mode derivative; use torch.autograd.grad"
                )
        for name, x in (*zip(self.parameters, args, strict=False), *kwargs.items()):
            kind = self.parameters.get(name, "")
            is_tensor = isinstance(x, torch.Tensor)
            if (kind in ("Tensor", "Tensor?") and not is_tensor and x is not None) or (
                kind in ("float", "int", "bool")
                and not isinstance(x, int | float if kind == "float" else int)
            ):
                raise ArgumentError(
                    f"{name} is of type {kind.rstrip('?')}, by its annotation or default; "
                    "annotate it otherwise, or export a function that has this value written in"
                )
        results = super().__call__(*args, **kwargs)
        return results[0] if len(results) == 1 else tuple(results)

    def __deepcopy__(self, memo: object) -> TorchOperator:
        return self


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


def exported(operator: Callable[..., Any]) -> TorchOperator:
    function = as_function(operator)
    # As it was written, and so without the `out` and `inplace` that `elementwise` adds.
    signature = inspect.signature(inspect.unwrap(operator, stop=inspect.ismethod))
    parameters = [_declaration(function.__name__, p) for p in signature.parameters.values()]

    def results(*values: Any) -> list[Any]:
        if is_capturing():  # a constant that the trace made would only be filled by a replay
            raise DeviceError(
                f"call {function.__name__} with such arguments once before a CUDA graph captures it"
            )
        bound = signature.bind_partial()
        bound.arguments.update(zip(signature.parameters, values, strict=True))
        with _NoHiddenWeights():
            result = function(*bound.args, **bound.kwargs)
        found = list(result) if isinstance(result, tuple | list) else [result]
        if not all(isinstance(leaf, Tensor) for leaf in found):
            raise ArgumentError(f"{function.__name__} must return a tensor or a flat tuple of them")
        return found

    # torch.compile keeps its work on disk by our name, and may then call the backward without tracing it.
    name, code = (
        re.sub(r"\W", "", function.__name__, flags=re.ASCII),
        getattr(inspect.unwrap(operator), "__code__", None),
    )
    defaults = [p.default for p in signature.parameters.values()]
    order = _Order(
        f"op{next(_numbers)}x{zlib.crc32(marshal.dumps(code)):x}_{name}",
        parameters,
        defaults,
        jit(results),
    )
    _ = order.derivative
    return order.operator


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


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor | torch.Tensor) and x.is_floating_point()


def _traced_for(
    function: Function[Any], arguments: Arguments, theirs: Sequence[Any]
) -> tuple[Specialization, list[Any]]:
    """A trace that leaves open the numbers that PyTorch does, and its symbols in PyTorch's terms.

    It is only for the shapes of the results. PyTorch is told of all that it assumes.
    """
    groups: dict[str, list[int]] = {}
    for position, size in enumerate(theirs):
        if isinstance(size, torch.SymInt) and example_of(size) > 1:
            groups.setdefault(str(size), []).append(position)
    numbers, widest = arguments.numbers, min(_WIDEST_RANGE, 1 << _INDEX_BITS // max(len(groups), 1))
    ranges = [(own, 2, max(widest, 4 * numbers[own[0]])) for own in groups.values()]
    trace = partial(function.traced_once, arguments)
    traced = traced_with(Sizing.of(numbers, ranges), numbers, trace, lambda _: None)
    with exact_shapes():
        traced = traced or function.trace_for(arguments)
    sizes = (traced.sizing or Sizing(tuple(numbers), ())).values_for(theirs)
    assert sizes is not None
    return traced, sizes


class _Order:
    """A function, or one of its derivatives. Each takes positional arguments and gives a list."""

    def __init__(
        self, name: str, parameters: list[str], defaults: list[Any], function: Function[Any]
    ) -> None:
        self._name, self._parameters, self._defaults, self._function = (
            name,
            parameters,
            defaults,
            function,
        )
        self.operator = TorchOperator(
            "eingrad", name, f"({', '.join(parameters)}) -> Tensor[]", self._run
        )
        self.operator.parameters = {
            p.split()[1].partition("=")[0]: p.split()[0] for p in parameters
        }
        FUNCTIONS[f"eingrad.{name}"] = lambda *args: function(*args, *defaults[len(args) :])
        self.operator.register_kernel(None)(self._run)
        self.operator.register_fake(self._infer)
        self.operator.register_autograd(self._backward, setup_context=self._save)

    def _traced(self, args: Sequence[Any]) -> tuple[Specialization, Any]:
        # PyTorch leaves out trailing arguments that have their defaults.
        arguments = Arguments((*args, *self._defaults[len(args) :]), {})
        return self._accepted(self._function.trace_for(arguments), arguments), arguments

    def _accepted(self, traced: Specialization, arguments: Arguments) -> Specialization:
        if traced.runner.written or traced.effects:
            raise ArgumentError(
                f"{self._name.partition('_')[2]} assigns to a tensor or to Python state, or draws "
                "random numbers, which its backward could not repeat in PyTorch; return new "
                "tensors, and pass a random mask in"
            )
        self._latest = traced.conditions, arguments.captured
        return traced

    def _run(self, *args: Any) -> list[Any]:
        if not is_capturing():
            return self._results(args)
        with joining_capture(leaves_of(args)):
            # PyTorch only manages a graph's results if they are in storages of its own.
            return [result.clone() for result in self._results(args)]

    def _results(self, args: Sequence[Any]) -> list[Any]:
        traced, arguments = self._traced(args)
        return [torch.from_dlpack(result) for result in traced(arguments)]

    def _infer(self, *args: Any) -> list[Any]:
        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                shape, dtype = tuple(map(example_of, leaf.shape)), as_dtype(leaf.dtype)
                return Tensor(Backing.of(DeviceArray(shape, dtype, None, 0, CPU)))  # never run
            return leaf

        like = next((leaf for leaf in leaves_of(args) if isinstance(leaf, torch.Tensor)), None)
        args = (*args, *self._defaults[len(args) :])
        arguments = Arguments(map_leaves(stand_in, args), {})
        theirs = [
            n
            for leaf, kind in zip(leaves_of(args), arguments.kinds, strict=True)
            for n in (leaf.shape if isinstance(leaf, torch.Tensor) else numbers_in(kind))
        ]
        traced, sizes = _traced_for(self._function, arguments, theirs)
        outputs = self._accepted(traced, arguments).computation.outputs
        return [
            torch.empty(
                [evaluated(n, sizes) for n in v.shape],
                dtype=getattr(torch, v.dtype),
                device=getattr(like, "device", None),
            )
            for v in outputs
        ]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.save_for_backward(
            *(leaf for leaf in leaves_of(inputs) if isinstance(leaf, torch.Tensor))
        )
        ctx.inputs = map_leaves(
            lambda leaf: ... if isinstance(leaf, torch.Tensor) else leaf, inputs
        )
        ctx.wanted = [leaf.requires_grad for leaf in leaves_of(inputs) if _is_float(leaf)]
        ctx.conditions, ctx.captured = self._latest
        ctx.smooth = list(map(_is_float, output))

    def _backward(self, ctx: Any, cotangents: Sequence[Any]) -> Any:
        if not ctx.conditions.hold_with(ctx.captured):
            raise GradientError(
                "a global or closure variable of an exported operator changed between its forward and its "
                "backward; pass that value as an argument"
            )
        saved = iter(ctx.saved_tensors)
        inputs = map_leaves(lambda leaf: next(saved) if leaf is ... else leaf, ctx.inputs)
        given = list(itertools.compress(cotangents, ctx.smooth))
        found, wanted = (
            iter(self.derivative.operator._opoverload(given, ctx.wanted, *inputs)),
            iter(ctx.wanted),
        )

        def gradient(argument: Any) -> Any:
            if isinstance(argument, tuple | list) and any(
                isinstance(x, torch.Tensor) for x in argument
            ):
                return list(map(gradient, argument))
            return next(found) if _is_float(argument) and next(wanted) else None

        return tuple(map(gradient, inputs[: len(ctx.needs_input_grad)]))

    @cached_property
    def derivative(self) -> _Order:
        """It computes again whatever it needs of the forward pass, so only the inputs are kept."""
        function, depth = self._function, len(self._parameters)

        def backward(
            cotangents: Sequence[Tensor], wanted: Sequence[bool], *args: Any
        ) -> list[Tensor]:
            targets = itertools.compress(filter(_is_float, leaves_of(args)), wanted)
            return gradients(
                list(filter(_is_float, function(*args))), list(targets), list(cotangents)
            )

        parameters = [
            f"Tensor[] eingrad_dy{depth}",
            f"bool[] eingrad_wanted{depth}",
            *self._parameters,
        ]
        return _Order(
            f"{self._name}_backward", parameters, [None, None, *self._defaults], jit(backward)
        )
