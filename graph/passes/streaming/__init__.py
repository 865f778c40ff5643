"""Runs the reductions of a large product tile by tile, so that the product is never stored.

That is flash attention, and a loss without its logits. Three steps lead there:

1. `region.py` finds a product, the elementwise stages after it, and the reductions that end them.
2. `terms.py` moves whatever a sum needs of other reductions, such as a normaliser, out past the sum.
3. `sweeps.py` groups the reductions that no longer wait for each other, and gives each group its own
   copy of the product. A group is a *sweep*, and becomes one kernel that is tiled in both directions.

What comes out is still a plain graph, which the interpreter can run. Only `Stage.sweep` is new.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import networkx as nx

from ....dsl.ir.conditions import as_masked
from ....dsl.ir.expr import walk
from ....dsl.ir.values import Stage, Value
from ...network import graph_of, replaced, with_sweeps_joined
from ...planning.plan import Limits, Plan
from ..recompute import is_bulky
from ..simplify import merge_equal_values
from .region import NotStreamed, Region, is_long_product
from .sweeps import Sweeps
from .winners import with_plain_maxima

_LEAST_TILE_ROWS = 16
_SHORTEST_MASKED_ROW = 256
# In multiply-adds for each element of a product: what it costs to store it and to read it again.
_STORING_COST = 128
_TOLERATED = (
    1.1  # times the plain form's multiply-adds, which also has longer rows to keep in cache
)


def stream_reductions(plan: Plan) -> Plan:
    """Stream the reductions of each product whose rows are long enough for that to pay."""
    limits = plan.limits
    shortest = _shortest_row(plan.graph, limits)
    if limits.is_in_kernel or not any(is_long_product(value, shortest) for value in plan.graph):
        return plan
    roots = merge_equal_values(with_plain_maxima(plan.computation.roots))
    graph = graph_of(roots)
    products = [v for v in graph if isinstance(v, Stage) and is_long_product(v, shortest)]
    new: dict[Value, Value] = {}
    remarks: dict[Value, str] = {}
    tried: set[Value] = set()
    # Scores come before their gradient, which is a product too, and ends in the same reductions.
    for product in sorted(products, key=lambda stage: stage.order):
        region = Region(product, graph, roots, new)
        if not (tried.isdisjoint(region.readers) and _is_candidate(region, limits)):
            continue
        try:
            sweeps = Sweeps(region, graph)
            _require_gain(region, sweeps, plan)
        except NotStreamed as reason:
            tried.update(region.readers)
            remarks[product] = f"a product of shape {product.shape} is not streamed, as {reason}"
        else:
            new |= sweeps.replacements
    if not (new or remarks):
        return plan
    new |= {old: replace(new.get(old, old), remark=remark) for old, remark in remarks.items()}
    streamed = replaced(roots, new)
    if not nx.is_directed_acyclic_graph(with_sweeps_joined(graph_of(streamed))):
        return plan  # the sweeps of two products would wait for each other
    return replace(plan, computation=plan.computation.with_roots(streamed))


def _is_candidate(region: Region, limits: Limits) -> bool:
    """Whether it is a softmax or is far larger than its operands, and has long rows and enough of them."""
    if not region.readers or not (region.peaks or is_bulky(region.product)):
        return False
    length = region.frame.column.capacity
    rows = region.product.size // length
    least = limits.streamed_band_row if region.is_banded else _shortest_row(region.members, limits)
    return length >= least and rows >= limits.least_rows * _LEAST_TILE_ROWS


def _shortest_row(values: Iterable[Value], limits: Limits) -> float:
    """Scores that are masked by -inf gain sooner, as only a streamed kernel can skip those."""
    choices = map(as_masked, walk(*(value.body for value in values if isinstance(value, Stage))))
    is_masked = any(choice and choice[2].value == -math.inf for choice in choices)
    return min(limits.streamed_row, _SHORTEST_MASKED_ROW) if is_masked else limits.streamed_row


def _require_gain(region: Region, sweeps: Sweeps, plan: Plan) -> None:
    product, limits = region.product, plan.limits
    plain = sum(stage.work for stage in (*sweeps.copied, *region.readers) if stage.contraction)
    if is_bulky(product):
        # The plain form holds whole rows, and its backward pass computes them again.
        plain += product.work * any(reader.may_recompute for reader in region.readers)
        is_too_large = region.frame.column.capacity * product.dtype.itemsize > limits.row_bytes
    else:
        plain += product.size * _STORING_COST
        is_too_large = product.nbytes >= limits.stored_bytes
    if any(stage.size >= product.size for stage in sweeps.reductions):
        raise NotStreamed("one of its reductions would be as large as it is")
    pays = is_too_large or sweeps.work <= plain * _TOLERATED
    # One that is too large is never stored, as no gain in time would be worth the memory.
    if not plan.regions.pick("streamed", [product], pays, () if is_too_large else (0, 1)):
        reason = f"that would take {sweeps.work / plain:.1f} times the work"
        raise NotStreamed("tuning has found it faster stored" if pays else reason)
