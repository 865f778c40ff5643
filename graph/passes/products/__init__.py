"""Chooses the order in which sums of products are multiplied out.

A sum of three factors or more becomes a chain of products of two, as in a good `einsum`. A product that
only other products read is dissolved into them, if they can then do without it: `x @ (a @ b)` for a low rank.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....dsl.ir.values import Stage, Value
from ...choices import Regions
from ...network import graph_of, replaced
from ..simplify import merge_equal_values
from .network import Network, cost_as_written
from .pairs import in_pairs, regrouped
from .tables import with_tables

_LEAST_GAIN = (
    1.5  # for a default, as costs are rough. The tuner tries what is within as much the other way.
)
_MOST_ORDERS = 3
_AS_WRITTEN = 0


def reorder_products(roots: Sequence[Value], regions: Regions) -> list[Value]:
    roots = with_tables(roots)
    graph = graph_of(roots)
    networks = {value: network for value in graph if (network := Network.of(value))}
    grown: set[Value] = set()

    def cost(value: Value) -> float:
        assert isinstance(value, Stage)
        best = networks[value].orders[0].cost
        return best if value in grown else min(best, cost_as_written(value))

    for value in list(networks):
        readers = list(graph.successors(value))
        if value in roots or not all(reader in networks for reader in readers):
            continue
        joined = {r: own for r in readers if (own := networks[r].joined(value, networks[value]))}
        if len(joined) == len(readers):
            gain = sum(map(cost, (value, *readers))) / sum(
                n.orders[0].cost for n in joined.values()
            )
            options = (0, 1) if gain * _LEAST_GAIN > 1 else ()
            if regions.pick("dissolved", [value, readers[0]], gain > _LEAST_GAIN, options):
                networks |= joined
                grown.update(readers)
                del networks[value]

    new: dict[Value, Value] = {}
    for value, network in networks.items():
        assert isinstance(value, Stage)
        if network.has_orders:
            best, written = network.orders[0].cost, cost_as_written(value)
            orders = [
                own for own in network.orders[:_MOST_ORDERS] if own.cost < 2 * _LEAST_GAIN * best
            ]
            places = range(value in grown, 1 + len(orders))
            default = 1 if value in grown or best * _LEAST_GAIN < written else _AS_WRITTEN
            if chosen := regions.pick("order", [value], default, places):
                new[value] = in_pairs(value, network, orders[chosen - 1])
            elif (stage := regrouped(value)).body is not value.body:
                new[value] = stage
    return merge_equal_values(replaced(roots, new)) if new else list(roots)
