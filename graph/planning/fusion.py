"""Groups stages into steps that share a loop nest, and steps into kernels that share tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import networkx as nx

from ...dsl.ir import algebra
from ...dsl.ir.affine import coefficient
from ...dsl.ir.contraction import find_routing
from ...dsl.ir.expr import ZERO, Expr, walk
from ...dsl.ir.kernel import Kernel, Step
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Computed, Scan, Stage, Sweep, Value
from ..network import Graph, in_source_order, with_sweeps_joined
from .groups import Groups
from .plan import Job, Limits, Plan

_MOST_STEP_NODES = 600
_MOST_GATHERED = 8
_MOST_STEPS = 24
_MOST_KERNEL_NODES = 2000
_EXPANSION = 8
_NEGLIGIBLE = 256  # times less work
_LEAST_STREAMED_BYTES = 1 << 16

# A shared axis: its variable in each step.
_Axis = dict[Step, Expr]


def fuse(plan: Plan) -> Plan:
    """Make the kernels and scans that compute the graph, each after those that it needs."""
    graph, roots, limits = with_sweeps_joined(plan.graph), set(plan.computation.roots), plan.limits
    steps = _steps(graph, limits)
    step_of: dict[Value, Step] = {
        stage: step for step in steps if isinstance(step, Step) for stage in step.stages
    }

    def unit(value: Value) -> Step | Value:
        return step_of.get(value, value)

    groups: Groups[Step | Value] = Groups(
        steps, {(unit(a), unit(b)): None for a, b in graph.edges if unit(a) is not unit(b)}
    )
    axes: dict[Step | Value, list[_Axis]] = {
        step: [{step: var} for var in step.leader.variables if var.op is Op.VAR]
        for step in step_of.values()
    }

    def join(earlier: Value, later: Value, is_paired: Callable[[_Axis], bool]) -> None:
        first, second = (groups.group_of[step_of[value]] for value in (earlier, later))
        if first is second or not _may_join(earlier, later):
            return
        first, second = groups.in_order_of(first, second)
        members = [step for step in groups.joined(first, second) if isinstance(step, Step)]
        shared = _shared_axes(members, axes[first], axes[second], is_paired)
        sides = (first, second), (second, first)
        if any(
            _is_hindered(groups.members[a], axes[a], groups.members[b], shared) for a, b in sides
        ):
            return
        if not _is_feasible(members, shared, limits):
            return
        passed = {access.value for _, _, access in _links(members)}
        pays = all(_keeps_reuse(s, {axis[s] for axis in shared}, passed, limits) for s in members)
        pays &= not (any(map(_has_own_order, members)) and any(map(_only_turns, members)))
        is_free = limits.reread_bytes == math.inf and not any(map(_needs_own_tiles, members))
        options = (0, 1) if pays or is_free else ()
        if plan.regions.pick("fused", [earlier, later], pays, options) and groups.merge(
            first, second
        ):
            axes[first] = shared

    # The largest values go first: they gain most by staying in cache.
    edges = [(a, b) for a, b in graph.edges if a in step_of and b in step_of]
    edges.sort(key=lambda e: (-e[0].nbytes, e[1].order, e[0].order))
    sums = {value: rows for value in step_of if (rows := _summed_rows(value))}
    for value, reader in edges:
        if value not in sums:
            join(value, reader, lambda _: True)
    # A sum over rows, such as the gradient of a norm's weight, joins a kernel that goes through them anyway.
    for total, access in sums.items():
        for reader, own in _alike_reads(graph, access):
            pair = step_of[reader], step_of[total]
            hosts, guests = (groups.members[groups.group_of[step]] for step in pair)
            multiplies = any(isinstance(step, Step) and step.contraction for step in hosts)
            if len(hosts) > 1 and len(guests) == 1 and not multiplies:
                subscripts = set(zip(own.args, access.args, strict=True))
                join(reader, total, partial(_is_among, pair, subscripts))
    for value, reader in edges:
        if value in sums:
            join(value, reader, lambda _: True)

    jobs: list[Job] = []
    for group in groups.in_order():
        if isinstance(group, Scan):
            jobs.append(Job(group, group.inputs, tuple(graph.successors(group))))
        elif isinstance(group, Step):
            members = [step for step in groups.members[group] if isinstance(step, Step)]
            shared = axes[group]
            if isinstance(group.leader, Stage) and group.leader.sweep:
                members, shared = _sweep(group.leader.sweep, plan)
            kernel = _kernel(members, shared, plan.graph, roots)
            jobs.append(Job(kernel, kernel.inputs, kernel.outputs))
    return replace(plan, jobs=jobs)


def _summed_rows(value: Value) -> Expr | None:
    """If it sums the rows of a large matrix, each column by itself, then its read of that."""
    if not (isinstance(value, Stage) and value.reducer) or value.contraction or value.sweep:
        return None
    whole = (*value.reduce_axes, *value.axes)
    large = (e for e in value.reads if e.value.nbytes >= _LEAST_STREAMED_BYTES)
    return next((e for e in large if e.args == whole and value.size > 1), None)


def _alike_reads(graph: Graph, access: Expr) -> Iterator[tuple[Stage, Expr]]:
    """The stages that go through all of the same tensor, each with its read."""
    for reader in graph.successors(access.value) if access.value in graph else ():
        if isinstance(reader, Stage) and not reader.sweep:
            reads = (own for own in reader.reads if own.value is access.value)
            yield from ((reader, own) for own in reads if own.args == reader.variables)


def _is_among(steps: tuple[Step, Step], pairs: set[tuple[Expr, Expr]], axis: _Axis) -> bool:
    return (axis[steps[0]], axis[steps[1]]) in pairs


def _sweep(sweep: Sweep, plan: Plan) -> tuple[list[Step], list[_Axis]]:
    """The steps and the shared axes of a streamed kernel, whose stages have been chosen already."""
    slots: dict[Value, tuple[int, ...]] = {
        value: value.sweep.slots
        for value in plan.graph
        if isinstance(value, Stage) and value.sweep and value.sweep.name == sweep.name
    }
    own: Graph = nx.DiGraph()
    own.add_nodes_from(slots)
    own.add_edges_from((v, stage) for stage in slots for v in stage.operands if v in slots)
    steps = [step for step in _steps(own, plan.limits) if isinstance(step, Step)]
    variables = ([step.leader.variables[slot] for slot in slots[step.leader]] for step in steps)
    return steps, [dict(zip(steps, axis, strict=True)) for axis in zip(*variables, strict=True)]


def _may_join(earlier: Value, later: Value) -> bool:
    if not (isinstance(earlier, Stage) and isinstance(later, Stage)):
        return False
    if earlier.sweep or later.sweep:
        return earlier.sweep == later.sweep
    # A recomputation is there to run late, and a stage that gathers many values would delay its partner.
    is_recomputation = later.is_recomputation and not earlier.is_recomputation
    return (
        not is_recomputation
        and sum(v.shape == later.shape for v in later.operands) <= _MOST_GATHERED
    )


def _steps(graph: Graph, limits: Limits) -> list[Step | Value]:
    """Every value in order, with stages that can share a loop nest made into one step."""
    order = in_source_order(graph)
    groups: Groups[Value] = Groups(order, graph.edges)
    nodes: dict[Value, int] = {
        v: sum(1 for _ in walk(*v.expressions)) for v in order if isinstance(v, Stage)
    }

    def join(earlier: Value, later: Value) -> None:
        if earlier.shape != later.shape or not _may_join(earlier, later):
            return
        first, second = groups.in_order_of(groups.group_of[earlier], groups.group_of[later])
        if first is second:
            return
        # A shift has to stay with its maximum.
        is_small = bool(getattr(later, "sweep", None)) or (
            nodes[first] + nodes[second] <= _MOST_STEP_NODES
            and len(groups.members[first]) + len(groups.members[second]) <= limits.step_stages
        )
        if (
            is_small
            and _can_share_loops(groups.joined(first, second))
            and groups.merge(first, second)
        ):
            nodes[first] += nodes[second]

    maps = [value for value in order if isinstance(value, Stage) and not value.reducer]
    for reader in maps:
        for operand in sorted(reader.operands, key=lambda value: -value.order):
            join(operand, reader)
    # Neighbours that stream the same tensor, such as two gradients of one product, then load it once.
    last_reader: dict[Expr, Stage] = {}
    for reader in maps:
        if any(
            getattr(member, "reducer", None) for member in groups.members[groups.group_of[reader]]
        ):
            continue
        for access in reader.reads:
            if access.args == reader.axes and access.value.nbytes >= _LEAST_STREAMED_BYTES:
                if (other := last_reader.get(access)) and other.domain is reader.domain:
                    join(other, reader)
                last_reader[access] = reader

    def as_step(members: list[Value]) -> Step | Value:
        stages = [value for value in members if isinstance(value, Computed)]
        return Step(tuple(sorted(stages, key=lambda s: not s.reducer))) if stages else members[0]

    return [as_step(groups.members[group]) for group in groups.in_order()]


def _can_share_loops(members: Sequence[Value]) -> bool:
    stages = [value for value in members if isinstance(value, Stage)]
    return sum(bool(stage.reducer) for stage in stages) <= 1 and all(
        not stage.reducer and access.args == stage.axes and access not in walk(stage.domain)
        for stage in stages
        for access in stage.reads
        if access.value in members
    )


def _links(steps: Sequence[Step]) -> Iterator[tuple[Step, Step, Expr]]:
    """`(producer, consumer, read)` for each read of one step by another."""
    step_of = {stage: step for step in steps for stage in step.stages}
    for stage, consumer in step_of.items():
        for access in stage.reads:
            producer = step_of.get(access.value, consumer)
            if producer is not consumer:
                yield producer, consumer, access


def _shared_axes(
    steps: Sequence[Step],
    first: list[_Axis],
    second: list[_Axis],
    is_paired: Callable[[_Axis], bool],
) -> list[_Axis]:
    """The pairs of axes along which every read stays at its own position."""
    if len(steps) > _MOST_STEPS or not (first and second):
        return []
    links = list(_links(steps))

    def is_aligned(axis: _Axis) -> bool:
        for producer, consumer, access in links:
            slot, extent, _ = axis[producer].value
            if slot >= len(access.args) or access.args[slot] is not axis[consumer]:
                return False
            if extent != axis[consumer].extent:
                return False
        return True

    shared: list[_Axis] = []
    for axis in (a | b for a in first for b in second):
        is_new = not any(axis.items() & other.items() for other in shared)
        if is_new and is_paired(axis) and is_aligned(axis):
            shared.append(axis)
    return shared


def _is_hindered(
    own: Sequence[Step | Value],
    axes: list[_Axis],
    other: Sequence[Step | Value],
    shared: list[_Axis],
) -> bool:
    """Whether some steps would lose their outermost axis, only to join some that are next to no work."""
    spreads = len(own) == 1 and _only_stores(own[0])
    if not axes or (len(own) == 1 and not spreads):
        return False
    own_work, other_work = (
        max(step.leader.work for step in steps if isinstance(step, Step)) for steps in (own, other)
    )
    if own_work < (_EXPANSION if spreads else _NEGLIGIBLE) * other_work:
        return False
    outermost = min(axes, key=lambda axis: min(var.value.slot for var in axis.values()))
    return not any(outermost.items() <= axis.items() for axis in shared)


def _only_stores(step: Step | Value) -> bool:
    """Whether its time goes to its stores, which are fastest in whole rows."""
    return isinstance(step, Step) and all(
        not stage.reducer and algebra.cost(stage.body) <= 1 for stage in step.stages
    )


def _is_feasible(steps: Sequence[Step], shared: Sequence[_Axis], limits: Limits) -> bool:
    stages = [stage for step in steps for stage in step.stages]
    if not shared or sum(1 for s in stages for _ in walk(*s.expressions)) > _MOST_KERNEL_NODES:
        return False
    rows = math.prod(axis[steps[0]].extent for axis in shared)
    passed = {access.value for _, _, access in _links(steps)}
    if (
        sum(value.nbytes for value in passed) > rows * limits.row_bytes
        and rows < limits.plenty_of_rows
    ):
        return False
    work = max(step.leader.work for step in steps)
    if any(
        _are_columns(s.leader, {axis[s] for axis in shared}) for s in steps if s.leader.work == work
    ):
        rows //= limits.columns_at_once
    return rows >= limits.least_rows or work <= limits.small_work


def _are_columns(stage: Computed, shared: set[Expr]) -> bool:
    slides = isinstance(stage, Stage) and stage.slides
    least = stage.size if slides else stage.work
    streamed = (e for e in (stage.element, *stage.reads) if e.value.size >= least)
    lasts = (index for access in streamed for index in access.args[-1:])
    return any(abs(coefficient(index, var)) < 2 for index in lasts for var in shared & index.free)


def _needs_own_tiles(step: Step) -> bool:
    """In another's, it would pack a routed operand, or its windows, again for each."""
    leader = step.leader
    if not (step.contraction and isinstance(leader, Stage)):
        return False
    return bool(find_routing(step.contraction, leader.reads)) or leader.slides


def _has_own_order(step: Step) -> bool:
    """Whether it is a reduction whose tiles go by its own needs. One that makes an image has it whole."""
    leader = step.leader
    if not (isinstance(leader, Stage) and leader.reducer):
        return False
    makes_image = leader.slides and leader.size > math.prod(leader.extents)
    return bool(step.contraction) or not makes_image


def _only_turns(step: Step) -> bool:
    """Whether it is a copy with its axes turned. A reduction's tiles would cut its squares apart."""
    leader, subscripts = step.leader, step.leader.body.args
    is_copy = len(step.stages) == 1 and not leader.reducer and leader.body.op is Op.READ
    return is_copy and subscripts != leader.axes and set(subscripts) <= {*leader.axes, ZERO}


def _keeps_reuse(step: Step, shared: set[Expr], passed: set[Value], limits: Limits) -> bool:
    """A contraction has tiles of its own, and shares others' only if that costs it little."""
    leader = step.leader
    if not step.contraction:
        # A matrix times a vector: cutting its rows short would cost more than passing the vector on.
        is_cut = shared.isdisjoint(leader.axes) and _are_columns(leader, shared)
        return (
            not is_cut
            or leader.size < _EXPANSION
            or _EXPANSION * sum(v.size for v in passed) > leader.work
        )
    if _needs_own_tiles(step):
        return False
    operands = [access for access in leader.reads if len(access.free) > 1]
    if any(
        all(var in access.free for access in operands) for var in shared.intersection(leader.axes)
    ):
        return True  # a batch of independent products
    tensors = {leader, *leader.operands}
    inside = [t.size for t in tensors if t in passed or (t is leader and passed & set(step.stages))]
    reread = sorted(tensors, key=lambda tensor: tensor.size)[-2]
    return (
        max(inside, default=0) >= _EXPANSION * reread.size and reread.nbytes <= limits.reread_bytes
    )


def _kernel(
    steps: Sequence[Step], axes: Sequence[_Axis], graph: Graph, roots: Collection[Value]
) -> Kernel:
    stages = [stage for step in steps for stage in step.stages]
    own: set[Value] = set(stages)
    outputs = (s for s in stages if s in roots or not own.issuperset(graph.successors(s)))
    return Kernel(
        tuple(steps), tuple(outputs), tuple(tuple(axis[step] for step in steps) for axis in axes)
    )
