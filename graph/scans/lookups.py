"""Makes a sequence of what each step looks up in a shared tensor, as in `x[:, t]` or `table[token]`.

Inside the loop, the gradient of a lookup would be a tensor of the table's size for each step.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...dsl.ir import algebra
from ...dsl.ir.expr import Expr, in_order, point_count, reads
from ...dsl.ir.lengths import capacity
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Computed, Input, Scan, Stage, Value, stage_over, topological
from ..network import rebuilt
from .building import over_steps, placeholder

_LEAST_SHRINKAGE = 4  # of the table to what one step takes from it
_MOST_GROWTH = 4  # of the sequence over the larger of the table and a carry for each step


def with_lookups_outside(scan: Scan) -> Scan:
    sources = dict[Value, Value](zip(scan.params, scan.inputs, strict=True))
    whole_from = scan.carries + scan.sequences
    shared = set[Value](scan.params[whole_from:])
    stacks = {param: sources[param] for param in scan.params[scan.carries : whole_from]}
    known: dict[Value, Value] = dict(
        stacks.items()
    )  # for each value that needs no carry, its like for all steps
    carried = sum(carry.size for carry in scan.params[: scan.carries])
    looked_up: dict[Hashable, Input] = {}

    def element(value: Value, step: Expr, at: Sequence[Expr]) -> Expr:
        if value in shared:
            return algebra.read(sources[value], at)
        return algebra.read(known[value], (step, *at))

    def is_known(values: Sequence[Value]) -> bool:
        return all(value in known or value in shared for value in values)

    def hoisted(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.READ or node.value not in shared or not node.dtype.is_floating_point:
            return None
        keys, size = [access.value for access in reads(*args)], point_count(node.free)
        is_small = size * _LEAST_SHRINKAGE <= node.value.size and size * capacity(scan.length) <= (
            _MOST_GROWTH * max(node.value.size, carried * capacity(scan.length))
        )
        if not (is_small and is_known(keys) and any(key in known for key in keys)):
            return None
        axes = list(dict.fromkeys(var for index in args for var in in_order(index.free)))
        one = stage_over(
            axes, algebra.read(node.value, args), origin=scan.origin, name=node.value.name
        )
        if one.content not in looked_up:
            looked_up[one.content] = param = placeholder(one)
            stacks[param] = known[param] = over_steps(one, scan.length, element)
        return algebra.read(looked_up[one.content], axes)

    def visit(_: Value, value: Value) -> Value:
        value = value.rewritten(hoisted) if isinstance(value, Computed) else value
        if (
            isinstance(value, Stage)
            and not value.dtype.is_floating_point
            and is_known(value.operands)
        ):
            known[value] = over_steps(value, scan.length, element)
        return value

    results = rebuilt(scan.results, visit)
    if not looked_up:
        return scan
    sources.update(stacks.items())
    needed = set(topological(results))
    tables = (param for param in scan.params[whole_from:] if param in needed)
    params = (*scan.params[: scan.carries], *stacks, *tables)
    inputs = tuple(map(sources.__getitem__, params))
    return replace(
        scan.renewed(), params=params, inputs=inputs, results=tuple(results), sequences=len(stacks)
    )
