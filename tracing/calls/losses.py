"""What a call loses by running a program whose sizes are open, against one for its own shapes.

These are rough estimates and no timings, so that the same calls always run the same programs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ...dsl.ir.lengths import evaluated, is_ragged
from ...dsl.ir.values import Computed, Stage, Value, topological
from ..running.runner import GraphRunner

# All are in picoseconds.
_COMPILING_KERNEL, _BINDING, _COPIED_BYTE = 10**11, 10**7, 100
# For 32 bytes of an array, 32 terms of a product and 32 other terms, if only outer loops end at lengths.
_BYTES, _PRODUCT_TERMS, _TERMS = 25, 4, 100
_INNER = 10  # times as much, if vectors do

_losses: WeakKeyDictionary[GraphRunner, int] = WeakKeyDictionary()  # as lengths


def calls_worth_a_compile(runner: GraphRunner, sizes: Sequence[int]) -> int:
    """How many calls of these sizes lose as much as it takes to compile for them."""
    if runner not in _losses:
        _losses[runner] = _loss(runner)
    lost: int = evaluated(_losses[runner], sizes)
    return _COMPILING_KERNEL * runner.kernel_count // max(lost, _BINDING)


def _loss(runner: GraphRunner) -> int:
    computation = runner.computation
    arrays = (*computation.inputs, *computation.outputs)
    ragged = [x for x in arrays if any(map(is_ragged, x.shape))]
    if not runner.device.is_host:  # it is quick, but for the copies
        return _BINDING + _COPIED_BYTE * sum(map(_bytes, ragged))
    reductions = [
        v for v in topological(computation.roots) if isinstance(v, Computed) and v.reducer
    ]
    total = sum(_BYTES * _bytes(x) * _weight(x) for x in ragged)
    for value in reductions:
        each = _PRODUCT_TERMS if isinstance(value, Stage) and value.contraction else _TERMS
        total += each * math.prod(var.extent for var in value.variables) * _weight(value)
    return _BINDING + total // 32


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _weight(value: Value) -> int:
    return _INNER if any(map(is_ragged, value.shape[-1:])) else 1
