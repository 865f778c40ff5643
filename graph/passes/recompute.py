"""Has the backward pass compute again what is not worth keeping for it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from ...dsl.ir import algebra
from ...dsl.ir.expr import point_count, walk
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Checkpoint, Computed, Input, Stage, Value, topological
from ..choices import Regions
from ..network import rebuilt

_EXPANSION = 8  # how many times larger than each ingredient
_LEAST_BYTES = 1 << 18  # anything smaller stays in cache anyway
_LONGEST_REDUCTION = 256
_LEAST_UNCACHED_BYTES, _MOST_COST = 1 << 20, 8


def recompute_checkpoints(roots: Sequence[Value]) -> list[Value]:
    """Give the values that `may_recompute` their own copy of what only a checkpoint's block has used."""
    values = topological(roots)
    blocks = {value: _block_of(value) for value in values}
    if not any(blocks.values()):
        return list(roots)
    kept = set(roots)
    for reader in (value for value in values if not value.may_recompute):
        kept.update(x for x in reader.operands if blocks[x] != blocks[reader])
    new: dict[Value, Value] = {}
    copies: dict[Value, Value] = {}

    def stays(value: Value) -> bool:
        return value in kept or value in copies or not blocks[value] or isinstance(value, Input)

    def recomputed(value: Value, reader: Value) -> Value:
        if blocks[value] == blocks[reader] or _looks_for_winners(reader):
            return new[value]
        for source in topological([value], stop=stays):
            if not stays(source):
                copy = source.with_operands(lambda x: copies.get(x) or new[x]).renewed()
                copy.order, copy.scope = reader.order, source.scope
                copies[source] = (
                    replace(copy, is_recomputation=True) if isinstance(copy, Stage) else copy
                )
        return copies.get(value) or new[value]

    for value in values:
        operand = partial(recomputed, reader=value) if value.may_recompute else new.__getitem__
        new[value] = value.with_operands(operand)
    return [new[root] for root in roots]


def _block_of(value: Value) -> int | None:
    return next((block for block in value.scope if type(block) is Checkpoint), None)


def recompute_bulky_stages(roots: Sequence[Value], regions: Regions) -> list[Value]:
    """Give the values that `may_recompute` their own copy of what is far larger than its ingredients."""
    bulky: set[Value] = set()
    copies: dict[Value, Value] = {}

    def recomputed(value: Value, order: int) -> Value:
        for source in topological([value], stop=lambda v: v not in bulky or v in copies):
            if source in bulky and source not in copies:
                assert isinstance(source, Stage)
                redirected = source.with_operands(lambda v: copies.get(v, v))
                copies[source] = replace(redirected, is_recomputation=True, order=order)
        return copies.get(value, value)

    def visit(_: Value, value: Value) -> Value:
        if not isinstance(value, Computed):
            return value
        if value.may_recompute:
            return (
                value
                if _looks_for_winners(value)
                else value.with_operands(lambda v: recomputed(v, value.order))
            )
        if isinstance(value, Stage) and is_bulky(value, bulky):
            bulky.update([value] * regions.pick("recomputed", [value], 1, (0, 1)))
        return value

    return rebuilt(roots, visit)


def recompute_cheap_stages(roots: Sequence[Value]) -> list[Value]:
    """Likewise for a little arithmetic on what is kept anyway, such as a norm's result or a ReLU's."""
    values = topological(roots)
    first_use: dict[Value, int] = {}  # by the backward pass
    in_forward, kept = set(), set(roots)
    for reader in values:
        for operand in reader.operands:
            if not reader.may_recompute:
                in_forward.add(operand)
            elif isinstance(reader, Computed) and not operand.may_recompute:
                first_use[operand] = min(reader.order, first_use.get(operand, reader.order))
            else:
                kept.add(operand)

    def stays(value: Value) -> bool:
        return isinstance(value, Input) or (value in first_use and value not in chosen)

    chosen: set[Value] = set()
    for stage in values:
        if stage in first_use and stage in in_forward and stage not in kept and _is_cheap(stage):
            large = (x for x in stage.operands if x.size * _EXPANSION > stage.size)
            chosen.update([stage] * all(map(stays, large)))
    copies: dict[Value, Value] = {}

    def visit(old: Value, new: Value) -> Value:
        if old in chosen:
            assert isinstance(new, Stage)
            copies[new] = replace(
                new, is_recomputation=True, may_recompute=True, order=first_use[old]
            )
        return new.with_operands(lambda x: copies.get(x, x)) if new.may_recompute else new

    return rebuilt(roots, visit) if chosen else list(roots)


def _is_cheap(value: Value) -> bool:
    return (
        isinstance(value, Stage)
        and not (value.reducer or value.sweep or value.is_recomputation)
        and value.nbytes >= _LEAST_UNCACHED_BYTES
        and algebra.cost(value.body) <= _MOST_COST
    )


def is_bulky(stage: Stage, bulky: Container[Value] = ()) -> bool:
    """Whether it is far larger than its ingredients, or follows from stages that are `bulky`."""
    if (
        stage.sweep
        or stage.nbytes < _LEAST_BYTES
        or point_count(stage.reduce_axes) > _LONGEST_REDUCTION
    ):
        return False
    # Only the first link of a chain may be a reduction, or a whole network could qualify.
    return all(
        operand.size * _EXPANSION <= stage.size or (operand in bulky and not stage.reducer)
        for operand in stage.operands
    )


def _looks_for_winners(value: Value) -> bool:
    """Finding the term that won a max needs the very same bits, and a sum done again may round otherwise."""
    expressions = value.expressions if isinstance(value, Computed) else ()
    compared = (arg for node in walk(*expressions) if node.op is Op.LT for arg in node.args)
    return any(
        e.op is Op.READ and getattr(e.value, "reducer", None) in (Reducer.MAX, Reducer.MIN)
        for e in compared
    )
