"""A function of ours, called on PyTorch's tensors behind one autograd function.

Its forward program keeps what its backward program needs. Gradients of gradients, forward mode and
`vmap` are further such functions, which start from the arguments again.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from ..base.errors import ArgumentError, DeviceError, GradientError
from ..runtime.device import Device
from ..runtime.registry import as_device
from ..tracing.calls.arguments import Arguments
from ..tracing.calls.specialization import Specialization
from ..tracing.function import Function
from ..tracing.trees import flatten, leaves_of, map_leaves
from . import derived
from .calls import Call
from .memory import readable, stand_in
from .private import (
    is_in_forward_mode,
    is_in_old_vmap,
    is_recorded,
    is_transformed,
    is_transforming,
    never_compiled,
    plain_apply,
    saved_tensor_hooks,
    without_transformations,
)
from .streams import is_capturing

_MOST_CALLS = 256
_NESTS = frozenset({list, tuple})
_CPU = torch.device("cpu")
SEED = torch.empty(2, dtype=torch.int64, device="meta")


class Program:
    """Unless it `keeps_arguments`, `f` may write to them, and has only gradients of the first order.

    A call runs on `device`, or else on that of its arguments. `half` is its dtype for autocast, if any.
    """

    def __init__(
        self, f: derived.Traceable, name: str, keeps_arguments: bool = True, device: Any = None
    ) -> None:
        self.f, self.name, self.keeps_arguments, self._device = f, name, keeps_arguments, device
        self.function = Function(partial(derived.with_gradients, f))
        self._forms: dict[Hashable, Form] = {}

    def __call__(self, args: Sequence[Any], half: Any = None, seed: Any = None) -> Sequence[Any]:
        """Without a `seed`, it takes one from PyTorch's generator, if it draws."""
        if not (is_transforming() or is_in_forward_mode()):
            form, tensors = self.prepared(args, half, seed)
            return form.run(tensors, seed)
        with torch.no_grad(), without_transformations():
            form, tensors = self.prepared(args, half, seed)
        results: Sequence[Any] = _Transformable.apply(form, form.seeded(seed), *tensors)
        return results

    def prepared(
        self,
        args: Sequence[Any],
        half: Any = None,
        seed: Any = None,
        changing: Collection[int] = (),
    ) -> tuple[Form, list[Any]]:
        """Trace, unless such a call is known, and list its tensors.

        Of the arguments' sizes and ints, those at `changing` are left open at once.
        """
        leaves, structure = args, None
        if not _NESTS.isdisjoint(map(type, args)):
            structure = flatten(tuple(args), leaves := [])
        is_on = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        # A checkpoint calls again for what the first call kept, which must be laid out as it was.
        is_settled = saved_tensor_hooks() is not None
        kinds = [
            (x.shape, x.dtype, x.device, is_on and x.requires_grad)
            if isinstance(x, torch.Tensor)
            else repr(x)
            for x in leaves
        ]
        form = self._forms.get(
            key := (structure, half, seed is None or seed.shape, is_settled, *kinds)
        )
        if form is None or not self._serves(form.call, is_settled):
            positions = [k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
            wanted = [is_on and leaves[k].requires_grad for k in positions]
            blanks = map_leaves(lambda x: ... if isinstance(x, torch.Tensor) else x, tuple(args))
            call = self._new_call(
                (SEED if seed is None else seed, half, bytes(wanted), *args), changing
            )
            form = self._forms[key] = Form(self, call, blanks, half, positions, wanted)
            if len(self._forms) > _MOST_CALLS:
                self._forms.pop(next(iter(self._forms)), None)
        return form, [leaves[k] for k in form.positions]

    def _serves(self, call: Call, is_settled: bool) -> bool:
        if is_settled or not call.traced.sizing:
            return call.traced.fits(call.arguments)
        return self.function.trace_for(call.arguments) is call.traced  # it may have earned its own

    def _new_call(self, args: Sequence[Any], changing: Collection[int]) -> Call:
        if is_capturing():  # a constant that the trace made would only be filled by a replay
            raise DeviceError(
                f"call {self.name} with such arguments once before a CUDA graph captures it"
            )
        device = self._device or device_among(leaves_of(args[1:]))
        arguments = traced_arguments(args, as_device(device))
        arguments.foreseen = {SEED.ndim + position for position in changing}
        return Call(self.accepted(self.function.trace_for(arguments)), arguments, device)

    def accepted(self, traced: Specialization) -> Specialization:
        if traced.effects or (traced.runner.written and self.keeps_arguments):
            raise ArgumentError(
                f"{self.name} prints, assigns to a tensor or to Python state, or draws from a generator "
                "of its own, which PyTorch would know nothing of; return new tensors instead"
            )
        return traced

    @cached_property
    def pulled_back(self) -> Program:
        return Program(partial(derived.pulled_back, self.f), self.name)

    @cached_property
    def pushed_forward(self) -> Program:
        return Program(partial(derived.pushed_forward, self.f), self.name)

    @cached_property
    def mapped(self) -> Program:
        return Program(partial(derived.mapped, self.f), self.name)


def traced_arguments(args: Sequence[Any], device: Device) -> Arguments:
    """Stand-ins for all that `derived.with_gradients` takes after its function."""
    return Arguments(
        map_leaves(
            lambda x: stand_in(x, device) if isinstance(x, torch.Tensor) else x, tuple(args)
        ),
        {},
    )


def new_seed(device: Any) -> Any:
    return torch.randint(1 << 62, SEED.shape, device=device)


def device_among(leaves: Iterable[Any]) -> Any:
    """As in PyTorch, a single number on the CPU goes with any."""
    devices = {x.device for x in leaves if isinstance(x, torch.Tensor) and (x.ndim or not x.is_cpu)}
    if len(devices) > 1:
        raise DeviceError(f"the arguments are on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else _CPU


@dataclass(eq=False)
class Form:
    """A call, but for its tensors. Those are at `positions` among its leaves, and are `...` in `blanks`."""

    program: Program
    call: Call
    blanks: Sequence[Any]
    half: Any
    positions: Sequence[int]
    wanted: Sequence[bool]

    def seeded(self, seed: Any) -> Any:
        return new_seed(self.call.device) if seed is None and self.call.draws else seed

    def run(self, tensors: Sequence[Any], seed: Any = None) -> Sequence[Any]:
        call = self.call
        given = [self.seeded(seed), *tensors]
        own = [
            x if x is None else readable(x if call.is_host else x.to(call.device)) for x in given
        ]
        results = _apply_halved(self, *own) if call.halved else call.forward(own)[0]
        for k in call.written:
            if own[k] is given[k]:
                torch.autograd.graph.increment_version(own[k])
            else:
                with torch.no_grad():
                    given[k].copy_(own[k])
        return results

    def args(self, tensors: Iterable[Any]) -> Sequence[Any]:
        remaining = iter(tensors)
        args: Sequence[Any] = map_leaves(lambda x: next(remaining) if x is ... else x, self.blanks)
        return args


def require_same_state(program: Program, traced: Specialization, captured: Sequence[Any]) -> None:
    """Before the function is traced again for a call that has been made."""
    if not traced.conditions.hold_with(captured):
        raise GradientError(
            f"a global or closure variable of {program.name} changed between its forward and its "
            "backward; pass that value as an argument"
        )


def _require_no_record(program: Program) -> None:
    if is_recorded():
        raise GradientError(
            f"the backward pass of {program.name} is being traced, but its forward pass was not; "
            "trace a function that has both"
        )


def _derivable_gradients(ctx: Any, saved: Sequence[Any], dys: Sequence[Any]) -> tuple[Any, ...]:
    form, (seed, *tensors) = ctx.form, saved
    require_same_state(form.program, form.call.traced, ctx.captured)
    args = list(dys), list(wanted := ctx.needs_input_grad[2:]), *form.args(tensors)
    found = iter(form.program.pulled_back(args, form.half, seed))
    return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


class _Halved(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, form: Form, *tensors: Any) -> Any:
        call = form.call
        results, saved, ctx.own = call.forward(tensors)
        ctx.form, ctx.captured, ctx.count = form, call.arguments.captured, len(saved)
        ctx.save_for_backward(*saved, *(tensors if form.program.keeps_arguments else ()))
        ctx.set_materialize_grads(False)
        if call.flat:
            ctx.mark_non_differentiable(*[results[k] for k in call.flat])
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *dys: Any) -> Any:
        _require_no_record(ctx.form.program)
        form, saved = ctx.form, ctx.saved_tensors
        if not (torch.is_grad_enabled() or is_in_forward_mode() or any(map(_is_batched, dys))):
            found = iter(form.call.backward(saved[: ctx.count], ctx.own, dys))
            return None, None, *[next(found) if is_wanted else None for is_wanted in form.wanted]
        if not form.program.keeps_arguments:
            raise GradientError(
                "a compiled graph has only plain gradients of the first order; for create_graph=True "
                "or vmap, call the model that was not compiled"
            )
        return _derivable_gradients(ctx, saved[ctx.count :], dys)


def _is_batched(dy: Any) -> bool:
    if dy is not None and is_in_old_vmap(dy):
        raise GradientError(
            "is_grads_batched and vectorize are not supported; use torch.func.jacrev"
        )
    return dy is not None and is_transformed(dy)


_apply_halved = plain_apply(_Halved)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """What `torch.func` and forward mode need. To call one such costs several times as much."""

    @staticmethod
    def forward(form: Form, seed: Any, *tensors: Any) -> Any:
        plain, tensors = form.program.prepared(form.args(tensors), form.half, seed)  # type: ignore[assignment]
        return tuple(plain.run(tensors, seed))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.form, *tensors = inputs
        ctx.captured, ctx.smooth = (
            ctx.form.call.arguments.captured,
            [y.is_floating_point() for y in output],
        )
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *dys: Any) -> Any:
        _require_no_record(ctx.form.program)
        return _derivable_gradients(ctx, ctx.saved_tensors, dys)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Any) -> Any:
        form, (seed, *tensors) = ctx.form, ctx.saved_tensors
        args = list(tangents), *form.args(tensors)
        found = iter(form.program.pushed_forward(args, form.half, seed))
        return tuple(next(found) if is_smooth else None for is_smooth in ctx.smooth)

    @staticmethod
    def vmap(_: Any, dims: Sequence[Any], form: Form, seed: Any, *tensors: Any) -> Any:
        results = form.program.mapped((list(dims[1:]), *form.args(tensors)), form.half, seed)
        return tuple(results), (0,) * len(results)
