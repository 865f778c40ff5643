"""The backward pass of one call on the tape: a program, derived from the graph of the forward one."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from ...base.contexts import set_to
from ...base.errors import GradientError
from ...base.forks import fork_safe_lock
from ...dsl.ir.expr import collector_paused
from ...dsl.ir.lengths import SizeNeeded, length_of, witness
from ...dsl.ir.values import Custom, Input, Scan, Value, topological
from ...graph import autodiff
from ...graph.passes.ragged.exact import with_exact_sizes
from ..autocast import half_type
from ..backing import Backing, View
from ..calls.arguments import Arguments
from ..calls.entry_point import EntryPoint
from ..calls.sizing import Guards, Refined, Sizing, Source
from ..calls.specializer import entry_point_of
from ..calls.taping import Call, Taping
from ..grad_mode import differentiating
from ..printing import emit
from ..running.runner import is_compiled_only
from ..sameness import same
from ..state.snapshot import Snapshot
from ..state.walk import Walk
from ..tensor import Tensor, tensor_of
from ..trace import Evaluate, Trace, recording_into

_MOST_KEPT = 32  # for one choice of gradients
_deriving = fork_safe_lock()


class _Request(NamedTuple):
    given: tuple[int, ...]
    wanted: tuple[int, ...]
    whole: tuple[int, ...]


@dataclass(eq=False)
class _PullBack:
    """Its arguments are those of the call's inputs and then cotangents that are at `needed`."""

    entry: EntryPoint
    needed: list[int]
    captured: list[Backing]
    sizes: Sizing | Sequence[int]  # those that it serves
    # What the user's gradient rules have looked at.
    assumptions: list[tuple[Evaluate, object]]
    snapshot: Snapshot | None

    def fits(self, call: Call) -> bool:
        if isinstance(self.sizes, Sizing):
            if not is_compiled_only() or self.sizes.bound(tuple(call.sizes)) is None:
                return False
        elif self.sizes != call.sizes:
            return False
        return all(same(evaluate(_supplied(call)), x) for evaluate, x in self.assumptions) and (
            self.snapshot is None or self.snapshot.match(()) is not None
        )


def _supplied(call: Call) -> list[float]:
    """The forward program's own floats come last, as a setting that it has read may have changed since."""
    return [*call.given_floats, *call.sizes, *call.floats]


def pull_back(
    call: Call,
    cotangents: Mapping[int, Tensor],
    wanted: Sequence[int],
    whole: Sequence[int],
    frees: bool,
) -> dict[int, Tensor]:
    """From cotangents for some of the call's outputs, compute gradients for some of its sources.

    In `wanted`, `~k` stands for output `k`. The cotangents at `whole` have what other outputs pass on.
    """
    given = sorted(cotangents)
    request = _Request(tuple(given), tuple(wanted), tuple(whole))
    known: list[_PullBack] = call.taping.pull_backs.setdefault(request, [])
    if not (found := next((each for each in known if each.fits(call)), None)):
        found = _derived(call, request)
        known[:] = found, *known[: _MOST_KEPT - 1]
    count = call.taping.arrays
    tensors = [_input(call, k) if k < count else cotangents[given[k - count]] for k in found.needed]
    arguments = Arguments(tuple(tensors), {})
    arguments.floats, arguments.captured = list(call.given_floats), found.captured
    arguments.sizes, arguments.earlier = call.sizes, call.floats
    result: tuple[dict[int, Tensor], list[Any]] = found.entry(arguments)
    emit(result[1])
    if frees:
        if any(k < count for k in found.needed):
            call.refusal = (
                "an earlier backward() has freed what it needs; give that one retain_graph=True, or "
                ".detach() what is carried from one step to the next"
            )
        call.saved = []
    return result[0]


def _input(call: Call, position: int) -> Tensor:
    """Make a tensor with the elements and the vertex that an input had."""
    saved, view = call.saved[position] if call.saved else (None, None)
    if not (saved and saved.array):
        value = call.taping.sources[position]
        raise GradientError(
            f"a gradient needs {value.name or 'a tensor'} as it was in the forward pass, but it has been "
            "written in place since; call backward() before the write, or write to a .clone()"
        )
    x = Tensor(Backing.of(saved.array), View(view) if view else None)
    x.backing.saved, (x.view_ or x.backing).vertex = weakref.ref(saved), call.inputs[position]
    return x


@collector_paused()
def _derived(call: Call, request: _Request) -> _PullBack:
    """For all the sizes that the forward program serves, if that can be done."""
    assert call.taping.computation
    if (sizes := call.taping.computation.sizes) and is_compiled_only():
        sources = tuple(Source(symbol, k) for k, symbol in enumerate(sizes.symbols))
        sizing = Sizing(tuple(map(length_of, sizes.symbols)), sources)
        try:
            return _traced(call, request, Guards(sizing, call.sizes, may_narrow=False))
        except (SizeNeeded, Refined):
            pass
    return _traced(call, request, None)


def _traced(call: Call, request: _Request, guards: Guards | None) -> _PullBack:
    taping = call.taping
    assert taping.computation
    graph = (
        taping.computation.inputs,
        taping.computation.outputs,
        taping.sources,
    )
    if call.sizes and not guards:
        new = with_exact_sizes([x for values in graph for x in values], call.sizes)
        graph = tuple([new[x] for x in values] for values in graph)  # type: ignore[assignment]
    (inputs, every, sources), (given, wanted, whole) = graph, request
    outputs, targets = (
        [every[k] for k in given],
        [sources[k] if k >= 0 else every[~k] for k in wanted],
    )
    seeds = [Input(shape=y.shape, dtype=y.dtype, name="gradient") for y in outputs]
    floats: list[Any] = [
        x for x in taping.computation.inputs[taping.arrays :] if x is not taping.computation.sizes
    ]
    fresh = Trace(
        call.given_floats,
        dict(zip(guards.sizing.symbols, call.sizes, strict=True)) if guards else {},
    )
    fresh.pins = dict.fromkeys(taping.computation.pins)
    fresh.numbers, fresh.device, fresh.is_open = (
        _supplied(call),
        taping.device,
        bool(guards or not call.sizes),
    )
    with (
        _deriving,
        taping.trace.resumed(fresh) if taping.trace else nullcontext(fresh) as trace,
        closing(trace),
        recording_into(trace),
        set_to(witness, guards),
        set_to(half_type, None),
        differentiating,
    ):
        trace.float_inputs = {k: x for k, x in trace.float_inputs.items() if x[0] not in floats}
        for k, value in enumerate(floats):
            trace.float_inputs[value] = value, itemgetter(k - len(call.floats))
        stand_ins = [trace.stand_in_for(x) for x in (*inputs[: taping.arrays], *seeds)]
        needed: list[int] = []

        def arguments(roots: Sequence[Value]) -> list[Backing]:
            used = set(topological(roots))
            needed.extend(k for k, x in enumerate(stand_ins) if trace.initial[x] in used)
            return [stand_ins[k] for k in needed]

        totals = {every[k]: partial(_instead, seeds[given.index(k)]) for k in whole}
        found = autodiff.gradients(outputs, seeds, targets, hooks=totals)
        entry, captured = entry_point_of(
            trace, dict(zip(wanted, map(tensor_of, found), strict=True)), arguments
        )
        if guards:
            entry.runner.executable  # noqa: B018 (a pass may need a size too)
        entry.runner.starts_interpreted = not guards  # type: ignore[attr-defined]
        sizes = guards.sizing if guards else call.sizes
        return _PullBack(
            entry, needed, captured, sizes, trace.assumptions, _state_of(taping, captured)
        )


def _instead(total: Value, _: Value) -> Value:
    return total


def _state_of(taping: Taping, captured: Sequence[Backing]) -> Snapshot | None:
    if not (taping.trace and taping.computation):
        return None
    walk = Walk()
    walk.pass_over([taping.trace])
    for custom in _customs(taping.computation.outputs):
        walk.follow(custom.rule)
    return Snapshot(walk, (), captured, ())


def _customs(roots: Sequence[Value]) -> Iterator[Custom]:
    for value in topological(roots):
        if isinstance(value, Custom):
            yield value
        elif isinstance(value, Scan):
            yield from _customs(value.results)
