"""Chooses which axes of a product run along its vectors, and which operands are first copied for that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ....dsl.ir import algebra
from ....dsl.ir.contraction import Contraction, find_contraction
from ....dsl.ir.expr import Expr, in_order, point_count
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Stage
from .product_costs import VECTOR, Memory, copy_cost, dots_cost, lanes_cost, tiled_cost
from .storage import Copies, proper, stride_in, with_last
from .windows import Layout, sliding_variables

_LEAST_GAIN = 1.1  # for a default, as costs are rough
_PLAUSIBLE = 1.5  # times the least cost, for a form that the tuner is to try
_MOST_FORMS = 3
_MOST_OPERANDS = 4
_LEAST_ROWS, _THIN_ROWS = 2, 8

Operands = Mapping[Expr, Memory]
Order = tuple[Expr, ...]


@dataclass(frozen=True)
class Form:
    """The order of a product's variables, and of those in each operand that is copied."""

    axes: Order
    depths: Order
    copied: Mapping[Expr, Order]
    cost: float


def in_best_form(
    stage: Stage, copies: Copies, pick: Callable[[int, Sequence[int]], int]
) -> Layout | None:
    """None if it is best as it is, or no product. To `pick`, that is 0, and the other forms go by rank."""
    if not (forms := list(forms_of(stage))):
        return None
    written, *others = forms
    least = min(form.cost for form in forms)
    ranked = sorted((f for f in others if f.cost < _PLAUSIBLE * least), key=lambda f: f.cost)
    rank = pick(least * _LEAST_GAIN < written.cost, range(min(len(ranked), _MOST_FORMS) + 1))
    return in_form(stage, ranked[rank - 1], copies) if rank else None


def in_form(stage: Stage, form: Form, copies: Copies) -> Layout:
    apart = {
        access: with_last(access, order[-1], copies, stage)
        if stage.windows(access)
        else copies.of(access, order, stage)
        for access, order in form.copied.items()
    }
    turned = replace(stage, body=algebra.replace(stage.body, apart))
    return turned, list(form.axes), list(form.depths)


def forms_of(stage: Stage) -> Iterator[Form]:
    """The first is the stage as it is. There are none unless some order of its axes makes it a product."""
    axes, summed = tuple(proper(stage.axes)), tuple(proper(stage.reduce_axes))
    operands = {e: _memory(e) for e in stage.reads if not e.free.isdisjoint(summed)}
    if not (1 < len(operands) <= _MOST_OPERANDS and _is_open(stage, operands)):
        return
    every = {
        order: find_contraction(order, summed, list(operands), _LEAST_ROWS)
        for order in (axes, *_other_orders(axes, summed, operands))
    }
    # Vectors along these would be cut at the edges of windows.
    limited = stage.needed.free.union(*(sliding_variables(stage, e) for e in operands))
    orders = {
        order: roles
        for order, roles in every.items()
        if order == axes or limited.isdisjoint(roles.columns if roles else order[-1:])
    }
    if not any(orders.values()):
        return
    others = (own.in_order(summed) for own in operands.values() if not limited)
    depth_orders = dict.fromkeys((summed, *others))
    yield Form(axes, summed, {}, _cost(list(operands.values()), axes, summed, orders[axes]))
    for (order, roles), depths in itertools.product(orders.items(), depth_orders):
        back = copy_cost(Memory.dense(order), axes) if order != axes else 0
        options = (_copy_orders(own, order, depths, roles) for own in operands.values())
        for chosen in itertools.product(*options):
            copied = {e: own for e, own in zip(operands, chosen, strict=True) if own}
            if copied or (order, depths) != (axes, summed):
                read = [Memory.dense(copied[e]) if e in copied else operands[e] for e in operands]
                copying = sum(copy_cost(operands[e], own) for e, own in copied.items())
                cost = copying + _cost(read, order, depths, roles) + back
                yield Form(order, depths, copied, cost)


def _memory(access: Expr) -> Memory:
    strides = {var: stride_in(access, var) for var in in_order(access.free)}
    return Memory(strides, min(point_count(access.free), access.value.size))


def _is_open(stage: Stage, operands: Operands) -> bool:
    """The costs are of two plain reads. Any other product stays as it is, if it has columns enough."""
    if (stage.where.free or stage.domain.free) and not stage.slides:
        return False  # its conditions skip whole tiles
    if any(point_count(e.free) > e.value.size and not stage.windows(e) for e in operands):
        return False  # a copy would repeat its elements
    is_plain = len(stage.reads) == 2 and all(
        all(own.strides.values()) and all(i.op in (Op.VAR, Op.CONST, Op.LINEAR) for i in e.args)
        for e, own in operands.items()
    )
    is_wide = stage.contraction and point_count(stage.contraction.columns) >= VECTOR
    return (is_plain and not stage.slides) or not is_wide


def _other_orders(axes: Order, summed: Order, operands: Operands) -> Iterator[Order]:
    """With either side's axes as the columns, or with an axis of the batch in the lanes."""
    groups: dict[frozenset[Expr], Order] = {}  # by the operands that have them
    for var in axes:
        users = frozenset(e for e in operands if var in e.free)
        groups[users] = (*groups.get(users, ()), var)
    for users, group in groups.items():
        if len(users) == len(operands):
            yield from ((*(var for var in axes if var is not last), last) for last in group)
            continue
        others = [var for var in axes if var not in group]
        for columns in (group, *(operands[e].in_order(group) for e in operands if e in users)):
            if roles := find_contraction([*others, *columns], summed, list(operands), _LEAST_ROWS):
                for rows in (roles.rows, *(own.in_order(roles.rows) for own in operands.values())):
                    yield (*roles.batch, *rows, *roles.columns)


def _copy_orders(
    memory: Memory, axes: Order, depths: Order, roles: Contraction | None
) -> list[Order]:
    """What an operand could be copied to. An empty order leaves it where it lies."""
    if not roles:
        turned = memory.among((*memory.in_order((*axes[:-1], *depths)), axes[-1]))
        return [turned if memory.step(axes[-1:]) > 1 else ()]
    side = memory.among(roles.columns) or roles.rows
    orders = (memory.among((*roles.batch, *a, *b)) for a, b in ((depths, side), (side, depths)))
    return [(), *(order for order in orders if memory.run(order) < point_count(order))]


def _cost(read: Sequence[Memory], axes: Order, depths: Order, roles: Contraction | None) -> float:
    """Under the schedule that such operands get."""
    terms = point_count(depths)
    is_thin = point_count(roles.rows) <= _THIN_ROWS and terms >= 4 * VECTOR if roles else True
    if is_thin and terms >= VECTOR and all(own.run(depths) == terms for own in read):
        return dots_cost(axes, depths)
    return tiled_cost(read, roles, depths) if roles else lanes_cost(read, axes, depths)
