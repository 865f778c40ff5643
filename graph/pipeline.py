"""The passes that turn a traced graph into a plan, in the order in which they run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from ..base.settings import is_verifying
from ..dsl.ir.expr import collector_paused
from ..dsl.ir.values import Scan, Value
from ..dsl.ir.verifier import Dialect, blaming
from .choices import DEFAULTS, Regions
from .computation import Computation
from .passes.coordinates import store_coordinates
from .passes.demand import find_domains
from .passes.faults import defer_checks
from .passes.inlining import inline_arithmetic, inline_conditions, inline_views
from .passes.layouts import choose_layouts
from .passes.masked_terms import skip_zero_terms, zero_masked_factors
from .passes.masks import summarise_masks
from .passes.precision import round_streamed_products
from .passes.products import reorder_products
from .passes.ragged import bound_lengths, find_live_shapes, fit_to_arrays, pack_rows
from .passes.recompute import recompute_bulky_stages, recompute_cheap_stages, recompute_checkpoints
from .passes.results import copy_shared_values, drop_final_reshapes
from .passes.routing.grouping import group_routed_operands
from .passes.scan_motion import move_out_of_scans
from .passes.simplify import (
    drop_gradient_forms,
    merge_equal_values,
    reduce_once,
    settle_choices,
    share_scans,
)
from .passes.streaming import stream_reductions
from .planning.fusion import fuse
from .planning.memory import assign_storage
from .planning.ordering import order_jobs
from .planning.plan import Limits, Plan, live_results
from .planning.scan_kernels import compile_scans
from .planning.shifts import shift_operands
from .verifier import verify_plan

Pass = Callable[[Plan], Plan]


def on_roots(rewrite: Callable[[Sequence[Value]], list[Value]]) -> Pass:
    """Make a pass of a function that gives, for each root of a graph, a value that equals it."""

    def run(plan: Plan) -> Plan:
        computation = plan.computation
        return replace(plan, computation=computation.with_roots(rewrite(computation.roots)))

    return run


def with_choices(rewrite: Callable[[Sequence[Value], Regions], list[Value]]) -> Pass:
    """Likewise, for one that makes choices which the tuner may overrule."""
    return lambda plan: on_roots(lambda roots: rewrite(roots, plan.regions))(plan)


def _recompute_cheap_stages(plan: Plan) -> Plan:
    return on_roots(recompute_cheap_stages)(plan) if plan.limits.recomputes_cheap_stages else plan


def _compile_scans(plan: Plan) -> Plan:
    return compile_scans(plan, make_plan)


def _plan_scan_bodies(plan: Plan) -> Plan:
    bodies = {}
    for job in plan.jobs:
        if isinstance(scan := job.task, Scan):
            results = [scan.results[k] for k in live_results(scan, job.writes)]
            body = Computation(scan.params, results)
            bodies[scan] = make_plan(body, plan.limits, plan.out_of_place, plan.regions)
    return replace(plan, bodies=bodies)


_REWRITES: Sequence[tuple[str, Pass]] = (
    (
        "drop gradient forms",
        on_roots(lambda roots: drop_gradient_forms(recompute_checkpoints(roots))),
    ),
    ("defer checks", defer_checks),
    ("share scans", on_roots(share_scans)),
    ("move work out of scans", on_roots(move_out_of_scans)),
    ("pack rows", pack_rows),
    ("stream reductions", stream_reductions),
    ("recompute bulky stages", with_choices(recompute_bulky_stages)),
    ("merge equal values", on_roots(merge_equal_values)),
    ("inline views", on_roots(inline_views)),
    ("merge equal values again", on_roots(merge_equal_values)),
    ("reorder products", with_choices(reorder_products)),
    ("reduce once", on_roots(reduce_once)),
    ("inline arithmetic", with_choices(inline_arithmetic)),
    ("store coordinates", on_roots(store_coordinates)),
    ("recompute cheap stages", _recompute_cheap_stages),
    ("group routed operands", group_routed_operands),
    ("inline conditions", on_roots(inline_conditions)),
    ("summarise masks", summarise_masks),
    ("zero masked factors", on_roots(zero_masked_factors)),
    ("skip zero terms", on_roots(skip_zero_terms)),
    ("find domains", on_roots(find_domains)),
    ("settle choices", on_roots(settle_choices)),
    ("round streamed products", round_streamed_products),
    ("choose layouts", choose_layouts),
)
_PLANNING: Sequence[tuple[str, Pass]] = (
    ("drop final reshapes", drop_final_reshapes),
    ("copy shared values", on_roots(copy_shared_values)),
    ("find live shapes", find_live_shapes),
    ("bound lengths", bound_lengths),
    ("fuse", fuse),
    ("compile scans", _compile_scans),
    ("order jobs", order_jobs),
    ("assign storage", assign_storage),
    ("fit to arrays", fit_to_arrays),
    ("shift operands", shift_operands),
    ("plan scan bodies", _plan_scan_bodies),
)
PASSES = (*_REWRITES, *_PLANNING)


def _after_each(
    passes: Sequence[tuple[str, Pass]], plan: Plan, dialect: Dialect
) -> Iterator[tuple[str, Plan]]:
    verified = set[Value]()
    if is_verifying():
        with blaming("tracing"):
            verify_plan(plan, dialect, set())
    for name, run in passes:
        plan = run(plan)
        if is_verifying():
            with blaming(name):
                verify_plan(plan, Dialect.SIMPLIFIED, verified)
        yield name, plan


@collector_paused()
def _last(plans: Iterator[tuple[str, Plan]]) -> Plan:
    return deque(plans, maxlen=1)[0][1]


def after_each_pass(
    computation: Computation,
    limits: Limits,
    out_of_place: Container[str] = (),
    regions: Regions = DEFAULTS,
) -> Iterator[tuple[str, Plan]]:
    """Run the passes, and yield the name of each with the plan that it left."""
    plan = Plan(computation, limits, out_of_place, regions)
    if computation.is_rewritten:
        return _after_each((("defer checks", defer_checks), *_PLANNING), plan, Dialect.SIMPLIFIED)
    return _after_each(PASSES, plan, Dialect.STAGED)


def make_plan(
    computation: Computation,
    limits: Limits | None = None,
    out_of_place: Container[str] = (),
    regions: Regions = DEFAULTS,
) -> Plan:
    """Run the passes, and keep only what the last one left."""
    return _last(after_each_pass(computation, limits or Limits(), out_of_place, regions))


def rewritten(computation: Computation, limits: Limits, regions: Regions) -> Computation:
    """Run only the passes that come before a graph can be cut in parts, each with its own checks."""
    plan = Plan(computation, replace(limits, defers_checks=False), (), regions)
    return replace(
        _last(_after_each(_REWRITES, plan, Dialect.STAGED)).computation, is_rewritten=True
    )
