"""Runs a function on stand-ins, and makes a `Specialization` of all that it did."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from ...base.contexts import set_to
from ...base.errors import ArgumentError, TraceError
from ...base.origin import Origin
from ...dsl.ir.expr import collector_paused
from ...dsl.ir.lengths import witness
from ...dsl.ir.values import Value
from ...dsl.scalar import Scalar
from ...graph.unreached import still_unreached
from ...runtime.foreign import is_array
from ..backing import Backing, View
from ..floats import RuntimeFloat
from ..grad_mode import differentiating, no_grad_block
from ..printing import PRINTING, emit
from ..running.overlaps import overlapping
from ..running.runner import GraphRunner
from ..sizes import Size
from ..state.effects import Effects, Make, is_made_anew, rebound_tensors
from ..state.paths import Action
from ..state.slots import ELEMENTS, Change, is_atom
from ..state.walk import Walk
from ..tape import refusing
from ..tensor import Tensor, tensor, value_of
from ..trace import Trace, escaped, recording_into
from ..trees import flatten, is_special_dict
from .arguments import Arguments
from .conditions import Conditions, given_in, owner_of
from .entry_point import EntryPoint
from .naming import name_arguments
from .recorder import Recorder, unheard
from .sizing import Guards
from .specialization import Specialization
from .stand_ins import StandIns
from .taping import Taping

_Changes = Sequence[tuple[Change, Origin | None]]  # each with the line that may have made it


class _Result(NamedTuple):
    structure: Any
    leaves: list[Any]  # `Tensor`, the class, stands for the next of the values
    values: list[Value]


def _finished(trace: Trace, result: Any, is_leaf: Callable[[Any], bool] | None = None) -> _Result:
    """Take what a traced function returned apart, and do what was put off until then."""
    leaves: list[Any] = []
    structure = flatten(result, leaves, is_leaf)
    leaves = [tensor(leaf) if type(leaf) is RuntimeFloat else leaf for leaf in leaves]
    with differentiating:  # to return a tensor is no use of it
        values = [value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    for finish in list(trace.finishers.values()):
        finish()
    if any(isinstance(leaf, Scalar) for leaf in leaves):
        raise escaped("index")
    return _Result(structure, [Tensor if isinstance(x, Tensor) else x for x in leaves], values)


@collector_paused()
def run_at_once(f: Callable[[], Any]) -> Any:
    """Trace `f`, compile it unless its graph has been seen before, and run it.

    Nothing is kept for another call, so Python's state needs no watching.
    """
    arguments = Arguments((), {})
    with recording_into(trace := Trace()):
        entry, arguments.captured = entry_point_of(trace, f())
    arguments.roots = [view for view, _ in _roots(trace, lambda view: view.vertex is not None)]
    entry.runner.starts_interpreted = True  # type: ignore[attr-defined]
    result, printed = entry(arguments)
    emit(printed)
    return result


def entry_point_of(
    trace: Trace,
    result: Any,
    arguments: Callable[[Sequence[Value]], Sequence[Backing]] = lambda _: (),
) -> tuple[EntryPoint, list[Backing]]:
    """End a trace that is not watched. Return its program, and the tensors that it has captured.

    The program returns the result and what was printed. `arguments` picks those that it needs.
    """
    structure, leaves, values = _finished(trace, (result, trace.printed))
    given = arguments([*values, *(check.flag for check in trace.checks)])
    runner, captured, floats = trace.runner(given, values)
    roots = _roots(trace, lambda view: view.vertex is not None)
    taping = _taping(trace, runner, [*given, *captured], [value for _, value in roots])
    unreached = still_unreached(values, trace.unreached)
    entry = EntryPoint(runner, floats, structure, leaves, unreached=unreached, taping=taping)
    return entry, captured


def _roots(trace: Trace, is_outside: Callable[[View], bool]) -> list[tuple[View, Value]]:
    """List each value that was read through a root from outside the trace."""
    return [
        (view, value)
        for view, (_, latest) in trace.views.items()
        if view.is_root and is_outside(view)
        for value in (*trace.earlier[view], latest)
    ]


def _taping(
    trace: Trace, runner: GraphRunner, inputs: Sequence[Backing], roots: Sequence[Value]
) -> Taping:
    refusal = trace.refusal
    if not trace.differentiated.isdisjoint(trace.first_write):
        refusal = "it comes from a compiled step, which has since changed the weights"
    elif trace.retained and not trace.differentiated:
        refusal = (
            "a hook was registered inside jit, and only runs if backward() is called there too"
        )
    return Taping(
        runner.computation,
        len(inputs),
        runner.device,
        roots,
        [k for k, x in enumerate(inputs) if trace.initial[x] in trace.ends],
        refusing(refusal) if refusal else None,
        trace if trace.has_rules else None,
        [k for k, x in enumerate(inputs) if trace.initial[x] in trace.open_ends],
        list(map(inputs.index, trace.new_leaves)),
        [k for k, value in enumerate(runner.computation.outputs) if value in trace.made_leaves],
        trace.enables_gradients,
        bool(trace.ends),
    )


@collector_paused()
def specialize_call(
    f: Callable[..., Any],
    arguments: Arguments,
    sources: Sequence[Any] | None = None,
    guards: Guards | None = None,
) -> Specialization:
    """Trace `f` for this call, and again while some argument turns out to need no stand-in.

    `sources` has the functions whose state it depends on; the first takes the arguments.
    With `guards`, the numbers that their sizing leaves open are symbolic.
    """
    as_is: list[int] = []
    while True:
        attempt = _Attempt(arguments, as_is, sources or [f], guards)
        try:
            with set_to(witness, guards):
                traced = attempt.run(f)
        except Exception:
            # A stand-in may be at fault, as when it is looked up in a dict.
            if not (more := attempt.met_otherwise()):
                raise
        else:
            conditions = traced.conditions
            if not (more := conditions.shared(arguments, conditions.snapshot.latest)):
                conditions.bind(arguments, conditions.snapshot.latest)
                traced.sizing, arguments.sizes = (
                    (guards.sizing, guards.values) if guards else (None, ())
                )
                return traced
        as_is = sorted({*as_is, *more})


class _Attempt:
    """One trace of a call, with stand-ins for all its arguments but those at `as_is`."""

    def __init__(
        self,
        arguments: Arguments,
        as_is: Collection[int],
        sources: Sequence[Any],
        guards: Guards | None,
    ) -> None:
        sizes = dict(zip(guards.sizing.symbols, guards.values, strict=True)) if guards else {}
        numbers = guards.sizing.numbers if guards else arguments.numbers
        self._arguments, self._trace = arguments, Trace(arguments.floats, sizes)
        self._stand_ins = StandIns(self._trace, arguments, as_is, numbers)
        given = given_in(arguments, self._stand_ins.kept)
        self._trace.listener = self._recorder = Recorder(sources, self._stand_ins, given)

    def met_otherwise(self) -> list[int]:
        """Find the arguments that the function has reached by another route too."""
        met = {*map(id, self._trace.initial), *self._recorder.identities()}
        real = {k: self._arguments.subtrees[k] for k in self._stand_ins.replaced}
        stand_ins, wanted = self._stand_ins.replaced, self._trace.wanted_as_is
        return [
            k
            for k, x in real.items()
            if id(owner_of(x)) in met
            or id(x) in met
            or (isinstance(x, Tensor) and stand_ins[k].backing in wanted)
        ]

    def run(self, f: Callable[..., Any]) -> Specialization:
        trace, stand_ins = self._trace, self._stand_ins
        mode = no_grad_block.get()
        with closing(trace), recording_into(trace), set_to(no_grad_block, mode):
            try:
                name_arguments(f, stand_ins.args, stand_ins.kwargs)
                trace.last_read.clear()  # making and naming the stand-ins is no use of them
                result = _finished(trace, f(*stand_ins.args, **stand_ins.kwargs), is_special_dict)
            finally:
                changes = self._recorder.undo()
            if no_grad_block.get() is not mode:
                raise TraceError("inside jit, use set_grad_enabled only in a `with` statement")
            own = [
                *trace.writes,
                *[Change(None, PRINTING, None, trace.printed)] * bool(trace.printed),
            ]
            with unheard(), differentiating:
                return self._concluded(result, [*changes, *((change, None) for change in own)])

    def _concluded(self, result: _Result, changes: _Changes) -> Specialization:
        trace, given, walk = self._trace, self._stand_ins.backings, self._recorder.walk_again()
        returned = list(filter(is_made_anew, result.leaves))
        places = self._places(walk) if changes or returned else {}
        effects = Effects([change for change, _ in changes], returned, places)
        runner, captured, floats = trace.runner(given, [*result.values, *effects.outputs])
        roots = _roots(trace, lambda view: id(view) in walk.nodes)
        conditions = self._conditions(walk, captured, [view for view, _ in roots], changes)
        self._require_no_shared_arrays(walk, changes)
        read = [(change, origin) for change, origin in changes if walk.depends_on(change)]
        return Specialization(
            runner,
            floats,
            result.structure,
            result.leaves,
            trace.assumptions,
            conditions,
            effects,
            is_reusable=effects.is_repeatable and not self._recorder.is_one_off,
            counts={(c.slot.key, line): hash(repr(c.old)) for c, line in read if _is_count(c)},
            rebound=None
            if trace.printed
            else rebound_tensors([c for c, _ in read], walk, trace.initial),
            offers=trace.offers,
            taping=_taping(trace, runner, given + captured, [value for _, value in roots]),
            differentiated=[k for k, x in enumerate(given + captured) if x in trace.differentiated],
            unreached=still_unreached(runner.computation.outputs, trace.unreached),
        )

    def _require_no_shared_arrays(self, walk: Walk, changes: _Changes) -> None:
        """The trace took another library's array as a constant, and not as a tensor's own memory."""
        trace = self._trace
        given = zip(self._stand_ins.backings, self._arguments.arrays, strict=True)
        real = {backing: x.backing for backing, x in given if isinstance(x, Tensor)}
        backings = [backing for backing in trace.initial if real.get(backing, backing).is_exported]
        arrays = [
            node.value
            for node in (walk.found if backings else ())
            if is_array(node.value) and any(slot.kind is ELEMENTS for slot in node.edges)
        ]
        changed = {id(change.holder) for change, _ in changes}
        written = [k for k, backing in enumerate(backings) if backing in trace.first_write]
        written += (len(backings) + k for k, array in enumerate(arrays) if id(array) in changed)
        pairs = overlapping([*(real.get(x, x) for x in backings), *arrays], written)
        if arrays and any(max(pair) >= len(backings) > min(pair) for pair in pairs):
            raise ArgumentError(
                "this function uses an array and a tensor that shares its memory through DLPack, "
                "and writes to one of them; use the tensor for both"
            )

    def _places(self, walk: Walk) -> dict[int, Make]:
        """Say where a call finds each object that the trace did not make."""
        places: dict[int, Make] = {
            key: lambda _, x=x: x  # type: ignore[misc]
            for key, x in self._recorder.old_objects().items()
        }
        for number, key in enumerate(walk.nodes):
            places[key] = lambda call, k=number: call.objects[k]  # type: ignore[misc]
        for position, x in self._stand_ins.replaced.items():
            if type(x) not in (RuntimeFloat, Size):
                for key in {id(x), id(owner_of(x))} - {id(None)}:
                    places[key] = lambda call, k=position: call.arguments[k]  # type: ignore[misc]
        return places

    def _conditions(
        self, walk: Walk, captured: list[Backing], roots: list[View], changes: _Changes
    ) -> Conditions:
        trace, recorder = self._trace, self._recorder
        touchy = {*trace.first_write, *trace.differentiated}
        real = [backing for backing in {*captured, *touchy} if backing.memory is not None]
        snapshot = recorder.snapshot(walk, real)
        ids = {*map(id, touchy), *(id(change.holder) for change, _ in changes)}
        return Conditions(
            snapshot,
            recorder.expectations,
            self._stand_ins.kept,
            [
                position
                for position, x in self._stand_ins.replaced.items()
                if id(owner_of(x)) in ids or (Action.IS in walk.endings and isinstance(x, Tensor))
            ],
            [*snapshot.keys, *(snapshot.numbers[key] for key in ids & snapshot.numbers.keys())],
            [snapshot.numbers[id(backing)] for backing in captured],
            [snapshot.numbers[id(view)] for view in roots],
        )


def _is_count(change: Change) -> bool:
    """Say whether it gives a new plain value, or a list of them, in place of another."""
    return all(
        is_atom(x) or type(x) in (RuntimeFloat, Size) or (type(x) is list and all(map(is_atom, x)))
        for x in (change.old, change.new)
    )
