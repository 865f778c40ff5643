"""A small operation's first few calls are interpreted, which takes far less time than to compile it."""

from __future__ import annotations

from collections import Counter

from ...dsl.ir.expr import point_count, walk
from ...dsl.ir.values import Computed, Scan, Value, topological
from ...graph.computation import Computation
from ...runtime.building import fingerprint_of
from ...runtime.pins import pinned_in

INTERPRETED_CALLS = 4
# In operations on one element, of which NumPy does about a million in a millisecond.
_MOST_WORK, _WORK_OF_A_NODE = 2_000_000, 4000
_MOST_COUNTED = 4096

_calls: Counter[str] = Counter()  # by graph, as `eg.compute` has a new trace at each call


def is_early(computation: Computation) -> bool:
    """Count a call, and say whether to interpret it.

    What writes is always compiled, so that a seed's draws and a model's first weights have the same bits
    whatever ran before.
    """
    if computation.updates or computation.sizes or pinned_in(computation):
        return False
    if sum(map(_work, topological(computation.roots))) > _MOST_WORK:
        return False
    if len(_calls) > _MOST_COUNTED:
        _calls.clear()
    _calls[key := fingerprint_of(computation)] += 1
    return _calls[key] <= INTERPRETED_CALLS


def _work(value: Value) -> int:
    if isinstance(value, Scan):
        return value.length * sum(map(_work, topological(value.results)))
    nodes = walk(*value.expressions) if isinstance(value, Computed) else ()
    return sum(_WORK_OF_A_NODE + point_count(node.free) for node in nodes) + getattr(
        value, "work", 0
    )
