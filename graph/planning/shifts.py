"""Lets kernels share their code if they differ only in which row they read, as an unrolled loop's do."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.lengths import is_ragged
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Value
from .plan import Job, Plan

_LEAST_SHARERS = 4


def shift_operands(plan: Plan) -> Plan:
    """Such a kernel's code reads an early row, from an address that is moved on to its own."""
    found = {job: shifted for job in plan.jobs if (shifted := _shifted(job, plan))}
    counts = Counter(job.code.key for job in found.values())
    shared = {old: new for old, new in found.items() if counts[new.code.key] >= _LEAST_SHARERS}
    return replace(plan, jobs=[shared.get(job, job) for job in plan.jobs]) if shared else plan


def _shifted(job: Job, plan: Plan) -> Job | None:
    if type(kernel := job.task) is not Kernel:
        return None
    subscripts: dict[Value, list[tuple[Expr, ...]]] = defaultdict(list)
    for access in (access for stage in kernel.stages for access in stage.reads):
        subscripts[access.value].append(access.args)
    uses = Counter(plan.storage[value] for value in kernel.arguments)
    alone = (value for value in kernel.inputs if uses[plan.storage[value]] == 1)
    moves = {value: _moves(value, subscripts[value], plan) for value in alone if subscripts[value]}
    if not any(map(any, moves.values())):
        return None

    def moved(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.READ or node.value not in moves:
            return None
        return algebra.read(
            node.value, [affine.plus(e, -k) for e, k in zip(args, moves[node.value], strict=True)]
        )

    code = kernel.rewritten(moved)
    if code.inputs != kernel.inputs:  # the terms of some sum are now in another order
        return None
    return replace(job, shifted=code, offsets=[_bytes(value, moves) for value in kernel.inputs])


def _moves(value: Value, subscripts: list[tuple[Expr, ...]], plan: Plan) -> list[int]:
    """By how much to lower each subscript: if it is one constant, by as much as keeps the address aligned."""
    moves, alignment = [], plan.limits.alignment
    # Up to the last length, a row may be missing, or not where the capacities would have it.
    live = plan.live_shapes.get(value, value.shape)
    sizes = (0 if any(map(is_ragged, live[k:])) else size for k, size in enumerate(live))
    strides = affine.strides_of(value.shape)
    for (first, *others), size, stride in zip(
        zip(*subscripts, strict=True), sizes, strides, strict=True
    ):
        period = alignment // math.gcd(alignment, stride * value.dtype.itemsize)
        is_fixed = (
            first.op is Op.CONST and 0 <= first.value < size and all(e is first for e in others)
        )
        moves.append(first.value // period * period if is_fixed else 0)
    return moves


def _bytes(value: Value, moves: Mapping[Value, list[int]]) -> int:
    steps = zip(moves.get(value, ()), affine.strides_of(value.shape), strict=False)
    return sum(move * stride for move, stride in steps) * value.dtype.itemsize
