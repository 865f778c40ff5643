import random

import networkx as nx
import pytest

from eingrad.graph.planning.groups import Groups


@pytest.mark.parametrize("seed", range(20))
def test_a_merge_is_refused_just_when_it_would_make_a_cycle(seed):
    rng = random.Random(seed)
    edges = [(a, b) for b in range(30) for a in range(b) if rng.random() < 0.1]
    groups = Groups(range(30), edges)
    for _ in range(40):
        a, b = groups.in_order_of(*(groups.group_of[node] for node in rng.sample(range(30), 2)))
        if a != b:
            merged = nx.contracted_nodes(groups.graph, a, b, self_loops=False)
            assert groups.merge(a, b) == nx.is_directed_acyclic_graph(merged)
        place = {group: k for k, group in enumerate(groups.in_order())}
        assert all(place[groups.group_of[a]] <= place[groups.group_of[b]] for a, b in edges)
