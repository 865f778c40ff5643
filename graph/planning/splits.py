"""Finds the axes along which a scan falls into parts that never meet, such as its batch and heads."""

from __future__ import annotations

from collections.abc import Collection

import networkx as nx

from ...dsl.ir import algebra
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import Expr, reads
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.scan_kernel import ScanKernel, Split
from ...dsl.ir.values import Stage, Value

_Loop = tuple[Value, Expr]  # a value, and one of its variables


def find_splits(kernel: ScanKernel) -> tuple[Split, ...]:
    """Try each axis of the largest carry, outermost first."""
    scan = kernel.scan
    if not all(isinstance(stage, Stage) for stage in kernel.stages):
        return ()
    flow = _Flow(kernel)
    largest = max((*scan.params[: scan.carries], *scan.results), key=lambda value: value.size)
    found = (flow.split_through((largest, axis)) for axis in largest.axes if axis.extent > 1)
    return tuple(split for split in found if split)


class _Flow:
    """Which variables of a scan's values go together, through all the scans that are nested in it."""

    def __init__(self, kernel: ScanKernel) -> None:
        self._stages = [stage for stage in kernel.stages if isinstance(stage, Stage)]
        self._together: nx.Graph[_Loop] = nx.Graph()
        self._crossed: set[_Loop] = set()  # read at other positions than the reader's own
        self._copies: list[tuple[Value, Value]] = []  # from one value into another, between steps
        self._starts: set[tuple[Value, Value]] = set()  # those of them that start a carry
        self._inside: set[Value] = (
            set()
        )  # the others are the caller's, which any part can read whole
        self._follow(kernel, is_nested=False)
        for step in kernel.steps:
            for stage in step.stages[1:]:
                self._pair(step.leader, stage)
        for stage in self._stages:
            for access in stage.reads:
                for index, axis in zip(access.args, access.value.axes, strict=True):
                    if index.op is Op.VAR and index.extent == axis.extent:
                        self._together.add_edge((stage, index), (access.value, axis))
                    else:
                        self._crossed.add((access.value, axis))

    def _follow(self, kernel: ScanKernel, is_nested: bool) -> None:
        scan = kernel.scan
        self._inside.update(kernel.stages, *(inner.outputs for inner in kernel.body))
        for k, (param, source) in enumerate(zip(scan.params, scan.inputs, strict=True)):
            if k < scan.carries:
                self._join(scan.results[k], param)
                self._starts.add((source, param))
            if k < scan.carries or source in self._inside:
                self._inside.add(param)
            if is_nested:
                self._join(source, param)
        for position, part in zip(kernel.positions, kernel.outputs, strict=True):
            if is_nested:
                self._join(scan.results[position], part)
        for inner in kernel.body:
            if isinstance(inner, ScanKernel):
                self._follow(inner, is_nested=True)

    def _pair(self, first: Value, second: Value) -> None:
        for a, b in zip(first.axes[::-1], second.axes[::-1], strict=False):
            if a.op is Op.VAR:
                self._together.add_edge((first, a), (second, b))

    def _join(self, source: Value, copy: Value) -> None:
        """Their axes go together. If one has an axis more, that is a nested scan's time."""
        self._copies.append((source, copy))
        self._pair(source, copy)
        if len(source.shape) != len(copy.shape):
            longer = max(source, copy, key=lambda value: len(value.shape))
            self._crossed.add((longer, longer.axes[0]))

    def split_through(self, seed: _Loop) -> Split | None:
        """The split that runs along this axis, unless some step needs more than its own part."""
        self._together.add_node(seed)
        found = nx.node_connected_component(self._together, seed)
        loops = {loop for loop in found if loop[0] in self._inside}
        if len(dict(loops)) < len(loops) or not loops.isdisjoint(self._crossed):
            return None
        summed = {value for value, var in loops if var not in value.axes}
        partial = self._reached_from(summed)
        if any(value in partial for value, var in loops if var in value.axes):
            return None
        for source, copy in set(self._copies) - self._starts:
            if copy in partial and source not in partial:
                return None
        for stage in partial.intersection(self._stages):
            assert isinstance(stage, Stage)
            if not _adds_up(stage, partial - {stage}, stage in summed):
                return None
        variables = dict(sorted(found, key=lambda loop: loop[1].order))
        return Split(seed[1].extent, variables, frozenset(partial))

    def _reached_from(self, values: set[Value]) -> set[Value]:
        flow: nx.DiGraph[Value] = nx.DiGraph(self._copies)
        flow.add_edges_from(
            (operand, stage) for stage in self._stages for operand in stage.operands
        )
        flow.add_nodes_from(values)
        return values.union(*(nx.descendants(flow, value) for value in values))


def _adds_up(stage: Stage, partial: set[Value], sums_across: bool) -> bool:
    """Whether the stage is the sum of what it gives in each part."""
    if stage.reducer not in (Reducer.SUM, Reducer.NONE) or stage.dtype.working is not stage.dtype:
        return False
    if stage.dtype is BOOL or any(e.value in partial for e in reads(stage.where, stage.domain)):
        return False
    return partial.isdisjoint(stage.operands) if sums_across else _is_linear(stage.body, partial)


def _is_linear(e: Expr, partial: Collection[Value]) -> bool:
    """Whether the sum of `e` over the parts' shares is `e` of their sum."""

    def is_common(e: Expr) -> bool:
        return not any(access.value in partial for access in reads(e))

    match e.op:
        case Op.READ:
            return e.value in partial and all(map(is_common, e.args))
        case Op.ADD | Op.SUB | Op.NEG:
            return all(_is_linear(arg, partial) for arg in e.args)
        case Op.SELECT:
            return is_common(e.args[0]) and all(_is_linear(arg, partial) for arg in e.args[1:])
        case Op.MUL if e.dtype.is_floating_point:
            a, b = sorted(e.args, key=is_common)
            return is_common(b) and _is_linear(a, partial)
    return algebra.is_const(e, 0)
