"""A program as a `torch.library` operator, for PyTorch's own compilers and for exports.

Those must know the size of all that is kept before anything is compiled, so here the backward is a further
such operator, which starts from the arguments again, and so on to any order.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from ..dsl.ir.lengths import evaluated
from ..ops import zeros
from ..runtime.cpu import CPU
from ..tracing.autocast import autocast
from ..tracing.calls.arguments import Arguments, numbers_in
from ..tracing.calls.family import exact_shapes
from ..tracing.calls.sizing import Sizing, traced_with
from ..tracing.calls.specialization import Specialization
from ..tracing.function import Function
from ..tracing.trees import leaves_of, map_leaves
from ..tracing.watched import Watched
from .programs import SEED, Program, device_among, require_same_state, traced_arguments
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

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f


class Order:
    """A function, or one of its derivatives. The first draws a seed and returns it, and those take it."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[str],
        defaults: Sequence[Any],
        program: Program,
        depth: int = 0,
    ) -> None:
        self._name, self._parameters, self._defaults = name, parameters, defaults
        self._program, self._depth = program, depth
        own = ["Tensor eingrad_seed"] * bool(depth) + [*parameters, f"*, ScalarType? {HALF}=None"]
        self.schema = f"({', '.join(own)}) -> Tensor[]"
        self.tags = () if depth else (torch.Tag.nondeterministic_seeded,)

    def register(self, operator: Any) -> None:
        operator.register_kernel(None)(self.run)
        operator.register_fake(self._infer)
        operator.register_autograd(self._backward, setup_context=self._save)
        if not self._depth:
            FUNCTIONS[f"eingrad.{self._name}"] = partial(self._inlined, _Traceable(self._program.f))
            _ = self._derivative

    def _apart(self, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """The seed, and all the others. PyTorch leaves out trailing arguments that have their defaults."""
        seed, *own = args if self._depth else (None, *args)
        return seed, (*own, *self._defaults[len(own) :])

    def _inlined(self, own: _Traceable, *args: Any, **options: Any) -> list[Any]:
        seed, half = zeros(SEED.shape, dtype="int64"), options.get(HALF)
        with autocast(dtype=half) if half else contextlib.nullcontext():
            return [*own.f(seed, *self._apart(args)[1]), seed]

    def run(self, *args: Any, **options: Any) -> list[Any]:
        seed, own = self._apart(args)
        with torch.no_grad():
            form, tensors = self._program.prepared(own, options.get(HALF))
        self._latest = form.call.traced, form.call.arguments.captured
        results = list(form.run(tensors, seed := form.seeded(seed)))
        if self._depth:
            return results
        return [*results, torch.zeros_like(SEED, device=form.call.device) if seed is None else seed]

    def _infer(self, *args: Any, **options: Any) -> list[Any]:
        own = self._apart(args)[1]
        arguments = traced_arguments(own, options.get(HALF), CPU, b"")
        leaves = (SEED, None, None, *leaves_of(own))
        theirs = [
            n
            for leaf, kind in zip(leaves, arguments.kinds, strict=True)
            for n in (leaf.shape if _is_tensor(leaf) else numbers_in(kind))
        ]
        traced, sizes = _traced_for(self._program.function, arguments, theirs)
        self._latest = self._program.accepted(traced), arguments.captured
        empty = partial(torch.empty, device=device_among(leaves_of(own)))
        results = [
            empty([evaluated(n, sizes) for n in y.shape], dtype=getattr(torch, y.dtype))
            for y in traced.computation.outputs
        ]
        return results if self._depth else [*results, empty(SEED.shape, dtype=SEED.dtype)]

    def _save(
        self, ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: Sequence[Any]
    ) -> None:
        seed, own = self._apart(inputs)
        results = output if self._depth else output[:-1]
        tensors = list(filter(_is_tensor, leaves_of(own)))
        ctx.save_for_backward(seed if self._depth else output[-1], *tensors)
        ctx.blanks = map_leaves(lambda x: ... if _is_tensor(x) else x, own)
        ctx.wanted, ctx.options = [x.requires_grad for x in tensors], keyword_only_inputs
        ctx.state, ctx.results = self._latest, len(results)

    def _backward(self, ctx: Any, cotangents: Sequence[Any]) -> Any:
        require_same_state(self._program, *ctx.state)
        seed, *tensors = ctx.saved_tensors
        remaining, wanted = iter(tensors), iter(ctx.wanted)
        own = map_leaves(lambda x: next(remaining) if x is ... else x, ctx.blanks)
        found = iter(
            self._derivative(seed, cotangents[: ctx.results], ctx.wanted, *own, **ctx.options)
        )

        def gradient(argument: Any) -> Any:
            if isinstance(argument, tuple | list) and any(map(_is_tensor, argument)):
                return list(map(gradient, argument))
            return next(found) if _is_tensor(argument) and next(wanted) else None

        every = itertools.chain([None] * bool(self._depth), map(gradient, own))
        return tuple(itertools.islice(every, len(ctx.needs_input_grad)))

    @cached_property
    def _derivative(self) -> Any:
        name, depth = f"{self._name}_backward", self._depth + 1
        parameters = (
            f"Tensor[] eingrad_dy{depth}",
            f"bool[] eingrad_wanted{depth}",
            *self._parameters,
        )
        order = Order(
            name, parameters, (None, None, *self._defaults), self._program.pulled_back, depth
        )
        order.register(
            operator := torch.library.CustomOpDef("eingrad", name, order.schema, order.run)
        )
        return operator
