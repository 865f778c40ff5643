"""From a traced graph to a plan: which kernels run, in what order, on which memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...dsl.ir.affine import flat_index, without_mod
from ...dsl.ir.expr import collector_paused
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Check, Input, Part, Scan, Scatter, Stage, Value, mapped, topological
from ..network import Graph, graph_of, rebuilt
from ..passes.simplify import simplify
from .fusion import Limits, fuse
from .memory import Home, assign_homes
from .ordering import Job, ordered


@dataclass(frozen=True)
class Computation:
    """What a traced function does. `updates` maps an input to the value that it holds afterwards."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    updates: Mapping[Value, Value] = field(default_factory=dict)
    checks: Sequence[Check] = ()

    @property
    def roots(self) -> list[Value]:
        return [*self.outputs, *self.updates.values(), *(check.flag for check in self.checks)]

    def with_roots(self, roots: Sequence[Value]) -> Computation:
        new = iter(roots)
        return Computation(
            self.inputs,
            [next(new) for _ in self.outputs],
            {old: next(new) for old in self.updates},
            [replace(check, flag=next(new)) for check in self.checks],
        )


@dataclass(frozen=True)
class Plan:
    """Run the first `checked_after` jobs, test the checks, run the rest, and then make the copies."""

    computation: Computation
    graph: Graph
    jobs: Sequence[Job]
    checked_after: int
    homes: Mapping[Value, Home]
    arena_bytes: int
    bodies: Mapping[Scan, Plan]

    @property
    def copies(self) -> list[tuple[Value, Value]]:
        """`(input, new value)` for the state that could not be written in place."""
        updates = self.computation.updates.items()
        return [(old, new) for old, new in updates if self.homes[old] is not self.homes[new]]

    @property
    def kernels(self) -> list[Kernel]:
        """Every kernel in order; those of a scan appear once."""
        nested = (
            self.bodies[job.task].kernels if isinstance(job.task, Scan) else [job.task]
            for job in self.jobs
        )
        return [kernel for kernels in nested for kernel in kernels]


@collector_paused()
def make_plan(
    computation: Computation, out_of_place: Container[str] = (), limits: Limits | None = None
) -> Plan:
    """Kernels whose keys are in `out_of_place` are never made to overwrite an operand."""
    computation = computation.with_roots(
        _exclusive(list(map(_unreshaped, simplify(computation.roots))))
    )
    graph = graph_of(computation.roots)
    updates = {new: old for old, new in computation.updates.items()}
    flags = {check.flag for check in computation.checks}
    jobs = [
        Job(
            task,
            task.inputs,
            tuple(graph.successors(task)) if isinstance(task, Scan) else task.outputs,
        )
        for task in fuse(graph, set(computation.roots), limits or Limits())
    ]
    jobs = ordered(jobs, updates, flags)
    checked_after = max(
        (k + 1 for k, job in enumerate(jobs) if flags.intersection(job.writes)), default=0
    )
    homes, arena_bytes = assign_homes(
        jobs, computation.inputs, computation.outputs, updates, flags, checked_after, out_of_place
    )
    bodies = {
        job.task: _body_plan(job.task, job.writes, out_of_place, limits)
        for job in jobs
        if isinstance(job.task, Scan)
    }
    return Plan(computation, graph, jobs, checked_after, homes, arena_bytes, bodies)


def _body_plan(
    scan: Scan, parts: Sequence[Value], out_of_place: Container[str], limits: Limits | None
) -> Plan:
    results = [scan.results[k] for k in live_results(scan, parts)]
    return make_plan(Computation(scan.params, results), out_of_place, limits)


def live_results(scan: Scan, parts: Sequence[Value]) -> list[int]:
    """The positions of the results that a scan's body must compute: the carries, and what is used."""
    used = {part.position for part in parts if isinstance(part, Part)}
    return sorted(used.union(range(scan.carries)))


def _unreshaped(root: Value) -> Value:
    """A result is only bytes to the plan, so a reshape of it needs no kernel."""
    if isinstance(root, Stage) and not root.reducer and root.body.op is Op.READ:
        source: Value = root.body.value
        position = without_mod(flat_index(root.body.args, source.shape))
        if source.size == root.size and position is flat_index(root.axes, root.shape):
            return source
    return root


def _exclusive(roots: Sequence[Value]) -> list[Value]:
    """Add a copy wherever a value needs memory that is its own: a result, or a scatter's base."""
    uses = Counter(roots)
    uses.update(operand for value in topological(roots) for operand in value.operands)

    def copy(value: Value, serial: int) -> Value:
        return replace(mapped(value, value.element), serial=serial)

    def own_base(original: Value, value: Value) -> Value:
        if not (isinstance(original, Scatter) and isinstance(value, Scatter)):
            return value
        is_read = any(access.value is value.base for access in value.reads)
        if uses[original.base] == 1 and not is_read and not isinstance(value.base, Input):
            return value
        return replace(value, base=copy(value.base, value.serial))

    results: dict[Value, None] = {}
    for root in rebuilt(roots, own_base):
        results[copy(root, root.serial) if root in results or isinstance(root, Input) else root] = (
            None
        )
    return list(results)
