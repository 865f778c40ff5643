"""Runs a function on stand-ins, and makes a `Specialization` of all that it did."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...base.errors import ArgumentError
from ...base.origin import Origin
from ...dsl.ir.expr import collector_paused
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Input, Value
from ...dsl.scalar import Scalar
from ...graph.unreached import still_unreached
from ...runtime.foreign import is_array
from ..backing import Backing
from ..floats import RuntimeFloat
from ..running.overlaps import overlapping
from ..running.runner import GraphRunner
from ..state.effects import Effects, Make, is_made_anew, rebound_tensors
from ..state.paths import Action
from ..state.slots import ELEMENTS, Change, is_atom
from ..state.walk import Walk
from ..tensor import Tensor, tensor, value_of
from ..trace import Trace, escaped, recording_into
from ..trees import flatten, flatten_result, leaves_of
from ..watched import is_built_in, positional_names
from .arguments import Arguments
from .conditions import Conditions, given_in, owner_of
from .recorder import Recorder, unheard
from .specialization import Specialization
from .stand_ins import StandIns


@collector_paused()
def specialize_call(
    f: Callable[..., Any], arguments: Arguments, sources: Sequence[Any] | None = None
) -> Specialization:
    """`sources` has the functions whose state it depends on; the first takes the arguments."""
    as_is: list[int] = []
    while True:
        attempt = _Attempt(arguments, as_is)
        try:
            traced = attempt.run(f, sources or [f])
        except Exception:
            # A stand-in may be at fault, as when it is looked up in a dict.
            if not (more := attempt.met_otherwise()):
                raise
        else:
            conditions = traced.conditions
            assert conditions
            if not (more := conditions.shared(arguments, conditions.snapshot.latest)):
                conditions.bind(arguments, conditions.snapshot.latest)
                return traced
        as_is = sorted({*as_is, *more})


@collector_paused()
def run_at_once(f: Callable[[], Any]) -> Any:
    """Trace `f`, compile it unless its graph has been seen before, and run it."""
    arguments = Arguments((), {})
    return _Attempt(arguments, ()).run(f, ())(arguments)


class _Attempt:
    def __init__(self, arguments: Arguments, as_is: Collection[int]) -> None:
        self._arguments, self._trace = arguments, Trace(arguments.floats)
        self._stand_ins = StandIns(self._trace, arguments, as_is)
        self._recorder: Recorder | None = None

    def met_otherwise(self) -> list[int]:
        """The arguments that the function has reached by another route too."""
        met = {
            *map(id, self._trace.initial),
            *(self._recorder.identities() if self._recorder else ()),
        }
        subtrees = self._arguments.subtrees
        return [
            k
            for k in self._stand_ins.replaced
            if id(owner_of(subtrees[k])) in met or id(subtrees[k]) in met
        ]

    def run(self, f: Callable[..., Any], sources: Sequence[Any]) -> Specialization:
        trace, stand_ins = self._trace, self._stand_ins
        if sources:
            given = given_in(self._arguments, stand_ins.kept)
            trace.listener = self._recorder = Recorder(sources, stand_ins, given)
        with recording_into(trace):
            try:
                name_arguments(f, stand_ins.args, stand_ins.kwargs)
                trace.last_read.clear()  # making and naming the stand-ins is no use of them
                leaves: list[Any] = []
                result = f(*stand_ins.args, **stand_ins.kwargs)
                structure = (flatten_result if sources else flatten)(result, leaves)
                leaves = [tensor(leaf) if type(leaf) is RuntimeFloat else leaf for leaf in leaves]
                outputs = [value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
                for finish in list(trace.finishers.values()):
                    finish()
                if any(isinstance(leaf, Scalar) for leaf in leaves):
                    raise escaped("index")
            finally:
                changes = self._recorder.undo() if self._recorder else []
            results = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            with unheard():
                return self._concluded(structure, results, outputs, changes)

    def _concluded(
        self,
        structure: Any,
        results: list[Any],
        outputs: list[Value],
        changes: Sequence[tuple[Change, Origin | None]],
    ) -> Specialization:
        trace, recorder = self._trace, self._recorder
        walk = recorder.walk_again() if recorder else Walk()
        returned = list(filter(is_made_anew, results)) if recorder else []
        places = self._places(walk) if changes or returned else {}
        effects = Effects([change for change, _ in changes], returned, places)
        given = self._stand_ins.inputs
        computation, captured, floats = trace.computation(given, [*outputs, *effects.outputs])
        inputs = [*self._stand_ins.backings, *captured]
        runner = GraphRunner(computation, trace.device, trace.accesses(inputs))
        traced = Specialization(runner, floats, structure, results, trace.assumptions)
        traced.differentiated = [k for k, x in enumerate(inputs) if x in trace.differentiated]
        traced.unreached = still_unreached(computation.outputs, trace.unreached)
        self._arguments.captured = captured
        if recorder:
            traced.conditions = self._conditions(walk, captured, changes)
            traced.effects = effects
            traced.is_reusable = effects.is_repeatable and not recorder.is_one_off
            self._require_no_shared_arrays(walk, changes)
            read = [(change, origin) for change, origin in changes if walk.depends_on(change)]
            traced.counts = {
                (c.slot.key, origin): hash(repr(c.old)) for c, origin in read if _is_count(c)
            }
            traced.rebound = rebound_tensors([change for change, _ in read], walk, trace.initial)
        return traced

    def _require_no_shared_arrays(
        self, walk: Walk, changes: Sequence[tuple[Change, Origin | None]]
    ) -> None:
        """The trace took another library's array as a constant, and not as a tensor's own memory."""
        trace, given = (
            self._trace,
            zip(self._stand_ins.backings, self._arguments.arrays, strict=True),
        )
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
        pairs = overlapping(
            [*(real.get(backing, backing) for backing in backings), *arrays], written
        )
        if arrays and any(max(pair) >= len(backings) > min(pair) for pair in pairs):
            raise ArgumentError(
                "this function uses an array and a tensor that shares its memory through DLPack, "
                "and writes to one of them; use the tensor for both"
            )

    def _places(self, walk: Walk) -> dict[int, Make]:
        """Where a call finds each object that the trace did not make."""
        assert self._recorder
        places: dict[int, Make] = {
            key: lambda _, x=x: x  # type: ignore[misc]
            for key, x in self._recorder.old_objects().items()
        }
        for number, key in enumerate(walk.nodes):
            places[key] = lambda call, k=number: call.objects[k]  # type: ignore[misc]
        for position, x in self._stand_ins.replaced.items():
            if type(x) is not RuntimeFloat:
                for key in {id(x), id(owner_of(x))} - {id(None)}:
                    places[key] = lambda call, k=position: call.arguments[k]  # type: ignore[misc]
        return places

    def _conditions(
        self,
        walk: Walk,
        captured: list[Backing],
        changes: Sequence[tuple[Change, Origin | None]],
    ) -> Conditions:
        trace, recorder = self._trace, self._recorder
        assert recorder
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
        )


def _is_count(change: Change) -> bool:
    """Whether it gives a new plain value, or a list of them, in place of another."""
    return all(
        is_atom(x) or type(x) is RuntimeFloat or (type(x) is list and all(map(is_atom, x)))
        for x in (change.old, change.new)
    )


def name_arguments(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Give the values of arguments the names of their parameters, for messages and printouts."""
    names = positional_names(f)
    for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
        for leaf in leaves_of(argument):
            value = None
            if isinstance(leaf, Tensor):
                value = value_of(leaf)
            elif type(leaf) is RuntimeFloat and leaf.as_element().expr.op is Op.READ:
                value = leaf.as_element().expr.value
            # Our own operators call everything "input", which says nothing about an intermediate.
            if value and not value.name and (isinstance(value, Input) or not is_built_in(f)):
                value.name = name
