"""A program as a `torch.library` operator, for PyTorch's own compilers and for exports.

Those must know the size of all that is kept before anything is compiled, so here the backward is a further
such operator, which starts from the arguments again, and so on to any order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from ..base.errors import ArgumentError, GradientError
from ..dsl.ir.lengths import evaluated
from ..runtime.cpu import CPU
from ..tracing.autocast import autocast
from ..tracing.calls.arguments import Arguments, numbers_in
from ..tracing.calls.family import exact_shapes
from ..tracing.calls.sizing import Sizing, traced_with
from ..tracing.calls.specialization import Specialization
from ..tracing.function import Function
from ..tracing.trees import leaves_of, map_leaves
from ..tracing.watched import Watched
from .calls import draws
from .private import is_in_forward_mode, overload_of
from .programs import SEED, Program, device_among, new_seed, require_same_state, traced_arguments
from .symbols import example_of

HALF = (
    "eingrad_half"  # the parameter for autocast's dtype, which is over when a compiled graph runs
)
FUNCTIONS: dict[
    str, Callable[..., Any]
] = {}  # by PyTorch's names for them, to be traced in a graph
_WIDEST_RANGE, _INDEX_BITS = 1 << 20, 54  # the product of all ranges must fit an index


def _is_tensor(x: Any) -> bool:
    return isinstance(x, torch.Tensor)


def _has_tangent(x: Any) -> bool:
    return _is_tensor(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None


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


class _Traceable(Watched):
    """A trace that meets it in a graph then depends on the Python state that `f` reads."""

    def __init__(self, f: Callable[..., Any], defaults: Sequence[Any]) -> None:
        self.f, self._defaults = f, defaults

    def __call__(self, *args: Any, **options: Any) -> list[Any]:
        with autocast(dtype=options[HALF]) if options.get(HALF) else contextlib.nullcontext():
            results: list[Any] = self.f(None, *args, *self._defaults[len(args) :])
        return results


class Order:
    """A function, or one of its derivatives. As an operator, it takes a seed after its own arguments."""

    def __init__(
        self, name: str, parameters: Sequence[str], defaults: Sequence[Any], program: Program
    ) -> None:
        self.name, self._parameters, self._defaults, self._program = (
            name,
            parameters,
            defaults,
            program,
        )
        self.schema = _schema([*parameters, "Tensor? eingrad_seed=None"])

    def register(self, operator: Any) -> None:
        operator.register_kernel(None)(self.run)
        operator.register_fake(self._infer)
        operator.register_autograd(self._backward, setup_context=self._save)
        self._operator = operator

    def seeding(self) -> Any:
        """Make the operator that graphs have, which draws a seed if it needs one, and calls this one.

        PyTorch would merge two calls of one that drew inside its kernel.
        """

        def kernel(*args: Any, **options: Any) -> Any:
            own, _ = self._apart(args)
            if is_in_forward_mode() and any(map(_has_tangent, leaves_of(own))):
                raise GradientError(  # PyTorch would take the result's for zero
                    f"{self._program.name} has no forward mode in a graph, as under torch.compile "
                    "or torch.func.linearize; use torch.func.jvp outside those"
                )
            with exact_shapes():
                traced = self._program.function.trace_for(self._arguments(own, options))
            seed = new_seed(device_among(leaves_of(own))) if draws(traced) else None
            return overload_of(self._operator)(*own, seed, **options)

        name = f"{self.name}_seeding"
        torch.library.define(f"eingrad::{name}", _schema(self._parameters))
        torch.library.impl(f"eingrad::{name}", "CompositeImplicitAutograd", kernel)
        FUNCTIONS[f"eingrad.{name}"] = _Traceable(self._program.f, self._defaults)
        _ = self._derivative  # a graph that torch.compile has kept may call it untraced
        return getattr(torch.ops.eingrad, name).default

    def _apart(self, args: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """Its own, and the seed. PyTorch leaves out trailing arguments that have their defaults."""
        every = [*args, *(*self._defaults, None)[len(args) :]]
        return every[:-1], every[-1]

    def _arguments(self, own: Sequence[Any], options: Mapping[str, Any]) -> Arguments:
        return traced_arguments((SEED, options.get(HALF), b"", *own), CPU)

    def run(self, *args: Any, **options: Any) -> list[Any]:
        own, seed = self._apart(args)
        with torch.no_grad():
            form, tensors = self._program.prepared(own, options.get(HALF), seed)
        if seed is None and form.call.draws:
            raise ArgumentError(f"{self._program.name} draws random numbers, and was given no seed")
        self._latest = form.call.traced, form.call.arguments.captured
        return list(form.run(tensors, seed))

    def _infer(self, *args: Any, **options: Any) -> list[Any]:
        own, _ = self._apart(args)
        arguments, leaves = self._arguments(own, options), (SEED, None, None, *leaves_of(own))
        theirs = [
            n
            for leaf, kind in zip(leaves, arguments.kinds, strict=True)
            for n in getattr(leaf, "shape", numbers_in(kind))
        ]
        traced, sizes = _traced_for(self._program.function, arguments, theirs)
        self._latest = self._program.accepted(traced), arguments.captured
        empty = partial(torch.empty, device=device_among(leaves_of(own)))
        return [
            empty([evaluated(n, sizes) for n in y.shape], dtype=getattr(torch, y.dtype))
            for y in traced.computation.outputs
        ]

    def _save(self, ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: Any) -> None:
        own, seed = self._apart(inputs)
        tensors = list(filter(_is_tensor, leaves_of(own)))
        ctx.save_for_backward(seed, *tensors)
        ctx.blanks = map_leaves(lambda x: ... if _is_tensor(x) else x, own)
        ctx.wanted = [x.requires_grad for x in tensors]
        ctx.state, ctx.options = self._latest, keyword_only_inputs

    def _backward(self, ctx: Any, cotangents: Sequence[Any]) -> Any:
        require_same_state(self._program, *ctx.state)
        seed, *tensors = ctx.saved_tensors
        remaining, wanted = iter(tensors), iter(ctx.wanted)
        own = map_leaves(lambda x: next(remaining) if x is ... else x, ctx.blanks)
        found = iter(self._derivative(cotangents, ctx.wanted, *own, seed, **ctx.options))

        def gradient(argument: Any) -> Any:
            if isinstance(argument, tuple | list) and any(map(_is_tensor, argument)):
                return list(map(gradient, argument))
            return next(found) if _is_tensor(argument) and next(wanted) else None

        return (*map(gradient, own), None)[: len(ctx.needs_input_grad)]

    @cached_property
    def _derivative(self) -> Any:
        depth = len(self._parameters)
        order = Order(
            f"{self.name}_backward",
            (f"Tensor[] eingrad_dy{depth}", f"bool[] eingrad_wanted{depth}", *self._parameters),
            (None, None, *self._defaults),
            self._program.pulled_back,
        )
        operator = torch.library.CustomOpDef("eingrad", order.name, order.schema, order.run)
        order.register(operator)
        return operator


def _schema(parameters: Sequence[str]) -> str:
    return f"({', '.join([*parameters, '*', f'ScalarType? {HALF}=None'])}) -> Tensor[]"
